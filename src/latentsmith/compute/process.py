"""Setting up a process that is ours alone, before it imports torch."""

import gc
import os

from latentsmith.extras import hide_bitsandbytes


def tune_process() -> None:
    gc.set_threshold(50_000)  # At Python's own 700, collecting is a quarter of the time that importing diffusers takes.
    # OpenMP's threads spin 300,000 times as they wait, starving the one that works if another program has a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    hide_bitsandbytes()
