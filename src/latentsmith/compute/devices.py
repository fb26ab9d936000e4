"""Choosing a device and a dtype, and giving memory back."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psutil
import torch

from latentsmith.compute.allocator import return_free_pages
from latentsmith.compute.cuda_memory import configure_allocator, renew_caps
from latentsmith.compute.hardware import describe_machine, device_name, torch_gpus, why_unusable
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
OUT_OF_MEMORY_WORDS = (
    "out of memory",  # CUDA's runtime, and MPS.
    "Invalid buffer size",  # MPS, for one tensor that is larger than Metal allows.
    *("can't allocate memory", "not enough memory"),  # The CPU allocator, and the same on Windows.
    *("std::bad_alloc", "bad allocation"),  # C++, and the same on Windows.
    *("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED"),  # cuBLAS and cuDNN.
)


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
    """The devices in a list like `cuda:0,cuda:2`. Plain `cuda`, which is also the default, is every usable GPU."""
    listed = [name.strip() for name in str(names).split(",")] if names else []
    devices = [_choose_device(name) for name in listed] or [_choose_device(None)]
    if listed in ([], ["cuda"]) and devices[0].type == "cuda":
        return [torch.device(gpu["id"]) for gpu in torch_gpus() if gpu["usable"]]
    return devices


def _choose_device(name: str | None) -> torch.device:
    if name is not None and str(name) == "cpu":  # Without starting CUDA.
        return torch.device("cpu")
    gpus, others = torch_gpus(), ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    usable = [gpu["id"] for gpu in gpus if gpu["usable"]]
    best = "cuda" if usable else others[0]
    kind, _, index = str(best if name is None else name).partition(":")
    if kind == "cuda" and not index and usable:
        return torch.device("cuda" if gpus[0]["usable"] else usable[0])
    if (index or "0").isdecimal():
        number = int(index or 0)
        if kind in others and not number:
            return torch.device(kind)
        if kind == "cuda" and number < len(gpus):
            if not gpus[number]["usable"]:
                raise LatentsmithError(why_unusable(gpus[number]))
            return torch.device(kind, number)
    problem = describe_machine()["problem"] if kind == "cuda" else None
    raise LatentsmithError(problem or f"This machine has no device {name!r}. It has: {', '.join(usable + others)}.")


def gpu_problem() -> str | None:
    """Why the default device is the CPU although there is an NVIDIA card, with the command that fixes it."""
    return describe_machine()["problem"] if _choose_device(None).type == "cpu" else None


def check_devices(names: str | None) -> None:
    """Call it before any download. Beside a card that torch cannot use, a job takes the CPU only if it is told to."""
    if not names and (problem := gpu_problem()):
        raise LatentsmithError(f"{problem}\nTo use the CPU instead, which is far slower, give --device cpu.")
    choose_devices(names)


def announce_devices(devices: Sequence[torch.device], dtype: torch.dtype) -> None:
    named = ", ".join(f"{device} ({device_name(device)})" for device in devices)
    note(f"Using {named} in {dtype_name(dtype)}.")


def start_on(placement: Placement) -> None:
    """A command's first step on its device: say which it is, and set up its allocator."""
    announce_devices([placement.device], placement.dtype)
    configure_allocator(placement.device)


def release_memory() -> None:
    """Free networks that nothing refers to any more, so that the next stage has their memory."""
    gc.collect()
    return_free_pages()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        renew_caps()
        if hasattr(torch.accelerator, "empty_host_cache"):  # The pinned memory of offloaded blocks.
            torch.accelerator.empty_host_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def memory_held(device: torch.device) -> int:
    """The bytes that this process keeps from others, with what its allocator holds for the next step."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return int(torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss)


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CUDA allocator has an exception type for this; the others have only their words."""
    says_so = isinstance(error, RuntimeError) and any(word in str(error) for word in OUT_OF_MEMORY_WORDS)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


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
