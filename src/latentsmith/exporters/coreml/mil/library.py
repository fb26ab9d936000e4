"""coremltools, imported without its warnings. It defines the format, and on macOS it runs Core ML."""

import logging
import warnings
from functools import cache
from importlib import import_module
from typing import Any

from latentsmith.runtime.extras import need


@cache
def coremltools() -> Any:
    need("coremltools", "coreml", "Core ML")
    logging.getLogger("coremltools").setLevel(logging.ERROR)  # It lists every part of itself that needs a Mac.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return import_module("coremltools")
