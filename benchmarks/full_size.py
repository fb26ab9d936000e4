"""Models of their released sizes with random weights, and measuring a command's peak memory on Linux."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from latentsmith.diagnostics.random_models import RELEASES, write_configs, write_weights

PEAK = """
import re
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], torch.cuda.max_memory_reserved())
"""
OUR_COMMAND = f"import sys, torch\nfrom latentsmith.cli.main import run\nassert not run(sys.argv[1:])\n{PEAK}"


class Measured(NamedTuple):
    resident: int
    on_gpu: int
    seconds: float
    lines: list[str]


def measure(script: str, *arguments) -> Measured:
    """`script` ends with `PEAK`."""
    started, command = time.perf_counter(), [sys.executable, "-c", script, *map(str, arguments)]
    *lines, last = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    resident, on_gpu = map(int, last.split())
    return Measured(resident * 1024, on_gpu, time.perf_counter() - started, lines)


def write_model(alias: str, folder: Path) -> Path:
    """klein-4B takes 16 GB."""
    return write_weights(write_configs(RELEASES[alias], folder))
