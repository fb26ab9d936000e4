"""Jobs. Each is a folder of files and a process that needs no server, not even to wait for its turn."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import BaseModel, ValidationError

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.files.atomic import remove, write_atomically
from latentsmith.redaction import without_secrets
from latentsmith.ui.logs import Activity, activity_in, events_in, last_lines, modified
from latentsmith.ui.workspace import Workspace

JobState = Literal["waiting", "running", "stopping", "finished", "stopped", "failed", "killed"]
LIVE = ("waiting", "running", "stopping")
MAX_LIVE = 30  # One that waits holds about 60 MB.
STARTING_SECONDS = 3  # For which a job is taken to be alive before its process can be seen.
FULL_BYTES = 10**7
# The Hub's client reports a download only by a progress bar, which this has it print though there is no terminal.
SHOWS_DOWNLOADS = {"TQDM_POSITION": "-1", "TQDM_MININTERVAL": "1"}
DOWNLOAD_BAR = re.compile(rb"(\d+)%\|.*\|.*?/ *([\d.]+)([kMG])")  # Its percentage, and the file's size.
KILLED = (
    "Its process ended without a word. That happens when the system runs out of memory and ends the largest program, "
    "when the machine restarts, and when someone kills it. If memory was short, close other programs first."
)
UNBEGUN = "Its process ended before it had begun, as happens to those that wait when the machine restarts."


class JobSpec(BaseModel):
    """job.json. `subject` is the run or dataset that it is for, and `queue` the device that it needs to itself."""

    format: Literal[1] = 1
    task: str
    title: str
    subject: str = ""
    keywords: dict[str, Any] = {}
    stamp: str = ""  # By which the page that started it tells it from others of its task and subject.
    queue: str | None = None
    default_device: str = "cpu"
    workspace: Workspace


class JobEnd(BaseModel):
    """outcome.json. `result` is what its function returned."""

    state: Literal["finished", "stopped", "failed"]
    message: str = ""
    result: Any = None


def queue_of(device: str | None, default: str) -> str:
    if (device or "cuda") == "cuda":
        return default if not device or default.startswith("cuda") else "cuda:0"
    return str(device) if str(device).startswith("cuda") else str(device).removesuffix(":0")


def holds(config: dict[str, Any], queue: str | None, default: str) -> bool:
    """Whether a run with those recorded settings has that queue's device. One of several processes may have any GPU."""
    own = queue_of(config.get("device"), default)
    return own == queue or (bool(config.get("parallel")) and own.startswith("cuda") and str(queue).startswith("cuda"))


class Job:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.spec = JobSpec.model_validate_json((path / "job.json").read_bytes())
        self.events, self.output, self.stop_file = path / "events.jsonl", path / "output.log", path / "stop"
        self._outcome = path / "outcome.json"
        self._ending: JobEnd | None = None

    @property
    def ending(self) -> JobEnd | None:
        if not self._ending and self._outcome.exists():
            with suppress(OSError, ValueError):
                self._ending = JobEnd.model_validate(json.loads(self._outcome.read_bytes()))
        return self._ending

    def end(self, ending: JobEnd) -> None:
        write_atomically(self._outcome, json.dumps(dict(ending), default=str))

    @cached_property
    def created(self) -> float:
        return modified(self.path / "job.json")

    @property
    def changed(self) -> float:
        return max(self.created, modified(self.events), modified(self._outcome))

    @property
    def process(self) -> psutil.Process | None:
        """It is known by its arguments, since its number may by now be another's."""
        with suppress(OSError, ValueError, psutil.Error):
            if (found := psutil.Process(int((self.path / "pid").read_text()))).cmdline()[-1:] == [str(self.path)]:
                return found
        return None

    @property
    def state(self) -> JobState:
        if not self.ending and (self.process or 0 <= time.time() - self.created < STARTING_SECONDS):
            is_waiting = self.spec.queue and not self.events.exists()
            return "stopping" if self.stop_file.exists() else "waiting" if is_waiting else "running"
        return self.ending.state if self.ending else "killed"  # It may have ended just now.

    @property
    def is_live(self) -> bool:
        return self.state in LIVE

    @property
    def result(self) -> Any:
        return self.ending.result if self.ending else None

    @property
    def message(self) -> str:
        """Why it did not finish, and what to try."""
        if self.state != "killed":
            return self.ending.message if self.ending else ""
        if self.path.exists() and shutil.disk_usage(self.path).free < FULL_BYTES:
            return "Its process ended, and the disk is full. Make room, and start it again."
        return KILLED if self.events.exists() else UNBEGUN

    @property
    def latest_events(self) -> list[dict[str, Any]]:
        return events_in(last_lines(self.events))

    @property
    def activity(self) -> Activity | None:
        is_latest = modified(self.output) >= modified(self.events)
        bars = filter(None, map(DOWNLOAD_BAR.search, reversed(last_lines(self.output)[-6:] * is_latest)))
        if (bar := next(bars, None)) and int(bar[1]) < 100:
            return Activity(f"Downloading, {int(bar[1])}% of a file of {bar[2].decode()} {bar[3].decode()}B")
        return activity_in(self.latest_events)

    @property
    def notes(self) -> list[str]:
        """Its latest, but for the one that names its device."""
        said = (event["message"] for event in self.latest_events if event["kind"] == "note")
        return [message for message in dict.fromkeys(said) if not message.startswith("Using ")]

    @property
    def printed(self) -> str:
        """The end of what it would have shown in a terminal."""
        lines = [
            line for line in last_lines(self.output) if line.strip() and b"\x1b[A" not in line and b"%|" not in line
        ]
        return without_secrets(b"\n".join(lines[-60:]).decode(errors="replace"))

    def stop(self) -> None:
        with explain_os_errors(f"write {self.stop_file}"):
            self.stop_file.touch()

    def kill(self) -> None:
        _kill(self.process)
        if not self.ending:
            self.end(JobEnd(state="stopped", message="It was ended at once, and saved nothing more."))

    def wait(self, seconds: float) -> Any:
        """Its result, or else its error."""
        deadline = time.monotonic() + seconds
        while self.is_live and time.monotonic() < deadline:
            time.sleep(0.05)
        if self.state != "finished":
            raise LatentsmithError(self.message or f"{self.spec.title} is taking long. Try again in a moment.")
        return self.result


class Jobs:
    """Those of a workspace, oldest first, which is the order of each queue."""

    def __init__(self, workspace: Workspace) -> None:
        self._folder, self._lock = workspace.state / "jobs", threading.RLock()
        self._known: dict[str, Job] = {}

    def all(self, task: str | None = None, subject: object = None) -> list[Job]:
        with self._lock:
            ids = sorted(filter(str.isdecimal, os.listdir(self._folder) if self._folder.is_dir() else ()), key=int)
            for name in set(ids) - self._known.keys():
                with suppress(OSError, ValidationError):  # It is half made, or a later version's.
                    self._known[name] = Job(self._folder / name)
            self._known = {name: self._known[name] for name in ids if name in self._known}
            jobs = [job for job in self._known.values() if task in (None, job.spec.task)]
        return [job for job in jobs if subject is None or job.spec.subject == str(subject)]

    def named(self, name: str) -> Job:
        if job := next((job for job in self.all() if job.id == name), None):
            return job
        raise LatentsmithError("That job is no longer on record.")

    def latest(self, task: str, subject: object = None, state: JobState | None = None) -> Job | None:
        return next((job for job in reversed(self.all(task, subject)) if state in (None, job.state)), None)

    def submit(self, spec: JobSpec, replaces: bool = False) -> Job:
        """One that `replaces` ends those of its task and subject, and keeps only the last that finished."""
        with self._lock, explain_os_errors(f"start a job in {self._folder}"):
            kept = self.latest(spec.task, spec.subject, "finished")
            for earlier in self.all(spec.task, spec.subject) if replaces else ():
                if earlier is not kept:
                    self.discard(earlier)
            if not replaces and any(_repeats(spec, job) for job in self.all(spec.task, spec.subject)):
                raise LatentsmithError(f"{spec.title} has been started already.")
            if sum(job.is_live for job in self.all()) >= MAX_LIVE:
                raise LatentsmithError(f"{MAX_LIVE} jobs are waiting or running, which is the most. Wait, or stop one.")
            path = self._folder / str(max([time.time_ns() // 1000, *(int(name) + 1 for name in self._known)]))
            path.mkdir(parents=True)
            try:
                write_atomically(path / "job.json", spec.model_dump_json(indent=2))
                _start(job := Job(path))
            except BaseException:  # As on a full disk.
                remove(path)
                raise
            return job

    def discard(self, job: Job) -> None:
        _kill(job.process)  # Even once it has ended, Windows cannot remove the log that its process has open.
        with explain_os_errors(f"remove {job.path}"):
            remove(job.path)


def _repeats(spec: JobSpec, job: Job) -> bool:
    """As when two pages ask at once. A run has only one job at a time, whatever its settings."""
    return (spec.task == "train" or job.spec == spec) and job.is_live


def _kill(process: psutil.Process | None) -> None:
    if process:
        with suppress(psutil.Error):
            for each in (family := [*process.children(recursive=True), process]):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            psutil.wait_procs(family, timeout=5)


def _start(job: Job) -> None:
    """Apart from the server's terminal, so that neither Ctrl-C nor closing that reaches it."""
    apart: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    with job.output.open("wb") as output:
        process = subprocess.Popen(
            # Without -P, a file in the folder could be imported in place of a library.
            [sys.executable, "-P", "-m", "latentsmith.ui.runner", str(job.path)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=job.spec.workspace.folder,
            env=os.environ | SHOWS_DOWNLOADS | {"PYTHONIOENCODING": "utf-8"},
            **apart,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    try:
        (job.path / "pid").write_text(str(process.pid))
    except OSError:  # It would run where no page or queue could see it.
        process.kill()
        raise
