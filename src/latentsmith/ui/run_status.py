"""How a run stands, from its files and from the job that was last started for it, wherever it was started."""

import re
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.files.locks import is_locked
from latentsmith.files.run_folder import PREVIEW_NAME, RunFolder
from latentsmith.files.run_scores import metrics_row
from latentsmith.ui.jobs import KILLED, LIVE, Job, JobState
from latentsmith.ui.logs import Activity, activity_in, events_in, last_lines, modified
from latentsmith.ui.studio import Studio
from latentsmith.ui.survey import survey

SILENT_SECONDS = 180  # On a disk with no locks, a run is alive while its report is being rewritten.


@dataclass
class RunStatus:
    """It reads only the ends of files, once."""

    run: RunFolder
    job: Job | None

    @property
    def path(self) -> Path:
        return self.run.path

    @cached_property
    def recorded(self) -> dict[str, Any] | None:
        with suppress(LatentsmithError):  # The run's own page says why.
            return self.run.read_config()
        return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Until a job has recorded them, they are what it was asked for."""
        asked = self.job.spec.keywords if self.job else {}
        return (self.recorded or {}) | asked if self.state == "waiting" or not self.recorded else self.recorded

    @cached_property
    def _events(self) -> list[dict[str, Any]]:
        return events_in([line for line in last_lines(self.run.events) if not line.startswith(b'{"kind": "metric"')])

    @cached_property
    def recent(self) -> list[dict[str, Any]]:
        """The metrics of the latest steps."""
        return [row for row in map(metrics_row, last_lines(self.run.metrics)[-50:]) if row and row.get("seconds")]

    @cached_property
    def _standing(self) -> tuple[JobState, str, Job | None]:
        """And the job that the state is of, unless the command line has had the run since."""
        job, run = self.job, self.run
        if job and (state := job.state) in LIVE:
            return state, "", job
        is_held = is_locked(run.lock)
        if is_held or (is_held is None and self._seems_alive()):
            return "stopping" if run.stop.exists() else "running", "", None
        if job and self._is_jobs_latest(job):
            return job.state, job.message, job
        if (last := self._events[-1] if self._events else {}).get("kind") == "failure":
            return ("stopped", "", None) if last["stopped"] else ("failed", last["message"], None)
        if (steps := self._recorded_steps) and run.checkpoint(int(steps)).is_dir():
            return "finished", "", None
        return ("killed", KILLED, None) if run.events.exists() else ("stopped", "", None)

    def _is_jobs_latest(self, job: Job) -> bool:
        """A job that was cancelled before its turn says nothing of the run."""
        if job.state == "stopped" and not job.events.exists() and self.recorded:
            return False
        slack = SILENT_SECONDS * (job.state == "killed" and not self._has_ended())  # Its events have no steps.
        return job.changed + slack >= modified(self.run.events) and job.state != "finished"

    def _has_ended(self) -> bool:
        return (bool(self._events) and self._events[-1]["kind"] == "failure") or self.step == self._recorded_steps

    @property
    def _recorded_steps(self) -> int | None:
        return (self.recorded or {}).get("steps")

    def _seems_alive(self) -> bool:
        is_fresh = time.time() - max(modified(self.run.report), modified(self.run.events)) < SILENT_SECONDS
        return is_fresh and not self._has_ended()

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
        return int(self.settings["steps"]) if self.settings.get("steps") else None

    @property
    def activity(self) -> Activity | None:
        return self.current_job.activity if self.current_job else activity_in(self._events)

    @property
    def seconds(self) -> float | None:
        """Of a step."""
        return statistics.median(row["seconds"] for row in self.recent) if self.recent else None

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
    if not (status.job or run.read_config() or run.lock.exists()):
        raise LatentsmithError(f"{location} is not a run.")
    return status


def all_runs(studio: Studio) -> list[RunStatus]:
    """The latest first. One that has finished, and whose folder has been removed since, is gone."""
    jobs = {Path(job.spec.subject): job for job in studio.jobs.all("train")}
    started = (path for path, job in jobs.items() if path in studio.workspace)
    paths = [*survey(studio.workspace).runs, *(p for p in started if p.exists() or jobs[p].state != "finished")]
    runs = [RunStatus(RunFolder(path), jobs.get(path)) for path in dict.fromkeys(paths)]
    return sorted(runs, key=lambda each: -(each.job.created if each.job and each.job.is_live else each.changed))
