"""A job's own process: it waits for its turn, calls its function, and records how that ended."""

import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from latentsmith.compute.process import tune_process
from latentsmith.errors import LatentsmithError, StoppedError
from latentsmith.events import jobs as events
from latentsmith.events.log import EventLog
from latentsmith.events.types import Event, MetricEvent
from latentsmith.files.locks import is_locked
from latentsmith.files.run_folder import RunFolder
from latentsmith.redaction import without_secrets
from latentsmith.ui.jobs import Job, JobEnd, Jobs, holds
from latentsmith.ui.survey import survey
from latentsmith.ui.tasks import TASKS

POLL_SECONDS = 1
UNEXPECTED = "That is a fault in latentsmith or a library. Try again, and run the checks under This machine."


def holder_of(job: Job) -> Job | RunFolder | None:
    """What has its device first: an earlier job, or a run that was started on the command line."""
    every, spec = Jobs(job.spec.workspace).all(), job.spec
    for other in every:  # One that has ended holds its memory until its process does.
        if other.spec.queue == spec.queue and int(other.id) < int(job.id) and (other.process or other.is_live):
            return other
    ours = {other.spec.subject for other in every if other.spec.task == "train" and other.process}
    for run in (RunFolder(path) for path in survey(spec.workspace).runs if str(path) not in ours):
        with suppress(LatentsmithError):
            if holds(run.read_config() or {}, spec.queue, spec.default_device) and is_locked(run.lock):
                return run
    return None


def wait_for_turn(job: Job) -> None:
    while holder := holder_of(job):
        while True:
            time.sleep(POLL_SECONDS)
            events.check_stop()
            if not (holder.process if isinstance(holder, Job) else is_locked(holder.lock)):
                break


def run(job: Job) -> JobEnd:
    log = EventLog()

    def record(event: Event) -> None:
        if not isinstance(event, MetricEvent):  # The run has those.
            log(event)

    try:
        with events.job(record, job.stop_file.exists):
            if job.spec.queue:
                wait_for_turn(job)
            else:  # It is no part of a queue, so it gives way to what is.
                with suppress(psutil.Error):
                    psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))
            job.events.touch()
            log.start(job.events)
            return JobEnd(state="finished", result=TASKS[job.spec.task](job))
    except (StoppedError, KeyboardInterrupt):
        return JobEnd(state="stopped")
    except LatentsmithError as error:
        return JobEnd(state="failed", message=str(error))
    except Exception as error:
        traceback.print_exc()
        return JobEnd(state="failed", message=f"{type(error).__name__}: {without_secrets(str(error))}\n{UNEXPECTED}")


if __name__ == "__main__":
    tune_process()
    own = Job(Path(sys.argv[1]))
    own.end(run(own))
