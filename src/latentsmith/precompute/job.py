"""One cache job: plan, predict the size, encode the pictures, then encode the captions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from typing import Self, TypedDict

import numpy as np
from rich.filesize import decimal

from latentsmith.data import images
from latentsmith.data.buckets import Buckets
from latentsmith.data.dataset import Dataset
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Sample
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.precompute.encoding import BatchEncoder, Item, caption_encoder, picture_encoder
from latentsmith.precompute.manifest import Manifest, Row
from latentsmith.precompute.plan import Plan, Planned, picture_digest, text_key
from latentsmith.runtime.devices import Placement, dtype_name, explain_out_of_memory
from latentsmith.runtime.progress import note, progress_bar
from latentsmith.runtime.threads import map_ahead
from latentsmith.store.entries import Entry
from latentsmith.store.index import Index
from latentsmith.store.shelf import Store
from latentsmith.store.writer import Writer

CHANGED = "changed or vanished while it was being cached; run the command again"
NOT_FINITE = "is encoded to values that are not finite, even in float32"


class Counts(TypedDict):
    encoded: int
    reused: int


class SkippedFile(TypedDict):
    name: str
    reason: str


class CacheSummary(TypedDict):
    """`latents` and `text` count the source's distinct pictures and captions."""

    samples: int
    skipped: list[SkippedFile]
    latents: Counts
    text: Counts
    store: str
    predicted_bytes: int


class CacheJob:
    """Entering it reads the dataset and plans. Then `run` encodes what the store lacks."""

    def __init__(self, dataset: Dataset, family: Family, placement: Placement, buckets: Buckets, store: Store) -> None:
        self.dataset, self.family, self.placement, self.buckets, self.store = dataset, family, placement, buckets, store
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self.plan = self._open.enter_context(closing(Plan(self.dataset, self.buckets)))
        self._refuse_if_empty()
        dtype = {"dtype": dtype_name(self.placement.dtype)}
        latents = self.family.autoencoder.recipe() | dtype | {"preprocessing": images.VERSION}
        self.latents = self._open.enter_context(closing(Index(self.store.shelf("latents", latents))))
        self.text = self._open.enter_context(
            closing(Index(self.store.shelf("text", self.family.text_recipe() | dtype)))
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def run(self, text: bool = True, prompts: Sequence[str] = ()) -> CacheSummary:
        """`prompts` are encoded too, and not counted. So is the empty caption, for dropout and guidance."""
        extras = {text_key(prompt): prompt for prompt in ("", *prompts) if text and text_key(prompt) not in self.text}
        self.plan.want("latents", self.latents)
        if text:
            self.plan.want("text", self.text)
        predicted = self._check_room(len(extras))
        with explain_out_of_memory("encoding", "Try a lower --resolution, --dtype bfloat16, or --device cpu."):
            self._encode_pictures()
            self._refuse_if_empty()
            if text:
                self._encode_captions(extras)
        self._refuse_if_empty()
        counts = [
            Counts(encoded=self.plan.count(k, True), reused=self.plan.count(k, False)) for k in ("latents", "text")
        ]
        return CacheSummary(
            samples=len(self.plan),
            skipped=[SkippedFile(name=item.name, reason=item.reason) for item in self.plan.skipped()],
            latents=counts[0],
            text=counts[1],
            store=self.store.location,
            predicted_bytes=predicted,
        )

    def manifest(self) -> Manifest:
        return Manifest.from_rows(
            Row(s.name, s.caption, s.repeats, *self._size(s), self.latents[s.latents], self.text[s.text])
            for s in self.plan.samples()
        )

    def prompt(self, text: str) -> Entry:
        return self.text[text_key(text)]

    def _size(self, sample: Planned) -> tuple[int, int]:
        return self.buckets.crop(sample.width, sample.height).size

    def _refuse_if_empty(self) -> None:
        if not len(self.plan):
            self.dataset.skipped = self.plan.skipped()
            self.dataset.refuse_damage()
            raise self.dataset.nothing_usable()

    def _check_room(self, extra_captions: int) -> int:
        vae, itemsize = self.family.autoencoder, self.placement.dtype.itemsize
        pixels = sum(math.prod(self._size(sample)) for sample in self.plan.missing("latents"))
        latents = pixels // vae.reduction**2 * vae.channels * (2 if vae.sampled else 1) * itemsize
        per_caption = sum(map(math.prod, self.family.spec.text_shapes.values())) * itemsize
        text = (self.plan.count("text", True) + extra_captions) * per_caption
        sizes, free = f"{decimal(latents)} of latents and {decimal(text)} of text", self.store.free_bytes()
        if free is not None and latents + text > free:
            advice = " `latentsmith cache --no-text` stores only the latents." if latents < free else ""
            raise LatentsmithError(
                f"Caching would write {sizes}, but the disk of {self.store.location} has {decimal(free)} free. "
                f"Make room, or choose another --store.{advice}"
            )
        if latents + text:
            note(f"Caching up to {sizes} in {self.store.location}")
        return latents + text

    def _encode_pictures(self) -> None:
        if not (count := self.plan.count("latents", True)):
            return
        again = ((sample, self.plan.visit(sample.name)) for sample in self.dataset.scan())
        encoder = picture_encoder(self.family, self.placement, self.buckets.resolution)
        with closing(map_ahead(self._decode, ((sample, plan) for sample, plan in again if plan))) as decoded:
            self._fill(self.latents, encoder, self._usable(decoded), count, "Encoding pictures", NOT_FINITE)
        for key in [sample.latents for sample in self.plan.missing("latents") if sample.latents not in self.latents]:
            self.plan.fail("latents", key, CHANGED)

    def _decode(self, job: tuple[Sample, Planned]) -> Item:
        """On a worker thread, while the encoder runs. The value is the pixels, or why there are none."""
        sample, planned = job
        crop = self.buckets.crop(planned.width, planned.height)
        try:
            data = sample.read()
            if picture_digest(data) != planned.digest:
                raise UnusableError(CHANGED)
            return Item(planned.latents, np.asarray(images.decode_crop(data, crop)), crop.size)
        except UnusableError as error:
            return Item(planned.latents, error)

    def _usable(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if isinstance(item.value, UnusableError):
                self.plan.fail("latents", item.key, str(item.value))
            else:
                yield item

    def _encode_captions(self, extras: dict[str, str]) -> None:
        self.plan.want("text", self.text)  # Again, now without the samples whose pictures failed.
        own = (Item(sample.text, sample.caption) for sample in self.plan.missing("text") if sample.text not in extras)
        items = chain((Item(key, prompt) for key, prompt in extras.items()), own)
        encoder, count = caption_encoder(self.family, self.placement), self.plan.count("text", True) + len(extras)
        self._fill(self.text, encoder, items, count, "Encoding captions", f"its caption {NOT_FINITE}")
        if failed := [prompt for key, prompt in extras.items() if key not in self.text]:
            raise LatentsmithError(f"The prompt {failed[0]!r} {NOT_FINITE}. Check the text encoder's weights.")

    def _fill(
        self, index: Index, encoder: BatchEncoder, items: Iterable[Item], count: int, title: str, reason: str
    ) -> None:
        with Writer(index.shelf) as writer, progress_bar(title, count) as bar:
            for key, tensors in encoder.run(items):
                if tensors is None:
                    self.plan.fail(index.shelf.kind, key, reason)
                else:
                    writer.add(key, tensors)
                bar.advance()
        index.refresh()


def report_skipped(summary: CacheSummary) -> None:
    for item in summary["skipped"]:
        note(f"Skipped {item['name']}: {item['reason']}")
