import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from support import stock
from support.datasets import write_files
from support.runs import flip, metric, state

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.training import outputs
from latentsmith.training.trainer import Trainer

BUSY = {"batch_size": 2, "accumulate": 2, "caption_dropout": 0.3, "lr": 1e-3, "ema": 0.9, "save_every": 3}


def same_weights(first, second):
    torch.testing.assert_close(*(load_file(run / "lora.safetensors") for run in (first, second)), rtol=0, atol=0)
    assert metric(first, "loss") == metric(second, "loss")


def start(photos, model, run, **settings):
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    command = [sys.executable, "-m", "latentsmith", "train", photos, "--model", model, "--out", run, *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for_step(job, run, step):
    deadline, log = time.monotonic() + 300, run / "metrics.jsonl"
    while not (log.exists() and f'"step": {step},' in log.read_text()):
        assert job.poll() is None and time.monotonic() < deadline, job.communicate(timeout=1)
        time.sleep(0.01)


@pytest.mark.parametrize("name", stock.TRAINABLE)
def test_killed_twice_ends_bit_identical(photos, models, tmp_path, name):
    settings = BUSY | {
        "steps": 16,
        "lr_schedule": "cosine",
        "validate_every": 6,
        "preview_every": 8,
        "preview_steps": 1,
    }
    settings |= {"device": "cpu"}
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    for step in (4, 9):  # Between checkpoints, and as one is being written.
        with start(photos, models(name), run, **settings) as job:
            wait_for_step(job, run, step)
            job.kill()
        assert job.returncode == -signal.SIGKILL
    assert 6 <= latentsmith.train(photos, models(name), run, **settings)["resumed_from"] < 16
    latentsmith.train(photos, models(name), unbroken, store=tmp_path / "another store", **settings)
    same_weights(run, unbroken)
    assert metric(run, "validation_loss") == metric(unbroken, "validation_loss")
    files = [sorted(path.relative_to(each) for path in each.rglob("*")) for each in (run, unbroken)]
    assert files[0] == files[1] and len((run / "metrics.jsonl").read_text().splitlines()) == 16 + 4


def test_ctrl_c_saves_first(photos, models, tmp_path):
    run = tmp_path / "run"
    with start(photos, models("sd15"), run, steps=10_000, preview_every=0) as job:
        wait_for_step(job, run, 2)
        job.send_signal(signal.SIGINT)
        errors = job.communicate(timeout=120)[1]
    last = max(metric(run, "loss"))
    assert job.returncode == 130 and f"Saved at step {last}" in errors and "Traceback" not in errors
    assert (
        state(run, last) and (run / "lora.safetensors").exists() and "Stopped at" in (run / "report.html").read_text()
    )


@pytest.mark.parametrize("settings", [{}, {"dtype": "float16"}], ids=["float32", "with a loss scaler"])
def test_more_steps_give_the_longer_run(train, settings):
    train(steps=2, **BUSY, **settings)
    same_weights(train(steps=4, **BUSY, **settings), train(out="long", steps=4, **BUSY, **settings))


def test_a_full_run_resumes_after_sigterm(train, monkeypatch, tmp_path):
    """Twice, as from a scheduler and then from a launcher."""
    step, terminate = Trainer.train_step, lambda: os.kill(os.getpid(), signal.SIGTERM)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", lambda *a: terminate() or terminate() or step(*a))
        train(full=True, steps=3)
    assert list(metric(tmp_path / "run", "loss")) == [1]
    runs = train(full=True, steps=3), train(out="unbroken", full=True, steps=3)
    files = [load_file(run / "model/unet/diffusion_pytorch_model.safetensors") for run in runs]
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_a_run_keeps_its_dtype_where_the_default_is_another(train):
    train("klein", dtype="bfloat16")
    same_weights(train("klein", steps=3), train("klein", out="unbroken", dtype="bfloat16", steps=3))


def test_changed_settings_are_refused_by_name(train, loads):
    run = train()
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    loads.clear()
    for change in ({"rank": 8}, {"lr": 1e-3}, {"trigger": "ohwx"}, {"resolution": 32}, {"seed": 1}, {"steps": 1}):
        [(name, value)] = change.items()
        with pytest.raises(LatentsmithError, match=f"{name} was .* and is now {value!r}"):
            train(**change)
    with pytest.raises(LatentsmithError, match="its scheduler changed"):
        train("sd15-v")
    assert not loads and all(path.read_bytes() == data for path, data in before.items())


def test_the_dataset_may_move_but_not_change(train, photos, tmp_path):
    train(**BUSY)
    moved = photos.rename(tmp_path / "moved")
    for path in list(moved.glob("0.*")):
        path.rename(path.with_stem("z"))
    same_weights(train(source=moved, steps=3, **BUSY), train(out="unbroken", source=moved, steps=3, **BUSY))
    (moved / "1.txt").write_text("edited")
    with pytest.raises(LatentsmithError, match=r"dataset has changed.*edited: 1\.png\)"):
        train(source=moved, steps=4, **BUSY)


def test_a_failed_save_leaves_the_last_checkpoint_whole(train, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(28, "No space left on device")

    train()
    with monkeypatch.context() as patch, pytest.raises(LatentsmithError, match="step-000004: No space left"):
        patch.setattr(outputs, "write_lora", full)
        train(steps=4)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    same_weights(train(steps=4), train(out="unbroken", steps=4))


def test_a_damaged_checkpoint_falls_back_to_the_one_before(train):
    run = train(steps=3, save_every=1)
    assert [len(list(folder.iterdir())) for folder in sorted((run / "checkpoints").iterdir())] == [1, 2, 2]
    os.truncate(run / "checkpoints/step-000003/state.safetensors", 1000)
    same_weights(train(steps=4, save_every=1), train(out="unbroken", steps=4, save_every=1))


def test_rot_found_while_training_is_rebuilt(train, tmp_path, capsys):
    sound = train(out="sound", steps=6, store=tmp_path / "store")
    for shard in tmp_path.glob("store/*/*/shards/*"):
        flip(shard, -3, keep_time=True)
    same_weights(train(steps=6, store=tmp_path / "store"), sound)
    assert capsys.readouterr().err.count("fails its checksum") == 1


def test_a_folder_in_use_or_with_other_contents_is_refused(train, tmp_path):
    write_files(tmp_path, {"theirs/lora.safetensors": "precious"})
    with pytest.raises(LatentsmithError, match=r"would overwrite its lora\.safetensors"):
        train(out="theirs")
    with FileLock(train() / ".latentsmith-run"), pytest.raises(LatentsmithError, match="Another job"):
        train(steps=3)


def test_a_changed_byte_in_a_checkpoint_is_caught(train):
    flip(train(steps=2, save_every=1) / "checkpoints/step-000002/state.safetensors", -9)
    same_weights(train(steps=3, save_every=1), train(out="unbroken", steps=3, save_every=1))


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(train):
    shutil.rmtree(train() / "checkpoints")
    with pytest.raises(LatentsmithError, match=r"would overwrite lora\.safetensors"):
        train(rank=2)
