"""The interface's forms, its reading of logs, and its search for datasets, with no server."""

import json
import random
import shlex
import sys

import pytest
from support.datasets import write_files

from latentsmith.cli.main import build_app
from latentsmith.files.run_folder import RunFolder
from latentsmith.training.config.config_files import read_settings
from latentsmith.training.config.settings import TrainSettings
from latentsmith.ui.forms import TABLES_FILE, as_form, read_form, train_command
from latentsmith.ui.jobs import holds, queue_of
from latentsmith.ui.logs import Follower
from latentsmith.ui.run_history import history_of
from latentsmith.ui.screens.new_run import FIELDS, FIRST, groups
from latentsmith.ui.survey import survey
from latentsmith.ui.workspace import Workspace

GIVEN = {
    "source": "my photos",
    "trigger": "-it's $x",
    "default_caption": "",
    "resolution": [512, 768],
    "max_token_length": 150,
    "gradient_checkpointing": False,
    "preserve": True,
    "lr": 1e-05,
    "warmup": 0.1,
    "holdout": ["a.png", "b c.png"],
    "log_with": ["wandb"],
    "from_run": "runs/a@2",
    "preview_prompt": ["a, b", "--c"],
    "previews": [{"prompt": 'a "cat"\non two lines', "seed": 3}, {"prompt": "b"}],
}


def test_every_setting_has_a_field_with_help():
    shown = [*FIRST, *(field.name for fields in groups().values() for field in fields)]
    assert sorted(shown) == sorted(TrainSettings.model_fields) and all(field.help for field in FIELDS.values())


def test_a_form_and_its_command_give_the_settings_back(tmp_path, monkeypatch):
    wanted = TrainSettings.given(**GIVEN)
    assert TrainSettings.given(**read_form(TrainSettings, as_form(GIVEN), FIELDS)) == wanted
    command, tables = train_command(GIVEN, FIELDS)
    monkeypatch.chdir(write_files(tmp_path, {TABLES_FILE: tables}))
    _, parsed, _ = build_app().parse_args(shlex.split(command)[1:], exit_on_error=False)
    flags = parsed.kwargs | {"source": parsed.args[0]}
    assert read_settings(flags, flags.pop("config")) == wanted


def test_a_command_is_quoted_for_powershell_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    command, _ = train_command({"source": r"C:\photos", "trigger": "it's $x; ‘y"}, FIELDS)
    assert command == r"latentsmith train C:\photos --trigger 'it''s $x; ‘‘y'"


@pytest.mark.parametrize(
    ("device", "default", "queue"),
    [(None, "cuda:1", "cuda:1"), ("cuda", "cuda:1", "cuda:1"), ("cuda:0", "cuda:1", "cuda:0"), ("mps:0", "mps", "mps")],
)
def test_each_spelling_of_a_device_has_its_one_queue(device, default, queue):
    assert queue_of(device, default) == queue


def test_a_run_of_several_processes_holds_every_gpu():
    assert [holds({"parallel": "ddp"}, queue, "cuda:0") for queue in ("cuda:0", "cuda:1", "cpu")] == [True, True, False]
    assert not holds({}, "cuda:1", "cuda:0") and not holds({"parallel": "ddp", "device": "cpu"}, "cuda:0", "cuda:0")


def test_a_log_is_followed_through_cut_lines_and_rewriting(tmp_path):
    rng, path, seen = random.Random(0), tmp_path / "log", b""
    follower, text = Follower(path), b""
    for _ in range(300):
        text = text[: rng.randrange(len(text) + 1)] if rng.random() < 0.1 else text
        text += bytes(rng.choices(b"0123456789\n", k=rng.randrange(200)))
        path.write_bytes(text)
        lines, is_from_start = follower.read()
        seen = lines if is_from_start else seen + lines
        assert seen == text[: text.rfind(b"\n") + 1]


def test_a_curve_has_every_finite_loss(tmp_path):
    losses = [0.5, 3e-07, None, float("nan"), 2, 1e30]
    rows = [json.dumps({"step": step, "loss": loss, "lr": 1}) for step, loss in enumerate(losses, 1)]
    write_files(
        tmp_path, {"metrics.jsonl": "\n".join([*rows, "a note", '{"step": 2, "drift": 0.25}', '{"step": 7, "l'])}
    )
    charts = history_of(RunFolder(tmp_path)).charts(7)
    assert (len(charts["loss"].line), charts["drift"].latest) == (4, 0.25)
    assert charts["loss"].latest == pytest.approx(1e30)


def test_datasets_are_the_topmost_folders_of_images(tmp_path):
    images = ["stray.png", "cat/a.jpg", "cat/more/b.jpg", "kohya/img/10_dog/a.png", "kohya/img/5_pup/a.png"]
    others = [".hidden/a.png", "env/pyvenv.cfg", "env/lib/a.png", "runs/a/.latentsmith-run", "runs/a/previews/a.png"]
    found = survey(Workspace(write_files(tmp_path, dict.fromkeys(images + others, ""))))
    counts = {each.path.relative_to(tmp_path).as_posix(): each.images for each in found.datasets}
    assert counts == {".": 1, "cat": 2, "kohya/img": 2} and found.runs == [tmp_path / "runs/a"]
