"""Which samples and what noise each step gets. Both follow from the seed and the step alone, so a run can resume."""

import hashlib
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow.compute
import torch

from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError
from latentsmith.precompute.captions import CaptionReader
from latentsmith.precompute.manifest import Indices, Manifest
from latentsmith.store.entries import Entry
from latentsmith.store.shelf import Shelf
from latentsmith.training.settings import TrainSettings

VALIDATION_SIZE = 8  # At least this many noise levels, evenly spread; more if more pictures are held out.


class Draw(IntEnum):
    """Each use of the seed has a stream of its own."""

    ORDER, TRAINING, VALIDATION = range(3)


class Batch(NamedTuple):
    clean: torch.Tensor
    noise: torch.Tensor
    quantile: torch.Tensor
    conditioning: Conditioning


class Batches:
    def __init__(
        self, manifest: Manifest, latents: Shelf, text: CaptionReader, empty: Entry, settings: TrainSettings
    ) -> None:
        self._manifest, self._latents, self._text, self._empty, self._settings = (
            manifest,
            latents,
            text,
            empty,
            settings,
        )
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        # Ordered by content, so that renaming files changes nothing. Keys are hashes, so this is also a fair shuffle.
        contents = manifest.contents()
        by_content = [(column, "ascending") for column in ("latents", "text", "repeats")]
        self.order: Indices = pyarrow.compute.sort_indices(contents, by_content).to_numpy().astype(np.int64)
        ordered = contents.drop_columns("name").take(self.order)
        self.fingerprint = _fingerprint(ordered)
        # A picture is held out with all its copies and captions, or validation would not be on unseen pictures.
        picture_number = ordered["latents"].combine_chunks().dictionary_encode().indices.to_numpy()
        self._held_out = self.order[picture_number < settings.holdout]
        self._trained = self.order[picture_number >= settings.holdout]
        if not len(self._trained):
            raise LatentsmithError(f"A holdout of {settings.holdout} leaves none of the pictures to train on.")
        self.per_epoch = len(self._epoch(0))

    def _shuffle(self, epoch: int) -> Indices:
        rng = np.random.default_rng([Draw.ORDER, epoch, self._settings.seed])
        return self._manifest.shuffled_batches(self._trained, self._settings.batch_size, rng)

    def indices(self, number: int) -> list[int]:
        """The manifest rows of the run's `number`th batch."""
        epoch, place = divmod(number, self.per_epoch)
        return [int(index) for index in self._epoch(epoch)[place] if index >= 0]

    def for_step(self, step: int) -> list[Batch]:
        """The batches of the step that follows `step` finished ones."""
        size, count = self._settings.batch_size, self._settings.accumulate
        batches = []
        for number in range(step * count, (step + 1) * count):
            samples = enumerate(self.indices(number), number * size)
            batches.append(_stack([self._sample(index, Draw.TRAINING, slot) for slot, index in samples]))
        return batches

    def for_validation(self) -> Iterator[Batch]:
        indices = self._held_out if len(self._held_out) else self.order[:VALIDATION_SIZE]
        count = max(VALIDATION_SIZE, len(indices))
        for slot in range(count):
            sample = self._sample(int(indices[slot % len(indices)]), Draw.VALIDATION, slot)
            yield _stack([sample._replace(quantile=torch.tensor((slot + 0.5) / count))])

    def _sample(self, index: int, draw: Draw, slot: int) -> Batch:
        row, rng = self._manifest[index], np.random.default_rng([draw, slot, self._settings.seed])
        posterior = self._latents.read(row.latents)
        quantile, chance = rng.random(2)
        noise, jitter = torch.from_numpy(rng.standard_normal((2, *posterior["mean"].shape), dtype=np.float32))
        clean = posterior["mean"].float() + (posterior["std"].float() * jitter if "std" in posterior else 0)
        is_dropped = draw == Draw.TRAINING and chance < self._settings.caption_dropout
        conditioning = self._text.read(self._empty if is_dropped else row.text)
        return Batch(clean, noise, torch.tensor(quantile, dtype=torch.float32), conditioning)

    def check_entries(self) -> None:
        """Set aside every damaged entry of this dataset, so that one cache job can rebuild them all."""
        for row in map(self._manifest.__getitem__, range(len(self._manifest))):
            for shelf, entry in ((self._latents, row.latents), (self._text.shelf, row.text)):
                if not shelf.is_intact(entry):
                    shelf.set_aside([entry])


def _stack(samples: Sequence[Batch]) -> Batch:
    clean, noise, quantile, conditionings = zip(*samples, strict=True)
    conditioning = {name: torch.stack([each[name] for each in conditionings]) for name in conditionings[0]}
    return Batch(torch.stack(clean), torch.stack(noise), torch.stack(quantile), conditioning)


def _fingerprint(table: pyarrow.Table) -> str:
    digest = hashlib.sha256()
    for chunk in table.to_batches(4096):
        for latents, text, repeats in zip(*chunk.to_pydict().values(), strict=True):
            digest.update(f"{latents} {text} {repeats}\n".encode())
    return digest.hexdigest()
