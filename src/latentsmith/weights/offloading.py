"""Streaming blocks of weights from CPU memory to a device, one block ahead of their use."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from latentsmith.weights.quantizing import Parts

SMALLEST_PIECE = 2**18


class _Held:
    """A tensor in CPU memory. torch rounds pinned memory up to a power of two, so it is cut into such pieces."""

    def __init__(self, tensor: torch.Tensor, pinned: bool) -> None:
        self.shape, self.dtype, size = tensor.shape, tensor.dtype, tensor.nbytes
        sizes = [2**bit for bit in range(size.bit_length())[::-1] if size & 2**bit and 2**bit >= SMALLEST_PIECE]
        self.sizes = [each for each in (*sizes, size % SMALLEST_PIECE) if each]
        self.pieces = [_in_host_memory(piece, pinned) for piece in self._cut(tensor.contiguous())]

    def _cut(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return tensor.view(-1).view(torch.uint8).split_with_sizes(self.sizes)

    def copy_to(self, tensor: torch.Tensor) -> None:
        for place, piece in zip(self._cut(tensor), self.pieces, strict=True):
            place.copy_(piece, non_blocking=tensor.is_cuda)


class _Copy(NamedTuple):
    layers: dict[str, Parts]
    arrived: torch.cuda.Event | None


class Streamer:
    """At most two blocks are on the device: the one in use, and the one that is expected next.

    It expects what followed the same two blocks last time. So it learns forward, backward and recomputed passes
    alike, and whatever order a network runs its blocks in.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: dict[str, dict[str, list[_Held]]] = defaultdict(dict)
        self._recent: tuple[str, str] = ("", "")
        self._followers: dict[tuple[str, str], str] = {}
        self.copies: dict[str, _Copy] = {}

    def hold(self, block: str, layer: str, parts: Parts) -> None:
        self._held[block][layer] = [_Held(part, pinned=self._stream is not None) for part in parts]
        self.copies.pop(block, None)

    def fetch(self, block: str, layer: str) -> Parts:
        if block != self._recent[1] or block not in self.copies:
            self._turn_to(block)
        return self.copies[block].layers[layer]

    def _turn_to(self, block: str) -> None:
        if block != self._recent[1]:
            self._followers[self._recent] = block
            self._recent = self._recent[1], block
        wanted = (block, self._followers.get(self._recent, block))
        self.copies = {name: copy for name, copy in self.copies.items() if name in wanted}
        for name in wanted:
            if name not in self.copies:
                self.copies[name] = self._start_copy(name)
        if (arrived := self.copies[block].arrived) is not None:
            torch.cuda.current_stream(self._device).wait_event(arrived)

    def _start_copy(self, block: str) -> _Copy:
        """Memory is taken on the computing stream, which is where it is freed, and filled on the other."""
        held = self._held[block]
        layers = {
            name: tuple(torch.empty(p.shape, dtype=p.dtype, device=self._device) for p in parts)
            for name, parts in held.items()
        }
        if self._stream is not None:  # That memory may still be read by work that is queued.
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            for name, parts in held.items():
                for copy, part in zip(layers[name], parts, strict=True):
                    part.copy_to(copy)
                    if self._stream is not None:  # A copy that is dropped unused is still being written.
                        copy.record_stream(self._stream)
        return _Copy(layers, None if self._stream is None else self._stream.record_event())


def _in_host_memory(tensor: torch.Tensor, pinned: bool) -> torch.Tensor:
    """Only pinned memory can be copied while the GPU works. Where the system allows no more, copies simply wait."""
    try:
        return torch.empty_like(tensor, device="cpu", pin_memory=pinned).copy_(tensor)
    except RuntimeError:
        return tensor.cpu()
