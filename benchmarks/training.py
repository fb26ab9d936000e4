"""Training beside diffusers and peft: `python benchmarks/training.py [speed] [memory]`.

Both cases run `latentsmith train` on a klein with random weights, which changes no timing.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from full_size import KLEIN_4B, OUR_COMMAND, PEAK, diffusers, measure, replace_network, write_klein_4b
from support import plain, stock
from support.datasets import write_photos
from support.runs import metric

import latentsmith
from latentsmith.runtime.devices import DTYPES
from latentsmith.training.metrics import Metrics
from latentsmith.training.trainer import Trainer

LABELS = {True: "checkpointed", False: "not checkpointed"}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
QUIET = {"rank": 16, "preview_every": 0, "validate_every": 0, "square": True}
# Only the transformer, which is the least that a plain script could load, in bfloat16 and checkpointed.
THEIR_COMMAND = f"""
import sys, torch
from latentsmith.runtime.extras import bitsandbytes
bitsandbytes()
import diffusers.training_utils, peft
network = diffusers.Flux2Transformer2DModel.from_pretrained(sys.argv[1], dtype=torch.bfloat16).to(sys.argv[2])
layers = [n for n, m in network.named_modules() if "transformer_blocks" in n and isinstance(m, torch.nn.Linear)]
network.add_adapter(peft.LoraConfig(r=16, target_modules=layers))
network.enable_gradient_checkpointing()
diffusers.training_utils.cast_training_params(network)
optimizer = torch.optim.AdamW(p for p in network.parameters() if p.requires_grad)
def draw(*shape): return torch.randn(shape, dtype=torch.bfloat16, device=sys.argv[2])
prediction = network(draw(1, 256, 128), draw(1, 512, 7680), draw(1), draw(256, 4), draw(512, 4)).sample
prediction.float().square().mean().backward()
optimizer.step()
{PEAK}
"""


def speed(folder: Path, options: argparse.Namespace) -> None:
    """Each of our steps is followed by theirs on the same batch, so both sides meet the same load on the machine."""
    model, photos = stock.write("klein", folder / "model"), write_photos(folder / "photos", 2)
    shape = KLEIN_4B | {"num_attention_heads": options.heads, "joint_attention_dim": 48}
    shape |= dict(zip(("num_layers", "num_single_layers"), options.blocks, strict=True))
    replace_network(model / "transformer", lambda: diffusers.Flux2Transformer2DModel(**shape))
    print(f"width {128 * options.heads}, {options.blocks} blocks, {options.resolution} px")
    for recomputes in (True, False):
        times = race(model, photos, folder / f"run-{recomputes}", recomputes, options)
        for name in list(times)[1:]:
            ratio = statistics.median(theirs / ours for ours, theirs in zip(times["ours"], times[name], strict=True))
            medians = (statistics.median(times[side]) for side in ("ours", name))
            print(f"ours {LABELS[recomputes]}: {next(medians):.2f} s; peft {name}: {next(medians):.2f} s; {ratio:.2f}x")


def race(model: Path, photos: Path, run: Path, recomputes: bool, options: argparse.Namespace) -> dict[str, list[float]]:
    device, dtype, our_step = torch.device(options.device), DTYPES[options.dtype], Trainer.train_step
    pipeline, times, theirs = stock.load(model), {"ours": []}, {}
    network = pipeline.transformer.to(device, dtype)

    def timed(side: str, function):
        started = CLOCKS[options.clock]()
        result = function()
        times.setdefault(side, []).append(CLOCKS[options.clock]() - started)
        return result

    def their_step(batch) -> float:
        hidden = {"hidden": batch.conditioning["hidden"].to(device, dtype)}
        moved = batch._replace(clean=batch.clean.to(device), noise=batch.noise.to(device), conditioning=hidden)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), device:
            loss = plain.losses(pipeline, moved).float().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs["weights"], 1.0)
        theirs["optimizer"].step()
        theirs["optimizer"].zero_grad()
        return loss.item()

    def ours(trainer: Trainer, batches) -> dict:
        if not theirs:
            theirs["weights"] = list(plain.adapt(pipeline, trainer.parameters, 16, 16).values())
            diffusers.training_utils.cast_training_params(network)
            theirs["optimizer"] = torch.optim.AdamW(theirs["weights"], lr=1e-9)
        theirs["batches"] = batches
        return timed("ours", lambda: our_step(trainer, batches))

    def log(metrics: Metrics, step: int, **result: float) -> None:
        """Outside our step, so that nothing which it sets for the process applies to theirs."""
        for checkpointed in dict.fromkeys((recomputes, True)):
            (network.enable_gradient_checkpointing if checkpointed else network.disable_gradient_checkpointing)()
            loss = timed(LABELS[checkpointed], lambda: their_step(*theirs["batches"]))
            assert math.isclose(loss, result["loss"], rel_tol=2e-2), (loss, result)

    settings = QUIET | {"steps": options.steps + 1, "resolution": options.resolution, "lr": 1e-9}
    with mock.patch.object(Trainer, "train_step", ours), mock.patch.object(Metrics, "log", log):
        latentsmith.train(
            photos,
            model,
            run,
            gradient_checkpointing=recomputes,
            device=options.device,
            dtype=options.dtype,
            **settings,
        )
    return {side: seconds[1:] for side, seconds in times.items()}  # The first step warms both sides up.


def memory(folder: Path, options: argparse.Namespace) -> None:
    """The whole command on a released-size klein-4B, with an empty store. It needs 16 GB of disk, and Linux."""
    model, photos = write_klein_4b(folder / "model"), write_photos(folder / "photos", 1)

    def measured(name: str, *command) -> list[str]:
        done = measure(*command)
        peaks = f"{done.resident / 1e9:.2f} GB resident, {done.on_gpu / 1e9:.2f} GB on the GPU"
        print(f"{name}: peak {peaks}; {done.seconds:.0f} s")
        return done.lines

    flags = ["--quantize=int8", "--quantize-text=int8", "--resolution=256", "--steps=2", "--square", "--json"]
    flags += ["--preview-every=0", "--validate-every=0", "--device", options.device, "--dtype", options.dtype]
    lines = measured("ours", OUR_COMMAND, "train", photos, "--model", model, "--out", folder / "run", *flags)
    print(json.loads(lines[0])["memory"], "seconds a step:", metric(folder / "run", "seconds"))
    measured("diffusers and peft, one step", THEIR_COMMAND, model / "transformer", options.device)


def main() -> None:
    cases = {case.__name__: case for case in (speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--heads", type=int, default=4, help="of 128 values; klein-4B has 24")
    parser.add_argument("--blocks", type=int, nargs=2, default=[5, 20], help="double and single")
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--clock", default="wall", choices=CLOCKS, help="cpu, with one thread, suits a busy machine")
    parser.add_argument(
        "--no-onednn", action="store_true", help="give both sides the same matrix products, as on a GPU"
    )
    options = parser.parse_args()
    torch.backends.mkldnn.enabled = not options.no_onednn
    print(f"{options.device}, {options.dtype}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            cases[name](Path(folder), options)


if __name__ == "__main__":
    main()
