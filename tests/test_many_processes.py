"""DDP and FSDP2 in two real processes on the CPU, against one process with the same global batch."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import stock
from support.datasets import write_photos
from support.runs import QUIET, flip, metric, state

import latentsmith

# Three buckets of three, two and two pictures, so that some batches leave a process with no sample.
SETTINGS = QUIET | {"steps": 4, "accumulate": 2, "lr": 1e-3, "ema": 0.9, "caption_dropout": 0.3, "validate_every": 4}
SETTINGS |= {"preview_every": 4, "preview_steps": 2, "save_every": 2}


@pytest.fixture
def uneven(tmp_path):
    return write_photos(tmp_path / "uneven", 7)


def launch(launcher, source, model, out, **settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    start = {
        "torchrun": ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", port],
        "accelerate": [
            *("accelerate.commands.launch", "--use_fsdp", "--fsdp_version=2", "--num_processes=2", "--num_machines=1"),
            *("--main_process_ip=127.0.0.1", "--main_process_port", port),
        ],
    }[launcher]
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in settings.items()]
    command = [
        sys.executable,
        "-m",
        *start,
        "-m",
        "latentsmith",
        "train",
        source,
        "--model",
        model,
        "--out",
        out,
        "--json",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(
        [*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | loopback
    )


def finish(job):
    try:
        return job.communicate(timeout=400)
    except subprocess.TimeoutExpired:
        job.terminate()
        raise


def assert_same_run(run, alone):
    for name in ("loss", "grad_norm", "validation_loss"):
        assert metric(run, name) == pytest.approx(metric(alone, name), rel=1e-4)
    for kind in ("weights", "average"):
        ours, theirs, earlier = (
            torch.cat([v.flatten() for _, v in sorted(state(*at, kind).items())])
            for at in ((run, 4), (alone, 4), (alone, 2))
        )
        assert (ours - theirs).norm() < 0.01 * (theirs - earlier).norm()
    with (
        Image.open(run / "previews/step-000004-0.png") as first,
        Image.open(alone / "previews/step-000004-0.png") as second,
    ):
        assert stock.psnr(first, second) > 50


@pytest.mark.parametrize(
    ("launcher", "name", "options", "files"),
    [
        ("torchrun", "klein", {"quantize": "int8", "offload": 0.5}, "lora.safetensors"),
        ("accelerate", "klein", {"full": True, "gradient_checkpointing": True}, "model/transformer/*.safetensors"),
        ("torchrun", "sdxl", {"parallel": "fsdp"}, "lora.safetensors"),
    ],
    ids=["ddp", "fsdp-full", "fsdp-lora"],
)
def test_two_processes_match_one_and_each_resumes_the_others_run(
    uneven, models, tmp_path, launcher, name, options, files
):
    """One process takes two steps, and two take the next two. Then one reads the checkpoint that they left."""
    run, alone, settings = tmp_path / "run", tmp_path / "alone", SETTINGS | options
    latentsmith.train(uneven, models(name), alone, batch_size=2, **settings)
    latentsmith.train(uneven, models(name), run, batch_size=2, **settings | {"steps": 2})
    job = launch(launcher, uneven, models(name), run, batch_size=1, **settings)
    out, err = finish(job)
    assert job.returncode == 0, err
    assert json.loads(out)["resumed_from"] == 2
    assert err.count(f"2 cpu processes with {'ddp' if 'offload' in options else 'fsdp'}") == 1
    (run / "metrics.jsonl").write_text(
        "".join(line for line in (run / "metrics.jsonl").open() if '"step": 2, "val' not in line)
    )
    assert_same_run(run, alone)
    torch.testing.assert_close(*(load_file(next(each.glob(files))) for each in (run, alone)), rtol=0, atol=1e-3)
    for each in (run, alone):
        latentsmith.train(uneven, models(name), each, batch_size=2, **settings | {"steps": 6})
    assert metric(run, "loss") == pytest.approx(metric(alone, "loss"), rel=1e-4)


@pytest.mark.parametrize(("parallel", "full"), [("ddp", {}), ("fsdp", {"full": True})])
def test_a_new_run_survives_rot_and_saves_when_one_process_is_stopped(uneven, models, tmp_path, parallel, full):
    """In 16 bits. Only one process meets the damaged entry, and only one gets the signal."""
    run, settings = tmp_path / "run", QUIET | {"store": tmp_path / "store", "lr": 1e-3, "dtype": "bfloat16"} | full
    latentsmith.train(uneven, models("klein"), tmp_path / "alone", batch_size=2, **settings | {"steps": 6})
    flip(next(tmp_path.glob("store/latents/*/shards/*")), -3, keep_time=True)
    job = launch("torchrun", uneven, models("klein"), run, parallel=parallel, **settings | {"steps": 10_000})
    deadline, log = time.monotonic() + 400, run / "metrics.jsonl"
    while job.poll() is None and time.monotonic() < deadline and not (log.exists() and '"step": 6,' in log.read_text()):
        time.sleep(0.05)
    assert job.poll() is None, finish(job)
    psutil.Process(job.pid).children()[-1].send_signal(signal.SIGTERM)
    _, err = finish(job)
    losses = metric(run, "loss")
    assert f"Saved at step {max(losses)}." in err and state(run, max(losses)) and err.count("fails its checksum") == 1
    assert {step: losses[step] for step in range(1, 7)} == pytest.approx(metric(tmp_path / "alone", "loss"), rel=1e-2)


def test_the_leaders_error_ends_every_process(train, photos, models):
    run = train()
    job = launch("torchrun", photos, models("sd15"), run, **QUIET)
    assert "batch_size was 1 and is now 2 over all processes" in finish(job)[1] and job.returncode
