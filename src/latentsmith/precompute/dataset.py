"""`CachedDataset`: the store as a torch Dataset, for somebody else's trainer."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from latentsmith.data import dataset
from latentsmith.data.settings import Preprocessing
from latentsmith.encoders.base import filled
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import with_references
from latentsmith.files.paths import absolute
from latentsmith.models.registry import open_named
from latentsmith.precompute.captions import CaptionReader
from latentsmith.precompute.executors import choose_executor
from latentsmith.precompute.job import CacheJob, CacheSummary, Subset
from latentsmith.precompute.manifest import Manifest, repeated, sample_latents
from latentsmith.precompute.settings import CachedDatasetSettings, ExecutorSettings
from latentsmith.settings import command
from latentsmith.store.namespace import Namespace, Store
from latentsmith.store.pins import Owner


@command(CachedDatasetSettings, "source", "model")
def _cache(
    settings: CachedDatasetSettings,
) -> tuple[CacheSummary, Manifest, Namespace, CaptionReader, torch.dtype, bool]:
    source = dataset.Dataset(settings.source, settings.group(Preprocessing))
    open_executor = choose_executor(ExecutorSettings(device=settings.device, dtype=settings.dtype))
    family = open_named(settings)
    with (
        open_executor(family.text.half_dtype) as executor,
        CacheJob([Subset.of(source, family)], family, Store(settings.store), executor) as job,
    ):
        job.refuse_damage()
        summary = job.run(Owner("run", absolute(source.name)))  # Somebody's run, if not one of ours.
        job.refuse_damage()
        varies = family.text.varies_in_length
        return summary, job.manifest(), job.latents.namespace, job.caption_reader(), executor.dtype, varies


class CachedDataset(Dataset[dict[str, Any]]):
    """A torch Dataset that caches whatever is missing, then serves samples in source order with no model in memory.

    A sample has `name`, `caption`, `latents` (normalised CHW, sampled afresh with torch's generator), `hidden`,
    `pooled` where the family has it, and `original_size` (height, width) and `crop` (top, left), as SDXL takes them.
    `masks` adds a `mask`, and `references` add `reference_0` and so on. Flips and caption variants are chosen afresh.
    Where the text encoder sees references, `image_places` has the row of `hidden` that each one came before.
    Where captions vary in length, a DataLoader's are filled with zeros, and `text_mask` is true for their own rows.
    """

    __signature__ = inspect.signature(_cache).replace(return_annotation=None)
    settings = CachedDatasetSettings

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        cached = _cache(*arguments, **keywords)
        self.summary, self._manifest, self._latents, self._captions, self._dtype, self._varies_in_length = cached

    def __len__(self) -> int:
        return len(self._manifest)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._manifest[range(len(self))[index]]
        view, caption = row.views[_any_of(len(row.views))], row.captions[_any_of(len(row.captions))]
        posteriors = map(self._latents.read, (view.latents, *view.references))
        latents, *references = (sample_latents(each).to(self._dtype) for each in posteriors)
        mask = {"mask": self._latents.read(view.mask)["mask"] / 255} if view.mask else {}
        return {
            "name": row.name,
            "caption": caption.text,
            "latents": latents,
            "original_size": torch.tensor([row.original_height, row.original_width]),
            "crop": torch.tensor([view.top, view.left]),
        } | with_references(self._captions.conditioning(view.caption(caption)) | mask, references)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """For a DataLoader, which stacks them."""
        samples = [self[index] for index in indices]
        if not self._varies_in_length:
            return samples
        texts = filled([each["hidden"] for each in samples])
        return [each | {name: text[n] for name, text in texts.items()} for n, each in enumerate(samples)]

    def batches(self, batch_size: int, seed: int = 0) -> "BucketBatches":
        """For a DataLoader's `batch_sampler`: shuffled batches of one shape each, with kohya's repeats."""
        if batch_size < 1:
            raise LatentsmithError(f"The batch size must be 1 or more, not {batch_size}.")
        return BucketBatches(self._manifest, batch_size, seed)


def _any_of(count: int) -> int:
    return int(torch.randint(count, ())) if count > 1 else 0


class BucketBatches(Sampler[list[int]]):
    """A batch sampler that keeps to one bucket in a batch. Each epoch has a new order: to resume, call `set_epoch`."""

    def __init__(self, manifest: Manifest, batch_size: int, seed: int) -> None:
        self._manifest, self._batch_size, self._seed, self._epoch = manifest, batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def _shuffle(self) -> Any:
        rng = np.random.default_rng([self._epoch, self._seed % 2**64])
        slots = repeated(np.arange(len(self._manifest)), self._manifest.column("repeats"))
        return self._manifest.shuffled_batches(slots, self._batch_size, rng)

    def __len__(self) -> int:
        return len(self._shuffle())

    def __iter__(self) -> Iterator[list[int]]:
        batches, self._epoch = self._shuffle(), self._epoch + 1
        yield from (batch[batch >= 0].tolist() for batch in batches)
