"""How a run stands, from its files and from the job that was last started for it, wherever it was started."""

import math
import re
import statistics
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.events.log import PROGRESS_SECONDS
from latentsmith.files.locks import is_locked
from latentsmith.files.run_folder import PREVIEW_NAME, SILENT_SECONDS, RunFolder
from latentsmith.files.run_scores import metrics_row
from latentsmith.training.config.settings import TrainSettings
from latentsmith.ui.jobs import KILLED, LIVE, Job, JobState
from latentsmith.ui.logs import Activity, activity_in, events_in, last_lines, modified
from latentsmith.ui.studio import Studio
from latentsmith.ui.survey import survey

OUTLIER = 10  # A step that takes so many times as long as most is compiling, and says nothing of those to come.
SHOWN = ("model", "source", "trigger", "steps", "device")  # Of a run's settings, those that the pages work with.


@dataclass
class RunStatus:
    """It reads only the ends of files, once."""

    run: RunFolder
    job: Job | None

    @property
    def path(self) -> Path:
        return self.run.path

    @cached_property
    def _config(self) -> tuple[dict[str, Any] | None, str]:
        """Or why it cannot be used, since the user may have edited it."""
        try:
            config = self.run.read_config()
        except LatentsmithError as error:
            return None, str(error)
        try:
            shown = TrainSettings.given(**{name: value for name, value in (config or {}).items() if name in SHOWN})
        except LatentsmithError as error:
            return None, f"In {self.run.config}, {error}"
        return config and config | shown.model_dump(exclude_unset=True), ""

    @property
    def recorded(self) -> dict[str, Any] | None:
        return self._config[0]

    @property
    def damage(self) -> str:
        return self._config[1]

    @property
    def asked(self) -> dict[str, Any]:
        """What its job was asked for, until the run has recorded that and has a checkpoint to resume from."""
        job = self.current_job
        return job.spec.keywords if job and not (self._is_recorded(job) and self.has_checkpoints) else {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        job = self.current_job
        return (self.recorded or {}) | (job.spec.keywords if job and not self._is_recorded(job) else {})

    def _is_recorded(self, job: Job) -> bool:
        return modified(self.run.config) >= job.created

    @cached_property
    def _events(self) -> list[dict[str, Any]]:
        return events_in([line for line in last_lines(self.run.events) if not line.startswith(b'{"kind": "metric"')])

    @cached_property
    def recent(self) -> list[dict[str, Any]]:
        """The metrics of the latest steps."""
        rows = filter(None, map(metrics_row, last_lines(self.run.metrics)[-50:]))
        return [row for row in rows if 0 < (row.get("seconds") or 0) < math.inf]

    @cached_property
    def _standing(self) -> tuple[JobState, str, Job | None]:
        """And the job that the state is of, unless the command line has had the run since."""
        job, run = self.job, self.run
        if job and (state := job.state) in LIVE:
            return state, "", job
        is_held = is_locked(run.lock)
        if is_held or (is_held is None and self._seems_alive()):
            return "stopping" if run.stop.exists() else "running", "", None
        if self.damage:
            return "failed", self.damage, None
        if job and self._is_jobs_latest(job):
            return job.state, job.message, job
        if failure := self._failure:
            return ("stopped", "", None) if failure["stopped"] else ("failed", failure["message"], None)
        if self._has_all_steps():  # A whole model is written only then, which takes minutes, and resuming writes it.
            return "stopped" if (self.recorded or {}).get("full") and not run.model.exists() else "finished", "", None
        return ("killed", KILLED, None) if run.events.exists() else ("stopped", "", None)

    def _is_jobs_latest(self, job: Job) -> bool:
        """A job that was cancelled before it touched the run says nothing of it."""
        logged = modified(self.run.events)
        if job.state == "finished" or (job.state == "stopped" and self.recorded and logged < job.created):
            return False
        if job.state == "killed" and logged > job.created:  # Its own events have only some of the steps.
            return not self._failure and job.changed + 2 * PROGRESS_SECONDS >= logged
        return job.changed >= logged

    @property
    def _failure(self) -> dict[str, Any] | None:
        return self._events[-1] if self._events and self._events[-1]["kind"] == "failure" else None

    def _has_all_steps(self) -> bool:
        """The user may have removed its checkpoints since, or taken its result away."""
        if not (steps := (self.recorded or {}).get("steps")):
            return False
        return self.run.checkpoint(steps).is_dir() or (self.step == steps and not activity_in(self._events))

    def _seems_alive(self) -> bool:
        is_fresh = time.time() - max(modified(self.run.report), modified(self.run.events)) < SILENT_SECONDS
        return is_fresh and not (self._failure or self._has_all_steps())

    @property
    def state(self) -> JobState:
        return self._standing[0]

    @property
    def message(self) -> str:
        return self._standing[1]

    @property
    def current_job(self) -> Job | None:
        return self._standing[2]

    @property
    def is_live(self) -> bool:
        return self.state in LIVE

    @property
    def step(self) -> int:
        return int(self.recent[-1]["step"]) if self.recent else 0

    @property
    def steps(self) -> int | None:
        return self.settings.get("steps")

    @property
    def activity(self) -> Activity | None:
        """What it is doing, unless that is taking its steps."""
        job = self.current_job
        if (doing := job.activity if job else activity_in(self._events)) and doing.stage != "Training":
            return doing
        return Activity("Starting") if not doing and (not self.step or (job and not self._is_recorded(job))) else None

    @property
    def seconds(self) -> float | None:
        """Of a step. It is a mean, since those at one resolution may take several times as long as at another."""
        if not (times := [row["seconds"] for row in self.recent]):
            return None
        return statistics.fmean(each for each in times if each < OUTLIER * statistics.median_low(times))

    @property
    def left(self) -> float | None:
        if self.state == "running" and self.seconds and self.steps and self.steps > self.step:
            return self.seconds * (self.steps - self.step)
        return None

    @property
    def changed(self) -> float:
        return max(modified(self.run.events), modified(self.run.metrics), self.job.changed if self.job else 0)

    @property
    def has_checkpoints(self) -> bool:
        return any(self.run.checkpoints.glob("step-*"))

    @cached_property
    def previews(self) -> dict[int, dict[int, Path]]:
        """By the number of their prompt, and then by step."""
        found: dict[int, dict[int, Path]] = {}
        named = ((re.fullmatch(PREVIEW_NAME, path.name), path) for path in self.run.previews.glob("*.png"))
        for number, step, path in sorted((int(match[2]), int(match[1]), path) for match, path in named if match):
            found.setdefault(number, {})[step] = path
        return found


def status_of(studio: Studio, location: str) -> RunStatus:
    run = studio.workspace.run(location)
    status = RunStatus(run, studio.jobs.latest("train", run.path))
    if status.damage and not status.is_live:  # It can still be stopped.
        raise LatentsmithError(status.damage)
    if not (status.job or status.recorded or run.lock.exists()):
        raise LatentsmithError(f"{location} is not a run.")
    return status


def _has_trained(job: Job) -> bool:
    stages = (event.get("stage") or event.get("name") for event in job.latest_events)
    return job.state == "finished" or (not job.is_live and "Training" in stages)


def all_runs(studio: Studio) -> list[RunStatus]:
    """The latest first. One that has trained, and whose folder has been removed since, is gone."""
    jobs = {Path(job.spec.subject): job for job in studio.jobs.all("train")}
    started = (path for path, job in jobs.items() if path in studio.workspace)
    paths = [*survey(studio.workspace).runs, *(p for p in started if p.exists() or not _has_trained(jobs[p]))]
    runs = [RunStatus(RunFolder(path), jobs.get(path)) for path in dict.fromkeys(paths)]
    return sorted(runs, key=lambda each: -(each.job.created if each.job and each.job.is_live else each.changed))
