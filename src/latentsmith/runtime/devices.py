"""Choosing a device and a dtype, and giving memory back."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from latentsmith.errors import LatentsmithError
from latentsmith.runtime.allocator import return_free_pages

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """Where a network runs and in what precision, and how the linear layers of its blocks are held.

    `offload` is the share of blocks that wait in CPU memory. A `trained` network keeps its weights in float32.
    `w8a8` says which products take their activations in 8 bits too: those of the "forward" pass, or "both".
    """

    device: torch.device
    dtype: torch.dtype
    quantize: str = "none"
    offload: float = 0.0
    trained: bool = False
    w8a8: str = "off"

    def in_float32(self) -> "Placement":
        return replace(self, dtype=torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_placement(device: str | None, dtype: str | None, half_dtype: torch.dtype) -> Placement:
    """Default to the best device there is."""
    chosen = _choose_device(device)
    return Placement(chosen, choose_dtype(dtype, chosen, half_dtype))


def choose_dtype(name: str | None, device: torch.device, half_dtype: torch.dtype) -> torch.dtype:
    """Default to `half_dtype` on a GPU, and to float32 on a CPU."""
    if name is None:
        return torch.float32 if device.type == "cpu" else half_dtype
    if name not in DTYPES:
        raise LatentsmithError(f"Unknown dtype {name!r}. Use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def choose_devices(names: str | None) -> list[torch.device]:
    """The devices in a list like `cuda:0,cuda:2`. Plain `cuda`, which is also the default, is every GPU."""
    devices = [_choose_device(name.strip()) for name in str(names).split(",")] if names else [_choose_device(None)]
    if devices == [torch.device("cuda")]:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return devices


def _choose_device(name: str | None) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name is None:
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = str(name).partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        present = [f"cuda:{i}" for i in range(counts["cuda"])] + [k for k in ("mps", "cpu") if counts[k]]
        raise LatentsmithError(f"This machine has no device {name!r}. It has: {', '.join(present)}.")
    return torch.device(kind, int(index)) if index and kind == "cuda" else torch.device(kind)


def release_memory() -> None:
    """Free networks that nothing refers to any more, so that the next stage has their memory."""
    gc.collect()
    return_free_pages()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        if hasattr(torch.accelerator, "empty_host_cache"):  # The pinned memory of offloaded blocks.
            torch.accelerator.empty_host_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an exception type for this; MPS and the CPU allocator have only their words."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


@contextmanager
def explain_out_of_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise LatentsmithError(f"Out of memory while {doing}. {advice}") from error


def all_finite(tensors: dict[str, torch.Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors.values())
