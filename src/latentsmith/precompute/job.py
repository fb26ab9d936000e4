"""One cache job: plan, predict the size, encode the pictures, then encode the captions."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Self, TypedDict

from latentsmith.data.buckets import Buckets
from latentsmith.data.dataset import Dataset
from latentsmith.data.records import Damaged
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.precompute.captions import CaptionReader
from latentsmith.precompute.executors import Executor
from latentsmith.precompute.filling import check_arrived, check_room, fill
from latentsmith.precompute.manifest import Manifest, Row
from latentsmith.precompute.plan import Plan
from latentsmith.precompute.scanning import text_key
from latentsmith.precompute.work import SHARED_ROWS, CaptionWork, PictureWork, Wanted
from latentsmith.runtime.files import absolute
from latentsmith.runtime.progress import note, progress_bar
from latentsmith.store.entries import Entry
from latentsmith.store.index import Index
from latentsmith.store.shelf import Store
from latentsmith.store.uses import User, record_use


class Counts(TypedDict):
    encoded: int
    reused: int


class SkippedFile(TypedDict):
    name: str
    reason: str


class CacheSummary(TypedDict):
    """`input` is `samples` plus the skipped. `latents` and `text` count distinct pictures and captions."""

    input: int
    samples: int
    skipped: list[SkippedFile]
    damaged: list[str]
    latents: Counts
    text: Counts
    store: str
    predicted_bytes: int


@dataclass
class CacheJob:
    """Entering it reads the dataset and plans. Then `run` encodes what the store lacks."""

    dataset: Dataset
    family: Family
    buckets: Buckets
    store: Store
    executor: Executor
    with_text: bool = True
    batch_size: int | None = None
    part: tuple[int, int] = (0, 1)
    _open: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Self:
        shared = self.store, self.executor.dtype, self.batch_size
        self.pictures = PictureWork(*shared, self.family.autoencoder, self.buckets)
        self.captions = CaptionWork(*shared, self.family.text)
        with ExitStack() as opened:
            self.plan = opened.enter_context(closing(Plan()))
            with self.dataset.reading(), progress_bar("Reading the dataset") as bar:
                for found in self.executor.scan(self.plan.numbered(self.dataset.units(*self.part)), self.buckets):
                    self.plan.add(found)
                    bar.advance()
            self._refuse_if_empty()
            self.latents = opened.enter_context(closing(Index(self.pictures.shelf)))
            if self.with_text:  # Otherwise the text encoder's files are not even looked at.
                self.text = opened.enter_context(closing(Index(self.captions.shelf)))
            self._open = opened.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def run(
        self, prompts: Sequence[str] = (), user: User | None = None, advice: str = "", reserved: int = 0
    ) -> CacheSummary:
        """`prompts` are encoded too, and not counted. So is the empty caption, for dropout and guidance.

        `user` is who `store gc` keeps the entries for: by default, this dataset with these settings. `reserved`
        bytes of the store's disk are needed afterwards, and `advice` is offered if only the text does not fit.
        """
        extras = {text_key(prompt): prompt for prompt in ("", *prompts)}
        self.plan.want("latents", self.latents)
        latents = sum(self.pictures.stored_bytes(sample) for _, sample in self.plan.missing("latents"))
        uses, text = {self.latents.shelf.address: self.plan.keys("latents")}, 0
        if self.with_text:
            self.plan.want("text", self.text)
            uses[self.text.shelf.address] = chain(self.plan.keys("text"), extras, [SHARED_ROWS])
            count = sum(1 for _ in self._missing_captions(extras))
            text = self.captions.stored_bytes((caption for _, caption in self._missing_captions(extras)), count)
        check_room(self.store, latents, text, advice, reserved)
        settings = [self.buckets.resolution, self.buckets.square, self.dataset.trigger, self.part, list(uses)]
        record_use(self.store, user or User("dataset", absolute(self.dataset.source), settings), uses)

        with self.dataset.reading():
            self._encode_pictures()
        if self.with_text:
            self._encode_captions(extras)
        return self._summary(latents + text)

    def manifest(self) -> Manifest:
        return Manifest.from_rows(
            Row(
                *(sample.name, sample.caption, sample.repeats, sample.width, sample.height),
                *self.buckets.crop(sample.width, sample.height).size,
                self.latents[sample.latents],
                self.text[sample.text],
            )
            for sample in self.plan.samples()
        )

    def caption_reader(self) -> CaptionReader:
        return CaptionReader.of(self.text)

    def prompt(self, text: str) -> Entry:
        return self.text[text_key(text)]

    def refuse_damage(self) -> None:
        self.dataset.refuse_damage(self.plan.skipped())

    def _refuse_if_empty(self) -> None:
        """One part of many may rightly have no samples."""
        if self.part[1] == 1 and not len(self.plan):
            self.refuse_damage()
            raise self.dataset.nothing_usable(self.plan.skipped())

    def _encode_pictures(self) -> None:
        if count := self.plan.count("latents", True):
            fill(self.executor, self.pictures, self.latents, self.plan.picture_tasks(), count, self.plan.fail)
            check_arrived(self.latents, (sample.latents for _, sample in self.plan.missing("latents")))
            self._refuse_if_empty()
            if self.with_text:
                self.plan.want("text", self.text)  # Again, now without the samples whose pictures failed.

    def _missing_captions(self, extras: dict[str, str]) -> Iterator[Wanted]:
        yield from (Wanted(key, prompt) for key, prompt in extras.items() if key not in self.text)
        yield from (Wanted(s.text, s.caption) for _, s in self.plan.missing("text") if s.text not in extras)

    def _encode_captions(self, extras: dict[str, str]) -> None:
        def fail(key: str, reason: str) -> None:
            if key in extras or key == SHARED_ROWS:
                raise LatentsmithError(
                    f"The prompt {extras.get(key, '')!r} {PictureWork.not_finite}. Check the text encoder."
                )
            self.plan.fail(key, reason)

        if count := sum(len(task.wanted) for task in self.captions.tasks(self._missing_captions(extras), self.text)):
            tasks = self.captions.tasks(self._missing_captions(extras), self.text)
            fill(self.executor, self.captions, self.text, tasks, count, fail)
            check_arrived(self.text, (key for key, _ in self._missing_captions(extras)))
            self._refuse_if_empty()

    def _summary(self, predicted_bytes: int) -> CacheSummary:
        latents, text = (
            Counts(encoded=self.plan.count(k, True), reused=self.plan.count(k, False)) for k in ("latents", "text")
        )
        skipped = self.plan.skipped()
        for item in skipped:
            note(f"Skipped {item.name}: {item.reason}")
        return CacheSummary(
            input=self.plan.records,
            samples=len(self.plan),
            skipped=[SkippedFile(name=item.name, reason=item.reason) for item in skipped],
            damaged=[item.name for item in skipped if isinstance(item, Damaged)],
            latents=latents,
            text=text,
            store=self.store.location,
            predicted_bytes=predicted_bytes,
        )
