"""Making the C library keep the memory that a network has just freed, as a GPU's allocator does."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

MALLOC_LIMITS = {-1: 64 * 2**20, -3: 32 * 2**20}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, where glibc lets them settle.


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """glibc gives every large activation fresh pages, and faulting them in is a fifth of a network's time on a CPU."""
    options = MALLOC_LIMITS if device.type == "cpu" else {}
    for option in options:
        _mallopt()(option, 2**30)
    try:
        yield
    finally:
        for option, usual in options.items():
            _mallopt()(option, usual)


@cache
def _mallopt() -> Callable[[int, int], object]:
    return ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda option, value: None
