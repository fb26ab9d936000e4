"""The queues and the runs, and one run as it trains."""

from collections import defaultdict

from starlette.responses import HTMLResponse, Response

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.files.run_scores import read_image_losses
from latentsmith.reports.charts import spread
from latentsmith.ui.access import UNFRAMED
from latentsmith.ui.forms import as_form
from latentsmith.ui.jobs import Job, queue_of
from latentsmith.ui.pages import without_tokens
from latentsmith.ui.routing import BUSY_POLL, IDLE_POLL, Asked, Reply, action, page
from latentsmith.ui.run_history import history_of
from latentsmith.ui.run_status import RunStatus, all_runs, status_of
from latentsmith.ui.screens.new_run import admitted, start_training
from latentsmith.ui.studio import Studio

PREVIEW_STEPS, CHECKPOINTS = 12, 30  # The most that a run's page shows.
PAGES = {"caption": "/dataset", "sample": "/compare", "export": "/ship", "doctor": "/machine"}  # Of other jobs.


def runs(studio: Studio, asked: Asked) -> Response:
    every, queues = all_runs(studio), defaultdict[str, list[RunStatus | Job]](list)
    described = studio.jobs.latest("describe", state="finished")
    devices = {each["id"]: each["name"] for each in described.result["devices"] if each["usable"]} if described else {}
    for status in (each for each in every if each.is_live and not each.current_job):
        queues[queue_of(status.settings.get("device"), next(iter(devices), "cpu"))].append(status)
    by_job = {each.current_job.id: each for each in every if each.current_job}
    for job in (job for job in studio.jobs.all() if job.spec.queue and job.is_live):
        queues[str(job.spec.queue)].append(by_job.get(job.id, job))
    ended = [each for each in every if not each.is_live]
    return asked.show("runs.html", poll=IDLE_POLL, queues=queues, devices=devices, ended=ended, pages=PAGES)


def run(studio: Studio, asked: Asked) -> Response:
    status = status_of(studio, asked.query.get("path", ""))
    history = history_of(status.run)
    best, checkpoints = history.scores["best"], {each["step"]: each for each in history.scores["checkpoints"]}
    previews = [
        (history.prompt(number), {step: paths[step] for step in spread(list(paths), best, PREVIEW_STEPS)})
        for number, paths in status.previews.items()
    ]
    losses = read_image_losses(status.run)
    waiting = status.current_job if status.state == "waiting" else None
    jobs = studio.jobs.all() if waiting else []
    return asked.show(
        "run.html",
        poll=BUSY_POLL if status.is_live and not (status.left and status.step) else IDLE_POLL,
        status=status,
        history=history,
        charts=history.charts(max(status.steps or 0, status.step, 1)),
        checkpoints=[checkpoints[step] for step in spread(list(checkpoints), best, CHECKPOINTS)],
        previews=previews,
        suspects=[each for each in losses["images"] if each["stands_out"]] if losses else [],
        ahead=[j for j in jobs if waiting and j.spec.queue == waiting.spec.queue and j.id < waiting.id and j.is_live],
        settings=as_form(status.settings),
        asked_for=as_form(status.asked if "model" in status.asked or "from_run" in status.asked else status.settings),
    )


def report(studio: Studio, asked: Asked) -> Response:
    """A run may have come from anywhere, so its page gets no scripts and none of this one's rights."""
    path = studio.workspace.admit(str(status_of(studio, asked.query.get("path", "")).run.report))
    if not path.is_file():
        raise LatentsmithError("This run has no report yet.")
    policy = f"sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; {UNFRAMED}"
    return HTMLResponse(without_tokens(path.read_text("utf-8", "replace")), headers={"Content-Security-Policy": policy})


def stop(studio: Studio, asked: Asked) -> Reply:
    status = status_of(studio, asked.form.get("run", ""))
    if not status.is_live:
        raise LatentsmithError(f"{status.path.name} is not training.")
    if status.current_job:
        status.current_job.stop()
    else:
        with explain_os_errors(f"write {status.run.stop}"):
            status.run.stop.touch()
    return {}


def resume(studio: Studio, asked: Asked) -> Reply:
    """With `steps`, it trains further. A job that saved nothing starts again, as it was asked for."""
    status = status_of(studio, asked.form.get("run", ""))
    if status.is_live:
        raise LatentsmithError(f"{status.path.name} is training, or is waiting to.")
    given = status.asked | {"out": str(status.path)} | ({"steps": steps} if (steps := asked.form.get("steps")) else {})
    return start_training(studio, status.path, admitted(studio.workspace, given))


ROUTES = [
    page("/runs", runs),
    page("/run", run),
    page("/run/report", report),
    action("/run/stop", stop),
    action("/run/resume", resume),
]
