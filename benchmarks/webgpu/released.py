"""Export a model of its released size, and run each stage once against PyTorch, within WebGPU's default limits.

    python benchmarks/webgpu/released.py MODEL WORK [--size 512x512] [--bits 4] [--host node|chromium]

With no --host it only exports. An export that is already in WORK is used again.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from hosts import HOSTS, prepare


def export(model, site, flags):
    start = time.monotonic()
    command = [sys.executable, "-m", "latentsmith", "export", model, "--to", "webgpu", "--out", site, "--no-verify"]
    summary = json.loads(subprocess.run([*command, *flags, "--json"], check=True, stdout=subprocess.PIPE).stdout)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Exported in {time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    print(f"Peak memory {peak / 1e9:.2f} GB; folder {summary['bytes'] / 1e9:.2f} GB; {summary['quantized_db']}")


def describe(site):
    code = [path.read_bytes() for path in site.rglob("*.*") if path.suffix != ".bin"]
    print(f"All but the weights, gzipped file by file: {sum(len(gzip.compress(each)) for each in code) / 1e3:.0f} KB")
    for path in sorted(site.glob("programs/*")):
        program = json.loads(path.read_text())
        print(
            f"{path.stem}: {len(program['dispatches'])} dispatches, {len(program['shaders'])} shaders, "
            f"{sum(program['slots']) / 1e6:.0f} MB of scratch, in buffers of up to {max(program['slots']) >> 20} MiB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("work", type=Path)
    parser.add_argument("--host", choices=HOSTS)
    options, flags = parser.parse_known_args()
    site = options.work / "site"
    if not site.exists():
        export(options.model, site, flags)
    describe(site)
    if options.host:
        prepare(options.work)
        got = HOSTS[options.host](options.work, "check")
        print(f"On {got['adapter']}: weights {got['weights'] / 1e9:.2f} GB, peak {got['peak'] / 1e9:.2f} GB")
        for check in got["checks"]:
            print(f"{check['name']}: {check['decibels']} dB, {check['milliseconds'] / 1e3:.1f} s, {check['fault']}")


if __name__ == "__main__":
    main()
