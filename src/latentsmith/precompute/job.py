"""One cache job: plan, predict the size, encode the images, then encode the captions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Self, TypedDict

from rich.filesize import decimal

from latentsmith.data.crops import CropConfig
from latentsmith.data.dataset import Dataset
from latentsmith.data.records import Damaged, Skipped
from latentsmith.encoders.base import Illustrated, Prompt
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note, progress_bar
from latentsmith.families.base import Family
from latentsmith.files.paths import absolute
from latentsmith.precompute.caption_limit import CaptionLimit, in_batches
from latentsmith.precompute.captions import CaptionReader
from latentsmith.precompute.dataset_scan import ImageEntry, ReferencedCaption, text_key, text_of
from latentsmith.precompute.executors import Executor, check_stored, encode_all
from latentsmith.precompute.manifest import Caption, Manifest, rows_of
from latentsmith.precompute.plan import CachePlan
from latentsmith.precompute.review import Review, review
from latentsmith.precompute.work import SHARED_ROWS, CaptionWork, EncodeTask, LatentWork, MissingEntry, Work
from latentsmith.redaction import redacted
from latentsmith.store.entries import Entry
from latentsmith.store.index import Index
from latentsmith.store.namespace import Store
from latentsmith.store.pins import Owner, pin_keys
from latentsmith.weights.memory_plan import MemoryOptions, measure_budget, refuse_hopeless


class Counts(TypedDict):
    encoded: int
    reused: int


class SkippedFile(TypedDict):
    name: str
    reason: str


class CacheSummary(Review):
    """What `cache` did. `input` is `samples` plus the skipped. `latents` and `text` count distinct entries."""

    input: int
    samples: int
    skipped: list[SkippedFile]
    damaged: list[str]
    latents: Counts
    text: Counts
    store: str
    predicted_bytes: int


class Subset(NamedTuple):
    """One of a job's datasets, and how its images are cropped."""

    dataset: Dataset
    crop_config: CropConfig

    @classmethod
    def of(cls, dataset: Dataset, family: Family, resolution: int | None = None) -> "Subset":
        """`resolution` is the default, in place of the model's."""
        if dataset.preprocessing.references and not family.takes_references:
            raise LatentsmithError(f"{family.name} takes no reference images. Leave out --references.")
        side = resolution or family.defaults.resolution
        crops = CropConfig.of(dataset.preprocessing, side, family.size_multiple, family.takes_references)
        scales, sees = family.scales_references, family.text.sees_references
        return cls(dataset, replace(crops, scales_references=scales, sees_references=sees))


def full_name(subsets: Sequence[Subset], number: int, name: str) -> str:
    """A sample's name, after that of its dataset if there are several."""
    return f"{subsets[number].dataset.name}/{name}" if len(subsets) > 1 else name


def review_of(subsets: Sequence[Subset], plan: CachePlan, limit: CaptionLimit | None, is_whole: bool = True) -> Review:
    """One part of a dataset cannot tell which references and masks are spare."""
    has_trigger = any(subset.dataset.preprocessing.trigger for subset in subsets)
    found = review(plan, partial(full_name, subsets), limit, has_trigger)
    for number, (dataset, _) in enumerate(subsets if is_whole else ()):
        for folder in dataset.control_images:
            names = (sample.name for subset, sample in plan.samples() if subset == number)
            used = {each.name for name in names for each in folder.find_all(name)}
            if used and (spare := [name for name in folder.image_names() if name not in used]):
                found["notes"].append(f"Not used, since they go with no sample: {some(spare, 3)}.")
    return found


def all_skipped(subsets: Sequence[Subset], plan: CachePlan) -> list[Skipped]:
    numbered = ((number, item) for number in range(len(subsets)) for item in plan.skipped(number))
    return [replace(item, name=full_name(subsets, number, item.name)) for number, item in numbered]


def check_control_images(number: int, dataset: Dataset, plan: CachePlan) -> None:
    """A sample may do without a reference or a mask, but a folder that serves none is a mistake."""
    for control_images in dataset.control_images:
        names = [sample.name for subset, sample in plan.samples() if subset == number]
        found = {name: matches[0].name for name in names if (matches := control_images.find_all(name))}
        lacking, folder = [name for name in names if name not in found], control_images.folder.path
        if len(lacking) == len(names):
            raise LatentsmithError(
                f"No image in {folder} is named like one in {dataset.source}, such as {names[0]}. "
                "Only their endings may differ."
            )
        if lacking:
            note(f"{folder} has no image for {some(lacking, 3)}, which will be used without one.")
        if shared := [file for file, count in Counter(found.values()).items() if count > 1]:
            targets = some((name for name in found if found[name] == shared[0]), 3)
            note(
                f"{len(shared)} file(s) in {folder} each serve several images, as {shared[0]} serves "
                f"{targets}. If that is not meant, give it the subfolders of {dataset.source}."
            )


def check_disk(store: Store, latents: int, text: int, advice: str = "", reserved: int = 0) -> None:
    """Refuse a disk that is too small for so many bytes, or say what will be written."""
    sizes = " and ".join(f"{decimal(size)} of {name}" for name, size in (("latents", latents), ("text", text)) if size)
    if (free := store.free_bytes()) is not None and latents + text + reserved > free:
        sizes += f", with {decimal(reserved)} of output" if reserved else ""
        raise LatentsmithError(
            f"Caching would write {sizes}, but the disk of {store.location} has {decimal(free)} free. "
            f"Make room, or choose another --store. {advice if latents < free else ''}".rstrip()
        )
    if sizes:
        note(f"Caching {sizes} in {store.location}")


@dataclass
class CacheJob:
    """The caching of some datasets. Entering it scans them and plans, and then `run` encodes what the store lacks.

    `prompts` are encoded too, and not counted. So is the empty caption, for dropout and guidance.
    So is what `derive` makes of the plan, and `optional` prompts if the text encoder has to be loaded anyway.
    """

    subsets: Sequence[Subset]
    family: Family
    store: Store
    executor: Executor
    with_text: bool = True
    batch_size: int | None = None
    part: tuple[int, int] = (0, 1)
    prompts: Sequence[str] = ()
    text_options: MemoryOptions = field(default_factory=MemoryOptions)
    vae_tile: int | None = None
    uses_captions: bool = True  # Whether they will be encoded, by this job or during training.
    derive: Callable[[CachePlan], Sequence[str]] | None = None
    optional: Sequence[str] = ()
    _open: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Self:
        shared = self.store, self.executor.dtype, self.batch_size
        largest = max(buckets.resolution for subset in self.subsets for buckets in subset.crop_config.buckets)
        self.images = LatentWork(*shared, self.family.autoencoder.tiled(self.vae_tile), largest)
        options = replace(self.text_options, quantize=self.text_options.quantize or "none")
        self.captions = CaptionWork(*shared, self.family.text, options)
        self.limit = CaptionLimit(self.family.text) if self.uses_captions else None
        with ExitStack() as opened:
            self._read_datasets(opened)
            if self.uses_captions and self.shows_references:
                self._require_text()
            self.derived = self.derive(self.plan) if self.derive else ()
            self._extras = {text_key(prompt): prompt for prompt in ("", *self.prompts, *self.derived)}
            self.latents = opened.enter_context(closing(self._index(self.images)))
            self.plan.want("latents", self.latents)
            if self.with_text:  # Otherwise the text encoder's files are not even looked at.
                self._open_text(opened)
                if self.text_options.quantize is None and any(self._missing_captions()) and self._quantize_to_fit():
                    self._open_text(opened)
                is_loaded = any(self._missing_captions())
                self.optional = [each for each in self.optional if is_loaded or text_key(each) in self.text]
                self._extras |= {text_key(prompt): prompt for prompt in self.optional}
            self._open = opened.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def _read_datasets(self, opened: ExitStack) -> None:
        self.plan = opened.enter_context(closing(CachePlan()))
        for number, (dataset, crop_config) in enumerate(self.subsets):
            with dataset.reading(), progress_bar("Reading the dataset") as bar:
                tasks = self.plan.scan_tasks(number, dataset.units(*self.part), crop_config)
                results = opened.enter_context(closing(self.executor.scan(tasks)))
                for batch in in_batches(results, bar):
                    for found in self.limit.fit(batch, dataset.preprocessing.trigger) if self.limit else batch:
                        self.plan.add(number, found)
        self._refuse_if_empty()
        for number, (dataset, _) in enumerate(self.subsets if self.part[1] == 1 else ()):
            check_control_images(number, dataset, self.plan)

    @property
    def shows_references(self) -> bool:
        return self.family.text.sees_references and self.plan.has_references()

    def _require_text(self) -> None:
        if not self.with_text:
            raise LatentsmithError(
                f"The text encoder of {self.family.name} reads references with their captions, which it does only "
                "while they are cached. Leave out --no-text: such a caption takes little room in the store."
            )

    def _index(self, work: Work) -> Index:
        return Index(work.namespace)

    def _open_text(self, opened: ExitStack) -> None:
        self.text = opened.enter_context(closing(self._index(self.captions)))
        self.plan.want("text", self.text)

    def _quantize_to_fit(self) -> bool:
        for device in self.executor.devices[:1]:
            self.captions = self.captions.quantized_to_fit(self.text_options, device, len(self.executor.devices))
        return self.captions.memory_options.quantize != "none"

    def run(self, owner: Owner | None = None, advice: str = "", reserved: int = 0) -> CacheSummary:
        """`owner` is what `store gc` keeps the entries for: by default, the first dataset with these settings.

        `reserved` bytes of the store's disk are needed afterwards, and `advice` is offered if only the text does not
        fit.
        """
        latents, text = self.bytes_to_write()
        if text:  # Now, and not after all the images.
            self.family.text.check_weights()
        pins = {self.latents.namespace.address: self.plan.keys("latents")}
        if self.with_text:
            pins[self.text.namespace.address] = chain(self.plan.keys("text"), self._extras, [SHARED_ROWS])
        check_disk(self.store, latents, text, advice, reserved)
        dataset, crop_config = self.subsets[0]
        preprocessing = dataset.preprocessing.model_dump(exclude={"resolution"}, exclude_defaults=True)
        settings = [
            redacted(preprocessing),
            crop_config.identity(),
            self.part,
            list(pins),
        ]  # Their hash names the pin on disk.
        self._owner = owner or Owner("dataset", absolute(dataset.name), settings)
        pin_keys(self.store, self._owner, pins)
        # Only now are the entries safe from `store gc`, which may have removed some since they were looked up.
        for kind, index in ({"latents": self.latents} | ({"text": self.text} if self.with_text else {})).items():
            if index.refresh():
                self.plan.want(kind, index)

        with dataset.reading():
            self._encode_images()
        if self.with_text:
            with dataset.reading() if self.shows_references else nullcontext():
                self._encode_captions()
        return self._summary(latents + text)

    def encode_illustrated(self, prompts: Iterable[Prompt]) -> None:
        """Those that have images, once it has `run` for a run, which keeps its earlier pins when it adds more."""
        if wanted := {text_key(each): each for each in prompts if isinstance(each, Illustrated)}:
            self._require_text()
            pin_keys(self.store, self._owner, {self.text.namespace.address: wanted})
            self.text.refresh()
            if missing := [MissingEntry(key, each) for key, each in wanted.items() if key not in self.text]:
                fail = partial(self._fail_caption, {key: each.text for key, each in wanted.items()})
                encode_all(self.executor, self.captions, [EncodeTask(missing)], len(missing), fail)
                check_stored(self.text, wanted)

    def bytes_to_write(self) -> tuple[int, int]:
        """Of latents, and of text."""
        latents = sum(self.images.stored_bytes(image) for *_, image in self.plan.missing("latents"))
        if not self.with_text:
            return latents, 0
        count = sum(1 for _ in self._missing_captions())
        text = self.captions.stored_bytes((text_of(caption) for _, caption in self._missing_captions()), count)
        if SHARED_ROWS not in self.text:
            text += self.family.text.shared_values() * self.executor.dtype.itemsize
        return latents, text

    def manifest(self) -> Manifest:
        rows = (rows_of(*numbered, self._entry, self.caption, self._referenced) for numbered in self.plan.samples())
        return Manifest.from_rows(chain.from_iterable(rows))

    def _entry(self, image: ImageEntry) -> Entry:
        return self.latents[image.key]

    def caption_reader(self) -> CaptionReader:
        return CaptionReader.of(self.text)

    def caption(self, text: str) -> Caption:
        return Caption(text, self.text[text_key(text)] if self.with_text else None)

    def prompt(self, prompt: Prompt) -> Caption:
        """One that has images must have been given to `encode_illustrated`."""
        return self.caption(prompt) if isinstance(prompt, str) else Caption(prompt.text, self.text[text_key(prompt)])

    def _referenced(self, caption: ReferencedCaption) -> Caption:
        """A job that only plans has no entry for it."""
        key = text_key(caption)
        return Caption(caption.text, self.text[key] if self.with_text and key in self.text else None)

    def refuse_damage(self) -> None:
        for number, (dataset, _) in enumerate(self.subsets):
            dataset.refuse_damage(self.plan.skipped(number))

    def _refuse_if_empty(self) -> None:
        """One part of many may rightly have no samples."""
        sizes = self.plan.subset_sizes()
        for number, (dataset, _) in enumerate(self.subsets):
            if self.part[1] == 1 and number not in sizes:
                self.refuse_damage()
                raise dataset.nothing_usable(self.plan.skipped(number))

    def _encode_images(self) -> None:
        if count := self.plan.count("latents", True):
            for device in self.executor.devices[:1]:
                room = max(
                    measure_budget(device, given, idle=True).device for given in (None, self.text_options.memory)
                )
                advice = "Lower --resolution, or give --vae-tile 512."
                refuse_hopeless("Encoding an image", self.images.working_bytes, room, advice)
            encode_all(self.executor, self.images, self.plan.image_tasks(), count, self.plan.fail)
            check_stored(self.latents, (key for _, key, _ in self.plan.missing("latents")))
            self._refuse_if_empty()
            if self.with_text:
                self.plan.want("text", self.text)  # Again, now without the samples whose images failed.

    def _missing_captions(self) -> Iterator[MissingEntry]:
        yield from (MissingEntry(key, prompt) for key, prompt in self._extras.items() if key not in self.text)
        yield from (MissingEntry(key, text) for _, key, text in self.plan.missing("text") if key not in self._extras)

    def _caption_tasks(self) -> Iterator[EncodeTask]:
        plain = (each for each in self._missing_captions() if isinstance(each.value, str))
        yield from self.captions.tasks(plain, self.text)
        yield from self.plan.referenced_caption_tasks() if self.shows_references else ()

    def _fail_caption(self, prompts: dict[str, str], key: str, reason: str) -> None:
        """A sample is skipped, but nothing can stand in for one of `prompts`."""
        if key in prompts or key == SHARED_ROWS:
            raise LatentsmithError(f"The prompt {prompts.get(key, '')!r} {Work.not_finite}. Check the text encoder.")
        self.plan.fail(key, reason)

    def _encode_captions(self) -> None:
        if count := sum(len(task.wanted) for task in self._caption_tasks()):
            fail = partial(self._fail_caption, self._extras)
            encode_all(self.executor, self.captions, self._caption_tasks(), count, fail)
            check_stored(self.text, (key for key, _ in self._missing_captions()))
            self._refuse_if_empty()

    def _summary(self, predicted_bytes: int) -> CacheSummary:
        skipped = all_skipped(self.subsets, self.plan)
        by_reason = defaultdict(list)
        for item in skipped:
            by_reason[item.reason].append(item.name)
        for reason, names in by_reason.items():
            note(f"Skipped {', '.join(names)}: {reason}")
        found = review_of(self.subsets, self.plan, self.limit, is_whole=self.part[1] == 1)
        for sentence in found["notes"]:
            note(sentence)
        return CacheSummary(
            **found,
            input=self.plan.records,
            samples=len(self.plan),
            skipped=[SkippedFile(name=item.name, reason=item.reason) for item in skipped],
            damaged=[item.name for item in skipped if isinstance(item, Damaged)],
            latents=Counts(encoded=self.plan.count("latents", True), reused=self.plan.count("latents", False)),
            text=Counts(encoded=self.plan.count("text", True), reused=self.plan.count("text", False)),
            store=self.store.location,
            predicted_bytes=predicted_bytes,
        )
