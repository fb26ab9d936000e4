"""Running an encoder over what the store lacks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from latentsmith.families.base import Family
from latentsmith.runtime.devices import Placement, all_finite, dtype_name, is_out_of_memory, release_memory
from latentsmith.runtime.progress import note

Tensors = dict[str, torch.Tensor]
Encode = Callable[[list[Any]], Tensors]

# What one batch holds on a GPU. On a CPU a batch is one item: that is as fast, and no result depends on its neighbours.
BATCH_PIXELS = 2 * 1024 * 1024
MAX_PICTURES, MAX_CAPTIONS = 32, 8


@dataclass(frozen=True)
class Item:
    key: str
    value: Any
    shape: Hashable = None  # Only items of one shape share a batch.


class BatchEncoder:
    """Loads its network on first use, halves its batch when memory runs out, and goes to float32 on overflow."""

    def __init__(self, load: Callable[[Placement], Encode], placement: Placement, gpu_batch: int) -> None:
        self._load, self._placement, self._stored_dtype = load, placement, placement.dtype
        self._batch_size = 1 if placement.device.type == "cpu" else gpu_batch
        self._encode: Encode | None = None

    def run(self, items: Iterable[Item]) -> Iterator[tuple[str, Tensors | None]]:
        """Yield each key with its tensors, or with None if they are not finite even in float32."""
        waiting: dict[Hashable, list[Item]] = defaultdict(list)
        for item in items:
            waiting[item.shape].append(item)
            if len(waiting[item.shape]) >= self._batch_size:
                yield from self._run_batch(waiting.pop(item.shape))
        for batch in waiting.values():
            yield from self._run_batch(batch)
        self._unload()

    def _unload(self) -> None:
        if self._encode is not None:
            self._encode = None
            release_memory()

    def _run_batch(self, items: list[Item]) -> Iterator[tuple[str, Tensors | None]]:
        while items:
            batch = items[: self._batch_size]
            results = self._try(batch)
            if results is None:
                self._batch_size = len(batch) // 2
                release_memory()
            elif self._placement.dtype != torch.float32 and not all(map(all_finite, results)):
                note(f"The encoder overflowed in {dtype_name(self._placement.dtype)}, and goes on in float32.")
                self._placement = self._placement.in_float32()
                self._unload()
            else:
                yield from ((item.key, self._storable(result)) for item, result in zip(batch, results, strict=True))
                items = items[len(batch) :]

    def _try(self, batch: list[Item]) -> list[Tensors] | None:
        """None if the batch does not fit in memory and a smaller one might."""
        self._encode = self._encode or self._load(self._placement)
        try:
            with torch.no_grad():
                encoded = {name: tensor.cpu() for name, tensor in self._encode([item.value for item in batch]).items()}
        except RuntimeError as error:
            if len(batch) > 1 and is_out_of_memory(error):
                return None
            raise
        return [{name: tensor[index] for name, tensor in encoded.items()} for index in range(len(batch))]

    def _storable(self, tensors: Tensors) -> Tensors | None:
        narrowed = {name: tensor.to(self._stored_dtype) for name, tensor in tensors.items()}
        return next((choice for choice in (narrowed, tensors) if all_finite(choice)), None)


def picture_encoder(family: Family, placement: Placement, resolution: int) -> BatchEncoder:
    """Its items are height × width × 3 arrays of bytes."""

    def load(where: Placement) -> Encode:
        encoder = family.autoencoder.load_encoder(where)

        def encode(arrays: list[Any]) -> Tensors:
            levels = torch.from_numpy(np.stack(arrays)).to(where.device).permute(0, 3, 1, 2)
            posterior: Tensors = encoder(levels / 127.5 - 1)
            return posterior

        return encode

    return BatchEncoder(load, placement, min(max(BATCH_PIXELS // resolution**2, 1), MAX_PICTURES))


def caption_encoder(family: Family, placement: Placement) -> BatchEncoder:
    return BatchEncoder(lambda where: family.load_text_encoder(where).encode, placement, MAX_CAPTIONS)
