"""Which samples and what noise each step gets. Both follow from the seed and the step alone, so a run can resume."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow.compute
import torch
from torch.utils._pytree import tree_map

from latentsmith.encoders.base import Conditioning, stack
from latentsmith.encoders.batching import without_filling
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family, Origin, with_references
from latentsmith.precompute.captions import Captions
from latentsmith.precompute.manifest import Caption, Indices, Manifest, repeated
from latentsmith.store.namespace import Namespace
from latentsmith.training.config.settings import DataSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.holdout import named

VALIDATION_SIZE = 8  # At least this many noise levels, evenly spread; more if more images are held out.


class RandomStream(IntEnum):
    """Each use of the seed has a stream of its own."""

    ORDER, TRAINING, VALIDATION, PRESERVATION = range(4)


class Batch(NamedTuple):
    """A step's loss is the sum, over its batches and samples, of `weight` times the mean under `mask`."""

    clean: torch.Tensor
    noise: torch.Tensor
    quantile: torch.Tensor
    mask: torch.Tensor
    weight: torch.Tensor
    conditioning: Conditioning


class BaseBatch(NamedTuple):
    """Passes that the base model took. Its predictions are the targets."""

    latents: torch.Tensor
    time: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor
    conditioning: Conditioning


AnyBatch = Batch | BaseBatch


def split(batch: AnyBatch) -> Iterator[AnyBatch]:
    """Into batches of one sample."""
    for index in range(len(batch.weight)):
        sample = tree_map(itemgetter(slice(index, index + 1)), batch)
        yield sample._replace(conditioning=without_filling(sample.conditioning))


class SampleOrder:
    """Which rows of the manifest each batch has. A batch is that of all processes together."""

    def __init__(self, manifest: Manifest, settings: DataSettings, seed: int, processes: int) -> None:
        self.manifest, self.batch_size, self.seed = manifest, settings.batch_size * processes, seed
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        # Ordered by content, so that renaming files changes nothing. These are hashes, so it is also a fair shuffle.
        rows = pyarrow.compute.sort_indices(manifest.table["content"]).to_numpy().astype(np.int64)
        digest = hashlib.sha256()
        for chunk in manifest.table.select(["content"]).take(rows).to_batches(4096):
            digest.update("".join(chunk["content"].to_pylist()).encode())
        self.fingerprint = digest.hexdigest()
        datasets, subsets = settings.all_datasets, manifest.column("subset")
        is_class = np.array([each.is_regularisation for each in datasets])[subsets[rows]]
        self.subject = rows[~is_class]
        # An image is held out with all its copies and captions, or validation would not be on unseen images.
        images = manifest.table["picture"].take(self.subject).combine_chunks().dictionary_encode().indices.to_numpy()
        if isinstance(settings.holdout, int):
            is_held = images < settings.holdout
        else:
            names = manifest.table["name"].take(self.subject).to_pylist()
            is_held = np.isin(images, images[named(settings.holdout, names)])
        self.held_out, trained = self.subject[is_held], self.subject[~is_held]
        if not len(trained):
            cause = f"A holdout of {settings.holdout}" if len(self.subject) else "Having only regularisation images"
            raise LatentsmithError(f"{cause} leaves none of the images to train on.")
        asked = np.array([each.repeats or 0 for each in datasets])[subsets]
        self.repeats: Indices = np.where(asked > 0, asked, manifest.column("repeats"))
        own, others = (repeated(each, self.repeats[each]) for each in (trained, rows[is_class]))
        self._slots = _balanced(own, others)
        self._per_epoch = len(self._epoch(0))
        passes = max(math.ceil(len(others) / len(own)), 1)  # `--epochs` counts those over the subject, as kohya does.
        self.steps_per_epoch = math.ceil(self._per_epoch / passes / settings.accumulate)
        self.mean_batch = len(self._slots) / self._per_epoch

    def _shuffle(self, epoch: int) -> Indices:
        return self.manifest.shuffled_batches(
            self._slots, self.batch_size, np.random.default_rng([RandomStream.ORDER, epoch, self.seed])
        )

    def rows(self, number: int) -> list[int]:
        """Of the run's `number`th batch."""
        epoch, place = divmod(number, self._per_epoch)
        return [int(index) for index in self._epoch(epoch)[place] if index >= 0]


def _balanced(subject: Indices, others: Indices) -> Indices:
    """As many of each, by repeating the fewer, so that none of either is left out."""
    if not len(others):
        return subject
    subject = np.tile(subject, math.ceil(len(others) / len(subject)))
    return np.concatenate([subject, np.resize(others, len(subject))])


@dataclass
class Batches:
    order: SampleOrder
    latents: Namespace
    captions: Captions
    empty: Caption
    family: Family
    settings: DataSettings
    guidance: float
    dist: DistributedContext
    noise_offset: float = 0.0
    preserved: Callable[[int], Sequence[BaseBatch]] | None = None

    def for_step(self, step: int) -> list[AnyBatch]:
        """This process's share of the step that follows `step` finished ones. Every sample of it weighs the same.

        Where a short batch leaves it no sample, it takes one that weighs nothing, since the others wait for its pass.
        """
        count, dist = self.settings.accumulate, self.dist
        shared = {number: self.order.rows(number) for number in range(step * count, (step + 1) * count)}
        weight, batches = 1 / sum(map(len, shared.values())), list[AnyBatch]()
        for number, rows in shared.items():
            places = list(enumerate(rows, number * self.order.batch_size))
            own = places[dist.rank :: dist.size]
            batches.append(
                _stack(
                    [
                        self._sample(row, RandomStream.TRAINING, slot, weight * bool(own))
                        for slot, row in own or places[:1]
                    ]
                )
            )
        return [*batches, *(self.preserved(step) if self.preserved else ())]

    def for_validation(self) -> Iterator[Batch]:
        rows = self.order.held_out if len(self.order.held_out) else self.order.subject[:VALIDATION_SIZE]
        count = max(VALIDATION_SIZE, len(rows))
        for slot in range(count):
            sample = self._sample(int(rows[slot % len(rows)]), RandomStream.VALIDATION, slot, 1 / count)
            yield _stack([sample._replace(quantile=torch.tensor((slot + 0.5) / count))])

    def for_image(self, row: int, quantiles: Sequence[float], is_captioned: bool = True) -> Iterator[Batch]:
        """Every image gets the same noise at each of these, so that their losses can be compared."""
        for slot, quantile in enumerate(quantiles):
            sample = self._sample(row, RandomStream.VALIDATION, slot, 0, is_captioned)
            yield _stack([sample._replace(quantile=torch.tensor(quantile), weight=torch.tensor(1 / len(quantiles)))])

    def _sample(self, index: int, stream: RandomStream, slot: int, weight: float, is_captioned: bool = True) -> Batch:
        row, rng = self.order.manifest[index], np.random.default_rng([stream, slot, self.order.seed])
        dataset, (quantile, chance, flip, variant) = self.settings.all_datasets[row.subset], rng.random(4)
        view, caption = row.views[int(flip * len(row.views))], row.captions[int(variant * len(row.captions))]
        posterior = self.latents.read(view.latents)
        noise, jitter = torch.from_numpy(rng.standard_normal((2, *posterior["mean"].shape), dtype=np.float32))
        if self.noise_offset and stream == RandomStream.TRAINING:  # Guttenberg 2023, "Diffusion with offset noise".
            noise += self.noise_offset * torch.from_numpy(rng.standard_normal((len(noise), 1, 1), dtype=np.float32))
        clean = posterior["mean"].float() + (posterior["std"].float() * jitter if "std" in posterior else 0)
        mask = self.latents.read(view.mask)["mask"].float() if view.mask else torch.ones(clean.shape[1:])
        is_dropped = not is_captioned or (stream == RandomStream.TRAINING and chance < dataset.caption_dropout)
        origin = Origin(row.original_width, row.original_height, view.left, view.top)
        conditioning = with_references(
            self.captions.conditioning(view.caption(self.empty if is_dropped else caption))
            | self.family.settings_conditioning((row.width, row.height), self.guidance, False, origin),
            [self.latents.read(entry)["mean"] for entry in view.references],
        )
        numbers = torch.tensor([quantile, weight * dataset.weight], dtype=torch.float32)
        return Batch(clean, noise, numbers[0], (mask / mask.mean()).nan_to_num()[None], numbers[1], conditioning)


def _stack(samples: Sequence[Batch]) -> Batch:
    *columns, conditionings = zip(*samples, strict=True)
    return Batch._make([*map(torch.stack, columns), stack(conditionings)])
