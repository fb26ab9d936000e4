"""Running an encoder over what the store lacks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from latentsmith.runtime.devices import Placement, all_finite, dtype_name, is_out_of_memory, release_memory
from latentsmith.runtime.progress import note

Tensors = dict[str, torch.Tensor]
Encode = Callable[[list[Any]], list[Tensors]]
MAX_SHAPES = 32  # That wait to fill a batch. References may each have a shape of their own.


class Item(NamedTuple):
    key: str
    value: Any
    shape: Hashable = None  # Only items of one shape share a batch.


class BatchEncoder:
    """Loads its network on first use, halves its batch when memory runs out, and goes to float32 on overflow."""

    def __init__(self, load: Callable[[Placement], Encode], placement: Placement, batch_size: int) -> None:
        self._load, self._placement, self._stored_dtype, self._batch_size = load, placement, placement.dtype, batch_size
        self._encode: Encode | None = None

    def run(self, items: Iterable[Item]) -> Iterator[tuple[str, Tensors | Exception | None]]:
        """Yield each key with its tensors, or None if they are never finite. Errors, and tensors, pass through."""
        waiting: dict[Hashable, list[Item]] = defaultdict(list)
        for item in items:
            if isinstance(item.value, Exception | dict):
                yield item.key, item.value
                continue
            waiting[item.shape].append(item)
            if len(waiting[item.shape]) >= self._batch_size:
                yield from self._run_batch(waiting.pop(item.shape))
            elif len(waiting) > MAX_SHAPES:
                yield from self._run_batch(waiting.pop(next(iter(waiting))))
        for batch in waiting.values():
            yield from self._run_batch(batch)

    def load(self) -> Encode:
        self._encode = self._encode or self._load(self._placement)
        return self._encode

    def unload(self) -> None:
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
                self.unload()
            else:
                yield from ((item.key, self._storable(result)) for item, result in zip(batch, results, strict=True))
                items = items[len(batch) :]

    def _try(self, batch: list[Item]) -> list[Tensors] | None:
        """None if the batch does not fit in memory and a smaller one might."""
        encode = self.load()
        try:
            with torch.no_grad():
                results = encode([item.value for item in batch])
        except RuntimeError as error:
            if len(batch) > 1 and is_out_of_memory(error):
                return None
            raise
        return [{name: tensor.cpu() for name, tensor in result.items()} for result in results]

    def _storable(self, tensors: Tensors) -> Tensors | None:
        narrowed = {name: t.to(self._stored_dtype) if t.is_floating_point() else t for name, t in tensors.items()}
        return next((choice for choice in (narrowed, tensors) if all_finite(choice)), None)
