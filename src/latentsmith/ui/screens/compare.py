"""Checkpoints by prompts by strengths, for one run or two: their previews, and the prompts that the user tries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from starlette.responses import Response

from latentsmith.errors import LatentsmithError
from latentsmith.files.run_choice import ScoredCheckpoint
from latentsmith.reports.charts import spread
from latentsmith.sampling.settings import COMPARED, SampleSettings, check_count
from latentsmith.settings import listed
from latentsmith.ui.forms import as_form, checked, fields_of, read_form
from latentsmith.ui.jobs import Job
from latentsmith.ui.logs import modified
from latentsmith.ui.routing import BUSY_POLL, IDLE_POLL, Asked, Reply, action, page
from latentsmith.ui.run_history import RunHistory, history_of
from latentsmith.ui.run_status import RunStatus, all_runs, status_of
from latentsmith.ui.studio import Studio
from latentsmith.ui.tasks import IMAGES

TRYING = ("prompt", "lora_strength", "seed", "negative", "size", "steps", "guidance", "sampler", "reference", "device")
USUAL = {"lora_strength": ["1"], "seed": ["0"]}  # Each field holds one line, which may list several.
COLUMNS = 6  # That are shown unless the user chooses.
SIDES = ("run", "other")  # Each has its steps in the address too, as `run_at`.
Cells = dict[tuple[Path, int], Path | None]  # By run and step. None is an image that is still to come.


@dataclass
class ComparedRun:
    side: str
    status: RunStatus
    history: RunHistory
    shown: list[ScoredCheckpoint]


class GridLine(NamedTuple):
    """What the images of a row share. `others` spells any further settings, and `repeat` tells previews apart."""

    prompt: str
    others: str
    seed: int | None = None
    strength: float | None = None
    repeat: int = 0


def with_checkpoints(studio: Studio) -> list[RunStatus]:
    return [status for status in all_runs(studio) if status.has_checkpoints and status.recorded]


def _compared(studio: Studio, asked: Asked) -> list[ComparedRun]:
    named = {side: path for side in SIDES if (path := asked.query.get(side))}
    if "run" not in named and (runs := with_checkpoints(studio)):
        named["run"] = str(runs[0].path)
    found: dict[Path, ComparedRun] = {}
    for side in filter(named.__contains__, SIDES):
        history = history_of((status := status_of(studio, named[side])).run)
        by_step = {each["step"]: each for each in history.scores["checkpoints"]}
        steps = [step for step in by_step if str(step) in asked.query.getlist(f"{side}_at")]
        steps = steps or spread(list(by_step), history.scores["best"], COLUMNS // len(named))
        found.setdefault(status.path, ComparedRun(side, status, history, [by_step[step] for step in steps]))
    return list(found.values())


def _asked_for(given: dict[str, Any]) -> Iterator[tuple[GridLine, int]]:
    """Each image's row and step, in the order that `sample` numbers its files."""
    others = {name: value for name, value in given.items() if name not in (*COMPARED, "model", "device")}
    words = ", ".join(f"{name} {text}" for name, text in as_form(others).items())
    strengths = given.get("lora_strength", [1])  # A whole model stands beside a LoRA at its full strength.
    axes = product(given["prompt"], given["seed"], strengths, given["checkpoint"])
    return ((GridLine(prompt, words, seed, strength), int(step)) for prompt, seed, strength, step in axes)


def _drawn(compared: list[ComparedRun], jobs: list[Job]) -> dict[GridLine, Cells]:
    """What was last tried comes first."""
    rows: dict[GridLine, Cells] = {}
    saved = {(run.status.path, each["step"]): modified(Path(each["file"])) for run in compared for each in run.shown}
    for job in reversed(jobs):
        is_live = job.is_live
        for number, (line, step) in enumerate(_asked_for(job.spec.keywords), 1):
            place, path = (Path(job.spec.subject), step), job.path / IMAGES / f"{number:03d}.png"
            # An image that is older than its checkpoint is of an earlier run in that folder.
            if is_live or modified(path) > saved.get(place, math.inf):
                rows.setdefault(line, {}).setdefault(place, None if is_live else path)
    return rows


def _grid(compared: list[ComparedRun], jobs: list[Job]) -> dict[tuple[str, str], dict[GridLine, Cells]]:
    """The rows under each heading, with the previews last."""
    rows = _drawn(compared, jobs)
    for run in compared:
        for number, paths in run.status.previews.items():
            # Several may have one prompt, as an edit's have, and differ in their references or seeds.
            prompt, earlier = run.history.prompt(number), run.history.prompts[:number]
            cells = rows.setdefault(GridLine(prompt, "Previews from training", repeat=earlier.count(prompt)), {})
            cells |= {(run.status.path, step): path for step, path in paths.items()}
    grid: dict[tuple[str, str], dict[GridLine, Cells]] = {line[:2]: {} for line in rows}
    for line in sorted(rows, key=lambda line: (line.seed or 0, line.strength or 0)):
        grid[line[:2]][line] = rows[line]
    return grid


def _jobs(studio: Studio, compared: list[ComparedRun]) -> list[Job]:
    return [job for job in studio.jobs.all("sample") if any(job.spec.subject == str(r.status.path) for r in compared)]


def compare(studio: Studio, asked: Asked) -> Response:
    jobs = _jobs(studio, compared := _compared(studio, asked))
    last: dict[str, Any] = {"device": compared[0].status.settings.get("device")} if compared else {}
    last |= {name: value for job in jobs[-1:] for name, value in job.spec.keywords.items() if name in TRYING}
    return asked.show(
        "compare.html",
        poll=BUSY_POLL if any(job.is_live for job in jobs) else IDLE_POLL * any(r.status.is_live for r in compared),
        runs=with_checkpoints(studio),
        compared=compared,
        grid=_grid(compared, jobs),
        jobs=jobs,
        fields=fields_of(SampleSettings),
        folded=TRYING[3:],
        has_lora=not all(run.status.settings.get("full") for run in compared),
        edits=any(any(run.history.references) for run in compared),
        values=as_form(last)
        | {n: ", ".join(str(each).removesuffix(".0") for each in last[n]) for n in TRYING[1:3] if n in last},
    )


def try_prompts(studio: Studio, asked: Asked) -> Reply:
    """Each run gets a job, since their models may differ. It leaves out the checkpoints that have drawn these."""
    workspace, given = studio.workspace, read_form(SampleSettings, asked.form, TRYING)
    if not given.get("prompt"):
        raise LatentsmithError("Write a prompt.")
    for reference in given.get("reference", ()):
        workspace.admit(reference)
    given |= {name: given.get(name, usual)[0].replace(",", " ").split() for name, usual in USUAL.items()}
    jobs, compared = [], _compared(studio, asked)
    drawn = _drawn(compared, _jobs(studio, compared))
    for run in (run for run in compared if run.shown):
        steps, is_full = [str(each["step"]) for each in run.shown], run.status.settings.get("full")
        own: dict[str, Any] = given | {"model": f"{run.status.path}@{steps[-1]}"}
        own = {name: value for name, value in own.items() if not (is_full and name == "lora_strength")}
        keywords = checked(SampleSettings, own, workspace.admit_setting) | {"checkpoint": steps}
        axes = {name: list(dict.fromkeys(listed(keywords[name]))) for name in COMPARED if name in keywords}
        check_count(math.prod(map(len, axes.values())))
        path, keywords = run.status.path, keywords | axes
        lacking = [str(step) for line, step in _asked_for(keywords) if (path, step) not in drawn.get(line, ())]
        if lacking or "reference" in keywords:  # That file may have changed.
            jobs.append((path, keywords | {"checkpoint": list(dict.fromkeys(lacking or steps))}))
    for path, keywords in jobs:
        studio.start("sample", f"Sampling {path.name}", path, keywords)
    return {} if jobs else {"message": "Those are drawn already. Change the prompt or the seed."}


def clear(studio: Studio, asked: Asked) -> Reply:
    for job in _jobs(studio, _compared(studio, asked)):
        studio.jobs.discard(job)
    return {"message": "Removed the images that were tried here."}


ROUTES = [page("/compare", compare), action("/compare/try", try_prompts), action("/compare/clear", clear)]
