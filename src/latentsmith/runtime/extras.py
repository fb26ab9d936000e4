"""Libraries that are not always installed."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from latentsmith.errors import LatentsmithError

_HIDDEN: set[str] = set()


def install_command(extra: str) -> str:
    """It adds to the latentsmith that is installed, whether that came from a checkout, a wheel or git."""
    return f'pip install "latentsmith[{extra}]"'


def is_installed(module: str) -> bool:
    return module in _HIDDEN or find_spec(module) is not None


def need(module: str, extra: str, purpose: str) -> None:
    if not is_installed(module):
        raise LatentsmithError(f"{purpose} needs {module}. Run: {install_command(extra)}")


def hide_bitsandbytes() -> None:
    """diffusers imports it for every model, which is a third of a command's start. `bitsandbytes` still gives it.

    Only for a process that is ours alone, since diffusers and peft remember that they did not find it.
    """
    if "bitsandbytes" not in sys.modules and is_installed("bitsandbytes"):
        _HIDDEN.add("bitsandbytes")
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]


@cache
def bitsandbytes() -> Any:
    """The library, or None. Call this before diffusers or peft can import it.

    On some CPUs, importing it downloads and runs a kernel from the Hub. We do not use that kernel, so it is not let.
    """
    if not is_installed("bitsandbytes"):
        return None
    if sys.modules.get("bitsandbytes") is None:
        sys.modules.pop("bitsandbytes", None)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
