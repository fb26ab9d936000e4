import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import forks
from support.datasets import make_image, write_files
from support.runs import (
    QUIET,
    contents,
    flags,
    flip,
    fork,
    metric,
    quick_train,  # noqa: F401
    same_weights,
    shorten_captions,
    state,
    wait_for_step,
)
from support.servers import wait_until

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.errors import StoppedError
from latentsmith.training import outputs
from latentsmith.training.trainer import Trainer

pytestmark = pytest.mark.slow
BUSY = {"batch_size": 2, "accumulate": 2, "caption_dropout": 0.3, "lr": 1e-3, "ema": 0.9, "save_every": 3}


@pytest.fixture(autouse=True)
def short_captions(monkeypatch):
    shorten_captions(monkeypatch)


def start(photos, model, run, before=None, **settings):
    return fork("train", photos, "--model", model, "--out", run, *flags(settings), before=before)


def die_at(owner, name, calls):
    """Be killed on the way into that call of a function."""
    function, count = getattr(owner, name), itertools.count(1)
    setattr(owner, name, lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(count) == calls else function(*a))


def die_between_checkpoints():
    die_at(Trainer, "train_step", 5)


def die_within_a_checkpoint():
    die_at(outputs, "write_lora", 3)  # Each checkpoint has one, and then the run's own file is written.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd15", {"accumulate": 1, "only_layers": "mid_block"}),
        ("klein", {"validate_every": 7, "preview_every": 4}),
    ],
    ids=["sd15", "klein"],
)
def test_killed_twice_ends_bit_identical(photos, models, tmp_path, name, options):
    settings = QUIET | BUSY | {"steps": 10, "lr_schedule": "cosine", "preview_steps": 1, "resolution": 32} | options
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    for death in (die_between_checkpoints, die_within_a_checkpoint):
        assert start(photos, models(name), run, death, **settings).finish().code == -signal.SIGKILL
    assert (run / "checkpoints/.step-000009.partial/state.safetensors").exists()
    assert latentsmith.train(photos, models(name), run, **settings)["resumed_from"] == 6
    latentsmith.train(photos, models(name), unbroken, store=tmp_path / "another store", **settings)
    same_weights(run, unbroken)
    assert metric(run, "validation_loss") == metric(unbroken, "validation_loss")
    assert contents(run).keys() == contents(unbroken).keys()
    assert contents(run / "previews") == contents(unbroken / "previews")
    ours, expected = (
        [(row["step"], *row) for row in map(json.loads, (each / "metrics.jsonl").read_text().splitlines())]
        for each in (run, unbroken)
    )
    assert ours == expected and len(set(ours)) == len(ours) >= 10


def test_a_second_job_is_kept_out_and_ctrl_c_saves_first(photos, models, tmp_path):
    run, settings = tmp_path / "run", QUIET | {"steps": 10_000}
    jobs = [start(photos, models("klein"), run, **settings) for _ in range(2)]
    try:
        wait_until(lambda: not all(job.is_running() for job in jobs), "one job to give way")
        winner = max(jobs, key=forks.Job.is_running)
        wait_for_step(winner, run, 2)
        winner.send_signal(signal.SIGINT)
    finally:
        ended = {done.code: done for done in [job.finish(60) for job in jobs]}
    assert ended.keys() == {2, 130} and f"Another job is training in {run}" in ended[2].err
    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, len(steps) + 1))
    assert f"Saved at step {steps[-1]}" in ended[130].err and "Traceback" not in ended[130].err
    assert state(run, steps[-1]) and (run / "lora.safetensors").exists()
    assert "Stopped at" in (run / "report.html").read_text()


def test_more_steps_give_the_longer_run_with_its_loss_scaler_and_the_dtype_that_it_began_with(train):
    settings = BUSY | {"batch_size": 1, "accumulate": 1}
    train(steps=2, dtype="float16", **settings)
    same_weights(train(steps=4, **settings), train(out="long", steps=4, dtype="float16", **settings))


def test_a_full_run_resumes_after_sigterm(train, monkeypatch, tmp_path):
    """Twice, as from a scheduler and then from a launcher."""
    step, terminate = Trainer.train_step, lambda: os.kill(os.getpid(), signal.SIGTERM)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", lambda *a: terminate() or terminate() or step(*a))
        train(full=True, steps=3)
    assert list(metric(tmp_path / "run", "loss")) == [1]
    runs = train(full=True, steps=3), train(out="unbroken", full=True, steps=3)
    files = [load_file(run / "model/transformer/diffusion_pytorch_model.safetensors") for run in runs]
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_changed_settings_are_refused_by_name(train, loads):
    train = partial(train, "sd15")
    run = train()
    before = contents(run)
    loads.clear()
    for change in ({"rank": 8}, {"lr": 1e-3}, {"trigger": "ohwx"}, {"resolution": 32}, {"seed": 1}, {"steps": 1}):
        [(name, value)] = change.items()
        with pytest.raises(LatentsmithError, match=f"{name} was .* and is now {value!r}"):
            train(**change)
    with pytest.raises(LatentsmithError, match="its scheduler changed"):
        train.func("sd15-v")
    assert not loads and contents(run) == before


def test_the_run_and_its_files_may_move_but_the_dataset_may_not_change(train, photos, tmp_path):
    def shown(path):
        return {"preview_reference": path, "previews": [{"prompt": "a fox", "references": path}]}

    make_image(5).save(reference := tmp_path / "reference.png")
    train(out="elsewhere", **BUSY, **shown(reference)).rename(tmp_path / "run")
    train = partial(train, **shown(reference.rename(tmp_path / "renamed.png")))
    moved = photos.rename(tmp_path / "moved")
    for path in list(moved.glob("0.*")):
        path.rename(path.with_stem("z"))
    same_weights(train(source=moved, steps=3, **BUSY), train(out="unbroken", source=moved, steps=3, **BUSY))
    (moved / "1.txt").write_text("edited")
    with pytest.raises(LatentsmithError, match=r"dataset has changed.*edited: 1\.png\)"):
        train(source=moved, steps=4, **BUSY)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(train):
    run = train(steps=3, save_every=1, keep_states=2)
    assert [len(list(folder.iterdir())) for folder in sorted((run / "checkpoints").iterdir())] == [1, 2, 2]
    unbroken = train(out="unbroken", steps=4, save_every=1)
    for out, harm in (("cut", lambda path: os.truncate(path, 1000)), ("flipped", partial(flip, offset=-9))):
        harm(shutil.copytree(run, run.with_name(out)) / "checkpoints/step-000003/state.safetensors")
        same_weights(train(out=out, steps=4, save_every=1), unbroken)


def test_rot_found_while_training_is_rebuilt(train, tmp_path, capsys):
    sound = train(out="sound", steps=6, store=tmp_path / "store")
    for shard in tmp_path.glob("store/*/*/shards/*"):
        flip(shard, -3, keep_time=True)
    same_weights(train(steps=6, store=tmp_path / "store"), sound)
    assert capsys.readouterr().err.count("fails its checksum") == 1


def test_a_folder_with_other_contents_is_refused(train, tmp_path):
    write_files(tmp_path, {"theirs/lora.safetensors": "precious"})
    with pytest.raises(LatentsmithError, match=r"would overwrite its lora\.safetensors"):
        train(out="theirs")


def test_a_disk_with_no_locks_still_trains_and_resumes(train, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    train(steps=1)
    assert list(metric(train(steps=2), "loss")) == [1, 2] and capsys.readouterr().err.count("has no locks") == 2


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(train):
    shutil.rmtree(train() / "checkpoints")
    with pytest.raises(LatentsmithError, match=r"would overwrite lora\.safetensors"):
        train(rank=2)


def test_a_stop_file_ends_the_job_that_is_training_and_no_later_one(train, tmp_path):
    def stop_at_first_step(event):
        if event.kind == "metric":
            (tmp_path / "run/.latentsmith-stop").touch()

    with pytest.raises(StoppedError):
        train(steps=3, on_event=stop_at_first_step)
    assert list(metric(tmp_path / "run", "loss")) == [1] and state(tmp_path / "run", 1)
    held = metric(train(steps=3), "memory")
    assert list(held) == [1, 2, 3] and held[3] == pytest.approx(psutil.Process().memory_info().rss, rel=0.5)
