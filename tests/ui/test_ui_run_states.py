"""How the interface reads a run and its job from their files, however those were left. No job is started."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.datastructures import QueryParams
from support import ROOT

from latentsmith.errors import LatentsmithError
from latentsmith.files.locks import locked
from latentsmith.files.run_folder import RunFolder
from latentsmith.ui import jobs
from latentsmith.ui.jobs import JobEnd
from latentsmith.ui.routing import Asked
from latentsmith.ui.run_history import history_of
from latentsmith.ui.run_status import all_runs, status_of
from latentsmith.ui.screens import compare, runs
from latentsmith.ui.studio import Studio
from latentsmith.ui.workspace import Workspace

TRAINING = {"kind": "progress", "stage": "Training", "done": 1, "total": 2}
TRAINED = {"kind": "stage", "name": "Training", "state": "finished"}


@pytest.fixture
def studio(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_start", lambda job: None)
    monkeypatch.setattr(jobs, "STARTING_SECONDS", 50)  # So a job lives until it is made older than that.
    return Studio(Workspace(tmp_path))


@pytest.fixture
def run(tmp_path):
    """It finished its two steps an hour ago, and had no job."""
    run = RunFolder(Path(shutil.copytree(ROOT / "tests/fixtures/jobs/format-1/run", tmp_path / "run")))
    log(run.events, TRAINING, TRAINED)
    age(3600, *run.path.iterdir())
    return run


def log(path, *events):
    with path.open("a") as stream:
        stream.writelines(json.dumps(event | {"time": 1}) + "\n" for event in events)


def age(seconds, *paths):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def edit(run, old, new):
    text = run.config.read_text()
    assert old in text
    run.config.write_text(text.replace(old, new, 1))


def ended_job(studio, run, state, events=None, ago=60, **keywords):
    """With no `events`, its turn never came."""
    job = studio.start("train", "Training run", run.path, keywords | {"out": str(run.path)}, is_queued=False)
    if events is not None:
        log(job.events, *events)
    if state != "killed":
        job.end(JobEnd(state=state, message="It was refused." * (state == "failed")))
    age(ago, *job.path.iterdir())


def shown(studio, screen, **query):
    request = SimpleNamespace(app=SimpleNamespace(state=SimpleNamespace(studio=studio)))
    return screen(studio, Asked(request, QueryParams(query), QueryParams(), "")).body.decode()


def test_a_run_stays_finished_without_its_checkpoints_and_loses_each_that_is_removed(studio, run):
    age(60, run.checkpoint(2))
    assert history_of(run).scores["best"] == 2
    (run.checkpoint(2) / "lora.safetensors").unlink()
    assert history_of(run).scores["best"] is None
    shutil.rmtree(run.checkpoints)
    assert status_of(studio, "run").state == "finished"
    log(run.events, TRAINING)  # As if it had been killed before it saved.
    assert status_of(studio, "run").state == "killed"


def test_a_fine_tune_is_not_finished_until_its_model_is_written(studio, run):
    edit(run, "full = false", "full = true")
    assert status_of(studio, "run").state == "stopped"
    run.model.mkdir()
    assert status_of(studio, "run").state == "finished"
    assert "lora_strength" not in shown(studio, compare.compare)


@pytest.mark.parametrize("new", ['steps = "many"', "steps = [2]", "steps = "])
def test_a_damaged_config_is_named_and_spoils_no_other_page(studio, run, new):
    shutil.copytree(run.path, run.path.with_name("older"))
    edit(run, "steps = 2\n", f"{new}\n")
    run.events.touch()
    assert [(each.path.name, each.state) for each in all_runs(studio)] == [("run", "failed"), ("older", "finished")]
    assert "config.toml" in shown(studio, runs.runs) and "Keep step 2" in shown(studio, compare.compare)
    with pytest.raises(LatentsmithError, match=r"config\.toml"):
        status_of(studio, "run")
    with locked(run.lock, ""):
        runs.stop(studio, SimpleNamespace(form={"run": "run"}))
    assert run.stop.exists()


def test_lines_that_are_no_events_or_metrics_are_passed_over(studio, run):
    kinds = ("note", "preview", "stage", "progress", "later", ["failure"], "failure")
    log(run.events, *({"kind": kind} for kind in kinds))
    log(run.metrics, *({"step": 2, "seconds": seconds} for seconds in (float("nan"), float("inf"), -9)))
    assert "Finished" in shown(studio, runs.run, path="run")
    assert status_of(studio, "run").seconds == pytest.approx((0.6012 + 0.3427) / 2)


def test_the_speed_counts_every_resolution_and_no_compiling(studio, run):
    run.metrics.unlink()
    log(run.metrics, *({"step": step, "seconds": each} for step, each in enumerate([90, 1, 1, 1, 4, 4])))
    assert status_of(studio, "run").seconds == pytest.approx(2.2)


@pytest.mark.parametrize("state", ["stopped", "killed", "failed"])
def test_a_run_that_was_removed_is_gone_and_one_that_never_began_is_not(studio, run, state):
    ended_job(studio, run, state, [TRAINING])
    ended_job(studio, RunFolder(run.path.with_name("unbegun")), state)
    shutil.rmtree(run.path)
    assert [(each.path.name, each.state) for each in all_runs(studio)] == [("unbegun", state)]


def test_a_run_that_was_made_again_owes_nothing_to_the_job_of_the_first(studio, run):
    log(run.events, {"kind": "preview", "step": 2, "paths": [], "prompts": ["an old prompt"]})
    assert history_of(run).prompt(0) == "an old prompt"
    ended_job(studio, run, "killed", [TRAINING], model="an-old-model", steps=77)
    shutil.rmtree(run.checkpoints)
    run.metrics.unlink()
    run.events.unlink()
    run.config.touch()
    log(run.events, TRAINING)
    page = shown(studio, runs.run, path="run")
    assert "Start again" in page and "an old prompt" not in page and "an-old-model" not in page


@pytest.mark.parametrize(("state", "events"), [("killed", None), ("failed", [])])
def test_further_steps_that_were_never_begun_are_resumed_or_dismissed(studio, run, monkeypatch, state, events):
    ended_job(studio, run, state, events, steps=9)
    page = shown(studio, runs.run, path="run")
    assert "Step 2 of 9" in page and "Dismiss" in page and "out of memory" not in page
    monkeypatch.setattr(runs, "admitted", lambda _, given: given)
    monkeypatch.setattr(runs, "start_training", lambda _, __, keywords: keywords)
    assert runs.resume(studio, SimpleNamespace(form={"run": "run"}))["steps"] == 9


def test_a_run_that_resumes_is_starting_until_it_trains(studio, run):
    job = studio.start("train", "Training run", run.path, {"steps": 9}, is_queued=False)
    assert ">Starting<" in shown(studio, runs.run, path="run")
    log(job.events, TRAINING)
    assert status_of(studio, "run").activity is None


def test_a_job_that_was_stopped_as_it_loaded_leaves_a_run_finished(studio, run):
    ended_job(studio, run, "stopped", [], steps=9)
    assert (status_of(studio, "run").state, status_of(studio, "run").steps) == ("finished", 2)


def test_the_previews_of_an_edit_share_a_prompt_and_each_has_its_row(studio, run):
    shutil.copy(run.previews / "step-000002-0.png", run.previews / "step-000002-1.png")
    log(run.events, {"kind": "preview", "step": 2, "paths": [], "prompts": ["make it snow"] * 2, "references": [1, 1]})
    page = shown(studio, compare.compare)
    assert "step-000002-0.png" in page and "step-000002-1.png" in page
    assert page.count('name="reference"') == 1 and page.index('name="reference"') < page.index("More settings")


def test_a_whole_model_shares_a_row_with_a_lora_and_an_old_failure_gives_way(studio, run):
    whole = RunFolder(Path(shutil.copytree(run.path, run.path.with_name("whole"))))
    edit(whole, "full = false", "full = true")
    given = {"prompt": ["a cat"], "seed": [0], "checkpoint": ["2"]}
    (failed := studio.start("sample", "It", run.path, given, False)).end(JobEnd(state="failed", message="Too large."))
    age(60, *failed.path.iterdir())
    assert "Too large." in shown(studio, compare.compare, run="run")
    studio.start("sample", "It", run.path, given | {"lora_strength": [1.0]}, is_queued=False)
    studio.start("sample", "It", whole.path, given, is_queued=False)
    page = shown(studio, compare.compare, run="run", other="whole")
    assert page.count("To come") == 2 and "Not drawn" not in page and "Too large." not in page


def test_a_report_is_sent_without_hub_tokens(studio, run):
    run.report.write_text(f"<p>a cat, hf_{'a' * 34}</p>")
    assert shown(studio, runs.report, path="run") == "<p>a cat, REDACTED</p>"


def test_what_is_asked_for_twice_at_once_starts_once(studio):
    for task, again in (("train", {"steps": 2}), ("export", {})):
        studio.start(task, "It", "run", {}, is_queued=False)
        with pytest.raises(LatentsmithError, match="started already"):
            studio.start(task, "It", "run", again, is_queued=False)
    studio.start("export", "It", "run", {"to": "comfy"}, is_queued=False)
    assert len(studio.jobs.all()) == 3


def test_a_job_that_a_full_disk_keeps_off_the_record_does_not_run(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    done, studio = [], Studio(Workspace(tmp_path))
    process = SimpleNamespace(pid=0, wait=bool, kill=lambda: done.append("killed"))
    monkeypatch.setattr(jobs.subprocess, "Popen", lambda *_, **__: process)
    monkeypatch.setattr(Path, "write_text", refuse)
    with pytest.raises(LatentsmithError, match="Make room"):
        studio.describe_machine()
    assert done == ["killed"] and studio.jobs.all() == []


def test_the_machine_is_looked_at_again_if_that_was_killed(studio, monkeypatch):
    age(60, studio.describe_machine().path / "job.json")
    monkeypatch.setattr(jobs, "_start", lambda job: job.end(JobEnd(state="finished", result={"devices": []})))
    assert Studio(studio.workspace).machine() == {"devices": []}


@pytest.mark.parametrize("form", ["None", "xet.XET_BYTES_BAR_FORMAT"])
def test_a_download_shows_how_far_the_hubs_client_says_that_it_is(studio, form):
    bar = "from huggingface_hub.utils import _xet_progress_reporting as xet; import huggingface_hub.utils as utils\n"
    bar += "disable = sys.modules['huggingface_hub.utils.tqdm'].is_tqdm_disabled(20); print('Loading', flush=True)\n"
    bar += f"bar = utils.tqdm(total=8e9, initial=2e9, unit='B', unit_scale=True, disable=disable, bar_format={form})\n"
    job = studio.ask("caption", "Captioning")
    with job.output.open("wb") as output:
        script, env = f"import os, sys\n{bar}os._exit(0)", os.environ | jobs.SHOWS_DOWNLOADS
        subprocess.run([sys.executable, "-c", script], env=env, stdout=output, stderr=output, check=True)
    assert (job.activity.stage, job.printed) == ("Downloading, 25% of a file of 8.00 GB", "Loading")
    age(10, job.output)
    log(job.events, TRAINING)
    assert job.activity.stage == "Training"
