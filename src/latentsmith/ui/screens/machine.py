"""This machine: its devices, what `doctor` finds, and the store."""

import shutil

from starlette.responses import Response

from latentsmith.diagnostics.settings import DoctorSettings
from latentsmith.diagnostics.summary import markdown, tables
from latentsmith.ui.forms import checked, fields_of, read_form
from latentsmith.ui.routing import BUSY_POLL, Asked, Reply, action, page
from latentsmith.ui.studio import Studio

CHECKING = ("model", "device", "only", "minutes", "speed")


def machine(studio: Studio, asked: Asked) -> Response:
    jobs = {task: studio.jobs.latest(task) for task in ("describe", "doctor", "store")}
    done = {task: job.result for task in jobs if (job := studio.jobs.latest(task, state="finished"))}
    return asked.show(
        "machine.html",
        poll=BUSY_POLL * any(job and job.is_live for job in jobs.values()),
        jobs=jobs,
        done=done,
        findings=tables(done["doctor"]) if "doctor" in done else [],
        pasted=markdown(done["doctor"]) if "doctor" in done else "",
        fields=[fields_of(DoctorSettings)[name] for name in CHECKING],
        free=shutil.disk_usage(studio.workspace.folder).free,
    )


def describe(studio: Studio, asked: Asked) -> Reply:
    studio.describe_machine()
    return {}


def doctor(studio: Studio, asked: Asked) -> Reply:
    studio.refuse_if_busy("doctor", "", "The checks are running already.")
    keywords = checked(DoctorSettings, read_form(DoctorSettings, asked.form, CHECKING), studio.workspace.admit_setting)
    studio.start("doctor", "Checking this machine", "", keywords)
    return {}


def measure(studio: Studio, asked: Asked) -> Reply:
    if not any(job.is_live for job in studio.jobs.all("store")):  # A clean-up must not be cut short.
        studio.ask("store", "Measuring the store", stamp=asked.visit)
    return {}


def clean_up(studio: Studio, asked: Asked) -> Reply:
    studio.refuse_if_busy("store", "", "The store is being looked at. Try again in a moment.")
    studio.ask("store", "Cleaning up the store", stamp=asked.visit, delete=True, runs_only="runs_only" in asked.form)
    return {}


ROUTES = [
    page("/machine", machine),
    action("/machine/describe", describe),
    action("/machine/doctor", doctor),
    action("/machine/measure", measure),
    action("/machine/clean-up", clean_up),
]
