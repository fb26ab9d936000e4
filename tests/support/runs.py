"""Making small runs and pictures, and reading what they leave."""

import json
import os

from safetensors.torch import load_file

import latentsmith

PARITY_DB = 65
QUIET = {"steps": 2, "rank": 4, "preview_every": 0, "validate_every": 0, "device": "cpu"}


def metric(run, name):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[name] for row in rows if name in row}


def state(run, step, kind="weights"):
    tensors = load_file(run / f"checkpoints/step-{step:06d}/state.safetensors")
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{kind}/")}


def ours(model, prompt="a red fox", **options):
    """Our picture, with the defaults of `stock.draw`."""
    return latentsmith.sample(
        model, prompt, **{"size": (64, 64), "steps": 3, "guidance": 3.0, "device": "cpu"} | options
    )


def flip(path, offset, keep_time=False):
    """Change one byte, as an edit would or, with `keep_time`, as a failing disk would."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))
