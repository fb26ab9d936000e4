"""`doctor`: that each check can fail, and what its report says. Faults are planted in jobs that run in this process."""

import json
import os
import re
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import ImageOps
from support.cards import RTX_4090, pretend
from support.fast import graphs  # noqa: F401

import latentsmith
from latentsmith.data import images
from latentsmith.diagnostics import checks, speed, steps
from latentsmith.diagnostics.meters import PeakMemory
from latentsmith.diagnostics.privacy import anonymous
from latentsmith.diagnostics.random_models import RELEASES, open_random, write_configs, write_weights
from latentsmith.diagnostics.summary import markdown
from latentsmith.diagnostics.worker import Worker, attempt
from latentsmith.diagnostics.workloads import find_workload
from latentsmith.encoders.base import TextEncoder
from latentsmith.errors import LatentsmithError, StoppedError
from latentsmith.events.jobs import job
from latentsmith.families.flux2 import Flux2Klein
from latentsmith.lora.layers import LeanLinear
from latentsmith.models.writer import networks
from latentsmith.sampling import generation
from latentsmith.training import trainer
from latentsmith.weights import offloading, quantization, quantized_linear, w8a8

pytestmark = pytest.mark.slow


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(Worker, "_exchange", lambda self, row, seconds: attempt(row))
    monkeypatch.setattr(speed, "STEPS_SECONDS", 0)


@pytest.fixture(scope="module")
def klein(tmp_path_factory):
    """Narrower still than doctor's own."""
    release, folder = Flux2Klein.tiny_release, tmp_path_factory.mktemp("doctor") / "klein"
    narrow = release.denoiser | {"attention_head_dim": 16, "axes_dims_rope": [4] * 4}
    return find_workload(
        write_weights(write_configs(release._replace(denoiser=narrow), folder)), folder, None, "cpu", None
    )


def spoil(monkeypatch, owner, name, change):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(sound(*args, **kwargs)))


def steeper(tensor):
    """The same values, with half as much gradient again."""
    return tensor + (tensor - tensor.detach()) / 2


def rolled(tensor):
    return tensor.roll(1, -1)


def by_name(rows):
    return {row["name"]: row for row in rows}


WRONG_WEIGHT = (quantization.RowScaled, "unpack", rolled)
FAULTS = [
    ("cache", "latents", (images, "decode_crop", ImageOps.mirror)),
    ("cache", "text", (TextEncoder, "encode_for_store", lambda rows: [{"hidden": r["hidden"] * 1.01} for r in rows])),
    ("sampling", "image", (generation, "denoise", lambda states: (each * 1.05 for each in states))),
    ("eager", "gradient", (trainer.Trainer, "_loss", steeper)),
    ("eager", "loss", (trainer.Trainer, "_loss", lambda loss: loss + 0.1)),
    ("eager", "update", (trainer, "learning_rate", lambda rate: rate * 1.1)),
    ("checkpointed", "gradient", (LeanLinear, "forward", steeper)),
    ("int8", "gradient", WRONG_WEIGHT),
    ("fp8", "gradient", WRONG_WEIGHT),
    ("nf4", "gradient", (quantization.NormalFloat4, "unpack", rolled)),
    ("int8-w8a8-forward", "gradient", (w8a8, "product_in_8_bits", lambda product: product * 0.7)),
    ("fp8-w8a8-forward", "gradient", (w8a8, "product_in_8_bits", rolled)),
    (
        "int8-w8a8-both",
        "gradient",
        (quantized_linear.QuantizedLinear, "input_gradient", lambda gradient: gradient * 0.7),
    ),
    ("fp8-w8a8-both", "gradient", (quantized_linear.QuantizedLinear, "input_gradient", rolled)),
    ("offloaded", "gradient", (offloading, "_in_host_memory", torch.zeros_like)),
]


@pytest.mark.parametrize(("name", "of", "fault"), FAULTS, ids=[f"{name}-{of}" for name, of, _ in FAULTS])
def test_a_check_finds_a_planted_fault(name, of, fault, klein, tmp_path, monkeypatch):
    spoil(monkeypatch, *fault)
    found = checks.run_check(name, klein, tmp_path)
    assert found.of == of and found.error > found.limit


@pytest.mark.parametrize("name", [name for name in checks.CHECKS if "compiled" not in name])
def test_it_passes_without_one(name, klein, tmp_path):
    found = checks.run_check(name, klein, tmp_path)
    assert found.error < found.limit
    assert found.error > 1e-3 or "quantize" not in checks.STEPS.get(name, ())  # So the weights really were rounded.
    assert name in [each for each, *_ in FAULTS]


@pytest.mark.parametrize("name", ["compiled", "compiled-w8a8"])
def test_wrongly_compiled_code_is_found(name, klein, tmp_path, monkeypatch):
    def miscompile(run, **_):
        return lambda *args: torch.utils._pytree.tree_map_only(torch.Tensor, steeper, run(*args))

    monkeypatch.setattr(torch, "compile", miscompile)
    found = checks.run_check(name, klein, tmp_path)
    assert found.of == "gradient" and found.error > found.limit


def test_a_step_that_fell_back_to_eager_is_not_called_compiled(klein, tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("No C compiler")

    monkeypatch.setattr(torch, "compile", lambda run, **_: refuse)
    with pytest.raises(LatentsmithError, match=r"(?s)did not run compiled.*No C compiler"):
        checks.run_check("compiled", klein, tmp_path)


def test_a_result_that_is_not_a_number_fails(klein, tmp_path, monkeypatch):
    spoil(monkeypatch, trainer, "learning_rate", lambda rate: torch.nan)
    with pytest.raises(LatentsmithError, match="update is not finite"):
        checks.run_check("eager", klein, tmp_path)


def test_the_command_checks_both_models_in_its_own_process(cli, hub):
    hub.is_up = False
    done = cli("doctor", "--only", "cache", "--only", "eager", "--model", "starter", "--device", "cpu", "--json")
    assert done.code == 0 and done.json["failures"] == [], done.err
    assert [(row["name"], row["model"], row["status"]) for row in done.json["checks"]] == [
        (name, model, "passed") for name in ("cache", "eager") for model in ("starter", "tiny klein")
    ]
    assert done.json["choices"][0]["plan"]["dtype"] == "float32" and str(Path.home()) not in done.out


def test_a_failure_is_named_and_ends_the_command_with_an_error(cli, here, monkeypatch):
    spoil(monkeypatch, images, "decode_crop", ImageOps.mirror)
    done = cli("doctor", "--only", "cache", "--model", "starter", "--device", "cpu")
    assert done.code == 2 and "cache on starter, cache on tiny klein" in done.err
    assert re.search(r"\| cache \| starter \| [\d.]+ \| 0.002 \| FAILED: The error in the latents", done.out)


def test_skipped_is_not_passed(here, monkeypatch):
    monkeypatch.setattr(steps, "why_no_compile", lambda *_: "Triton is missing")
    summary = latentsmith.doctor(only="compiled", model="starter", device="cpu")
    assert summary["failures"] == ["nothing could be checked"]
    assert "| skipped: Triton is missing |" in (report := markdown(summary)) and "passed" not in report


@pytest.mark.parametrize(
    ("machine", "words"),
    [({"cuda": None}, "built without CUDA"), ({"driver": "550.54", "starts": False}, "550.54, is too old")],
)
def test_a_card_that_torch_cannot_use_is_a_failure(machine, words, cli, here, monkeypatch):
    pretend(monkeypatch, RTX_4090, **machine)
    done = cli("doctor", "--speed", "--model", "starter")
    assert done.code == 2 and "| cuda:0 | RTX 4090, capability 8.9 | 25.8 GB | torch cannot use it |" in done.out
    assert words in done.out and "pip install torch==2.13.0+cu" in done.out and "| plain |" not in done.out


def test_speed_compares_like_with_like(here, klein, monkeypatch):
    monkeypatch.setattr(speed.cache_timing, "PHONE", (200, 150))
    monkeypatch.setattr(speed, "CPU_ITEMS", 2)
    summary = latentsmith.doctor(speed=True, model=klein.folder, only=["eager", "pictures", "captions"], device="cpu")
    rows = by_name(summary["timings"])
    assert list(rows) == ["plain", "eager", "plain-pictures", "pictures", "plain-captions", "captions"]
    for ours, theirs in (("eager", "plain"), ("pictures", "plain-pictures"), ("captions", "plain-captions")):
        assert rows[ours]["ratio"] == rows[theirs]["seconds"] / rows[ours]["seconds"]
    for key in ("loss", "grad_norm"):
        assert rows["eager"][key] == pytest.approx(rows["plain"][key], rel=1e-4)
    assert rows["eager"]["plan"]["checkpointed_blocks"] == 3 and len(rows["eager"]["all_seconds"]) == 3
    assert summary["failures"] == [] and str(klein.folder.parent) not in json.dumps(summary)
    assert f"| {rows['eager']['ratio']:.2f}x |" in markdown(summary)


def test_a_plain_row_says_when_it_is_not_stock(here, models):
    summary = latentsmith.doctor(model=models("z-image"), speed=True, only=["plain"], resolution=64, device="cpu")
    assert "passed: Not stock diffusers: it has latentsmith's attention" in markdown(summary)


def test_float16_is_checked_once_it_stops_overflowing(klein, tmp_path, monkeypatch):
    scaler, start = torch.amp.GradScaler, 2.0**24
    monkeypatch.setattr(torch.amp, "GradScaler", partial(scaler, init_scale=start, backoff_factor=2.0**-12))
    taken, step = [], steps.OurStep.__call__
    monkeypatch.setattr(steps.OurStep, "__call__", lambda self: taken.append(step(self)) or taken[-1])
    found = checks.run_check("eager", replace(klein, dtype="float16"), tmp_path)
    assert taken[0].grad_norm is None and found.error < found.limit


@pytest.mark.parametrize(
    ("name", "dtype"), [("checkpointed", "bfloat16"), ("sampling", "bfloat16"), ("sampling", "float16")]
)
def test_the_dtypes_of_a_gpu_pass(name, dtype, klein, tmp_path):
    found = checks.run_check(name, replace(klein, dtype=dtype), tmp_path)
    assert checks.DTYPE_LIMITS[torch.float32] / 4 < found.error < found.limit


def test_a_mode_that_goes_wrong_is_a_row_with_no_ratio(here, klein, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has")

    monkeypatch.setattr(offloading.BlockOffloader, "hold", run_out)
    spoil(monkeypatch, quantization.RowScaled, "unpack", lambda weight: weight * 4)
    spoil(monkeypatch, quantization.NormalFloat4, "pack", lambda _: 1 / 0)
    summary = latentsmith.doctor(speed=True, model=klein.folder, only=["offloaded", "int8", "nf4"], device="cpu")
    rows = by_name(summary["timings"])
    assert [row["status"] for row in rows.values()] == ["passed", "out of memory", "failed", "failed"]
    assert "the plain step's is" in rows["int8"]["detail"] and "ZeroDivisionError" in rows["nf4"]["detail"]
    assert summary["failures"] == ["int8", "nf4"] and not any("ratio" in row for row in rows.values())


def test_the_compiled_peer_is_compiled_whole(here, klein, graphs):  # noqa: F811
    summary = latentsmith.doctor(speed=True, model=klein.folder, only=["plain-compiled", "eager"], device="cpu")
    rows = by_name(summary["timings"])
    assert graphs() >= 2 and summary["failures"] == []
    assert rows["eager"]["compiled_ratio"] == pytest.approx(
        rows["plain-compiled"]["seconds"] / rows["eager"]["seconds"]
    )


def test_a_cpu_with_no_compiler_skips_compiling(here):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        [check] = latentsmith.doctor(only="compiled", device="cpu")["checks"]
    assert check["status"] == "skipped" and "C++ compiler" in check["detail"]


def test_a_cpu_is_not_given_more_than_its_memory(here, monkeypatch):
    spoil(monkeypatch, speed, "measure_budget", lambda budget: budget._replace(device=1000))
    summary = latentsmith.doctor(speed=True, model="starter", only="eager", device="cpu")
    assert [row["status"] for row in summary["timings"]] == ["out of memory"] * 2
    assert summary["failures"] == ["nothing could be timed"]


def test_no_row_is_begun_once_the_time_is_spent(here):
    summary = latentsmith.doctor(speed=True, model="starter", minutes=0.001, device="cpu")
    assert {row["status"] for row in summary["timings"]} == {"out of time"}
    assert by_name(summary["timings"]).keys() == speed.ROWS.keys() and summary["failures"]


def test_the_worker_outlives_a_hang_and_a_crash(tmp_path):
    with closing(Worker(tmp_path)) as worker:
        assert worker.run(partial(time.sleep, 600), 0.2).status == "out of time"
        assert worker.run(partial(os._exit, 7), 600)[1:] == ("failed", "The process ended abruptly, with code 7.")
        assert worker.run(partial(print, "not an answer"), 600).status == "passed"
        missing = worker.run(partial(open, Path.home() / "no such file"), 600)
    assert missing.status == "failed" and re.search(r"FileNotFoundError.*'~[\\/]+no such file'", missing.detail)


def test_a_stop_ends_the_row_that_is_running(tmp_path):
    with closing(Worker(tmp_path)) as worker, pytest.raises(StoppedError), job(None, lambda: True):
        worker.run(partial(time.sleep, 600), 600)
    with pytest.raises(StoppedError):
        latentsmith.doctor(model="starter", device="cpu", stop=lambda: True)


def test_a_report_keeps_no_secret(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("C:\\Users\\kim"))
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    text = f"C:/users/kim/a C:\\\\Users\\\\kim\\\\b /tmp/torchinductor_kim skim false 0123456789abcdef hf_{'x' * 34}"
    assert anonymous(text) == "~/a ~\\\\b /tmp/torchinductor_(user) skim false (secret) (secret)"
    assert anonymous("https://me:word@example.com") == "https://(secret)@example.com"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "klien-4b"}, "Did you mean 'klein-4b'"),
        ({"model": "someone/model"}, "that needs no download"),
        ({"only": "int9"}, "Did you mean 'int8'"),
        ({"only": "sampling", "speed": True}, "has no row 'sampling'"),
        ({"minutes": float("nan")}, "minutes = nan"),
        ({"resolution": 0}, "resolution"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"dtype": "int8"}, "dtype = 'int8': it should be 'float32'"),
        ({"gradient_checkpointing": False}, "is for --speed"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(LatentsmithError, match=words):
        latentsmith.doctor(**options)


# Of the VAE, and then of each text encoder, as their released configs give them.
PARTS = {
    "sd15": [83_653_863, 123_060_480],
    "sdxl": [83_653_863, 123_060_480, 694_659_840],
    "flux1-dev": [83_819_683, 123_060_480, 4_762_310_656],
    "klein-4b": [84_046_115, 4_022_468_096],
    "z-image-turbo": [83_819_683, 4_022_468_096],
    "klein-9b": [84_046_115, 8_190_735_360],
    "flux2-dev": [84_046_115, 24_011_361_280],
}


@pytest.mark.parametrize("alias", PARTS)
def test_a_random_model_has_the_released_size(alias, tmp_path):
    _, *parts = networks(open_random(write_configs(RELEASES[alias], tmp_path), torch.device("cpu"))).values()
    weights = [[lazy for name, lazy in part.arrange({}).items() if "bn." not in name] for part in parts]
    assert [sum(torch.Size(lazy.shape).numel() for lazy in each) for each in weights] == PARTS[alias]


def test_a_variant_is_timed_as_its_release(tmp_path):
    family, _ = find_workload("klein-4b-distilled", tmp_path, None, "cpu", None).open()
    assert family.denoiser_files.config == RELEASES["klein-4b"].denoiser


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_peak_is_of_what_has_since_been_freed(device):
    with PeakMemory(torch.device(device)) as peak:
        held = torch.ones(2**28, dtype=torch.uint8, device=device)
        time.sleep(0.5)  # A CPU's memory is polled.
        del held
        assert peak.take() >= 2**27 > peak.take()


DEVICES = [pytest.param(device, marks=getattr(pytest.mark, device)) for device in ("cuda", "mps")]


@pytest.mark.parametrize("device", DEVICES)
def test_every_check_on_a_real_device(device):
    summary = latentsmith.doctor(device=device)
    assert summary["failures"] == [] and summary["device"].startswith(device), markdown(summary)
    assert all(by_name(summary["checks"])[name]["status"] == "passed" for name in ("cache", "sampling", "offloaded"))


@pytest.mark.parametrize("device", DEVICES)
def test_speed_on_a_real_device(device, klein):
    summary = latentsmith.doctor(speed=True, model=klein.folder, resolution=256, device=device)
    assert summary["failures"] == [], markdown(summary)
    assert {row["status"] for row in summary["timings"]} <= {"passed", "skipped"}, markdown(summary)
    assert by_name(summary["timings"])["eager"]["peak_bytes"] > 0
