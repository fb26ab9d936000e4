"""Libraries that are not always installed."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from latentsmith.errors import LatentsmithError


def need(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise LatentsmithError(f"{purpose} needs {module}. In the latentsmith checkout, run: pip install '.[{extra}]'")


@cache
def bitsandbytes() -> Any:
    """The library, or None. Call this before diffusers or peft can import it.

    On some CPUs, importing it downloads and runs a kernel from the Hub. We do not use that kernel, so it is not let.
    """
    if find_spec("bitsandbytes") is None:
        return None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
