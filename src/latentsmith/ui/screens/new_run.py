"""A new run: its settings, what `check` forecasts for them, and the command that would do the same.

The page's address holds the settings, so any other page can lead here with some filled in.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.responses import Response

from latentsmith.errors import LatentsmithError
from latentsmith.files.paths import file_stem
from latentsmith.files.run_folder import RunFolder
from latentsmith.preflight.summary import headline, sections
from latentsmith.training.config.config_files import read_settings
from latentsmith.training.config.earlier_runs import gather_run_settings, lender
from latentsmith.training.config.settings import GROUPS, OPTIMIZERS, TrainSettings
from latentsmith.ui.forms import TABLES_FILE, FormField, as_form, fields_of, read_form, train_command
from latentsmith.ui.jobs import queue_of
from latentsmith.ui.pages import link
from latentsmith.ui.routing import Asked, Reply, action, page
from latentsmith.ui.run_status import RunStatus
from latentsmith.ui.screens.datasets import numbered
from latentsmith.ui.studio import TORCH_SECONDS, Studio
from latentsmith.ui.survey import survey
from latentsmith.ui.uploads import upload
from latentsmith.ui.workspace import Workspace

FIELDS = dict(fields_of(TrainSettings))
FIELDS["optimizer"] = FIELDS["optimizer"]._replace(
    kind="choice", choices={name: name for name in OPTIMIZERS}, help="The command line takes others, by import path."
)
FIRST = ("source", "model", "trigger", "out", "preserve")  # The others are folded away.
JOB_FILES = (".toml", ".yaml", ".yml", ".json", ".jsonc", ".txt")  # With the prompts that kohya's may name.


def groups() -> dict[str, list[FormField]]:
    left = {name: field for name, field in FIELDS.items() if name not in FIRST}
    return {title: [left.pop(name) for name in kind.model_fields if name in left] for title, kind in GROUPS.items()}


def admitted(workspace: Workspace, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `train`, if they and those of any run that they go on from name no code and no place outside."""
    settings = read_settings(given, None, workspace.admit_setting)
    if settings.optimizer not in OPTIMIZERS:
        raise LatentsmithError(
            f"Importing the optimizer {settings.optimizer[:100]!r} would run its code, which a page may not ask for. "
            f"Choose {', '.join(OPTIMIZERS)}, or use the command line."
        )
    keywords = settings.model_dump(mode="json", exclude_unset=True)
    whole = gather_run_settings(keywords, None).model_dump(exclude_unset=True)
    # An earlier run's start is not read again.
    TrainSettings.confined(whole | {"from_run": None, "init_lora": None}, workspace.admit_setting)
    keywords |= {"device": whole["device"]} if whole.get("device") else {}  # It decides the queue.
    return {name: keywords[name] for name in dict.fromkeys([*FIRST, *keywords]) if name in keywords}


def _keywords(studio: Studio, form: Mapping[str, str]) -> dict[str, Any] | None:
    """None until there is enough to train."""
    workspace, given = studio.workspace, read_form(TrainSettings, form, FIELDS)
    given |= {name: given[name].strip() for name in ("source", "model", "out") if name in given}
    if not (given.get("from_run") or (given.get("model") and (given.get("source") or given.get("datasets")))):
        return None
    name = given.get("out") or _free_name(studio, given)
    given["out"] = name if "/" in name or os.sep in name else f"runs/{name}"
    if not _is_free(studio, run := workspace.run(given["out"])):
        raise LatentsmithError(f"{workspace.shown(run.path)} is a run already. Give another name, or resume that one.")
    places = {"models_dir": workspace.models_dir, "store": workspace.store}
    return admitted(workspace, {name: str(path) for name, path in places.items() if path} | given)


def _is_free(studio: Studio, run: RunFolder) -> bool:
    """Until its first checkpoint a run has nothing to lose."""
    status = RunStatus(run, studio.jobs.latest("train", run.path))
    return not (status.is_live or status.has_checkpoints)


def _free_name(studio: Studio, given: Mapping[str, Any]) -> str:
    after = studio.workspace.admit(given.get("from_run", "").rpartition("@")[0] or given.get("source") or "run")
    taken = {job.spec.subject for job in studio.jobs.all("train")}
    names = numbered(studio.workspace.folder / "runs" / file_stem(after.name))
    return next(path.name for path in names if not os.path.lexists(path) and str(path) not in taken)


def new_run(studio: Studio, asked: Asked) -> Response:
    workspace, values = studio.workspace, {name: text for name, text in asked.query.items() if name in FIELDS and text}
    known, keywords, refusal, inherited = studio.machine(), None, None, {}
    try:
        if origin := values.get("from_run"):
            workspace.admit(origin)
            inherited = as_form(lender(origin).read_config() or {})
        keywords = _keywords(studio, values)
    except LatentsmithError as error:
        refusal = str(error)
    job = studio.jobs.latest("forecast")
    job = job if job and (job.spec.keywords, job.spec.stamp) == (keywords, asked.visit) else None
    summary, imported = job and job.result, None
    with suppress(LatentsmithError):
        imported = studio.jobs.named(asked.query.get("imported", "")).result
    queue = queue_of((keywords or {}).get("device"), studio.default_device())
    return asked.show(
        "new_run.html",
        poll=1 if job and job.is_live else 0,
        fields=FIELDS,
        groups=groups(),
        values=values,
        inherited=inherited,
        known=known,
        datasets=[workspace.shown(each.path) for each in survey(workspace).datasets],
        suggestions={
            "device": [each["id"] for each in known["devices"] if each["usable"]],
            "adapter": known["adapters"],
        },
        keywords=keywords,
        refusal=refusal,
        job=job,
        summary=summary,
        headline=summary and headline(summary),
        sections=summary and dict(sections(summary)),
        command=keywords and train_command(keywords, FIELDS),
        tables_file=TABLES_FILE,
        imported=imported,
        ahead=[each for each in studio.jobs.all() if each.spec.queue == queue and each.is_live],
    )


def _required(studio: Studio, form: Mapping[str, str]) -> dict[str, Any]:
    if not (keywords := _keywords(studio, form)):
        raise LatentsmithError("Choose a dataset and a model.")
    return keywords


def forecast(studio: Studio, asked: Asked) -> Reply:
    studio.ask("forecast", "Checking", stamp=asked.visit, **_required(studio, asked.query))
    return {}


def start(studio: Studio, asked: Asked) -> Reply:
    keywords = _required(studio, asked.form)
    return start_training(studio, studio.workspace.run(keywords["out"]).path, keywords)


def start_training(studio: Studio, run: Path, keywords: dict[str, Any]) -> Reply:
    earlier = studio.jobs.all("train", run)
    studio.start("train", f"Training {run.name}", run, keywords)
    for job in (job for job in earlier if not job.is_live):
        studio.jobs.discard(job)
    return {"go": link("/run", path=studio.workspace.shown(run))}


def import_file(studio: Studio, asked: Asked) -> Reply:
    """A dataset or a model that was chosen already takes the place of the file's, which may be another machine's."""
    if not (file := studio.workspace.admit(asked.form.get("config", "").strip())).is_file():
        raise LatentsmithError(f"{file} is not a file. Choose the job's file, or give its path.")
    chosen = read_form(TrainSettings, asked.query, ("source", "model"))
    flags = chosen | {"out": f"runs/{_free_name(studio, {'source': str(file.with_suffix(''))})}"}
    TrainSettings.confined(flags, studio.workspace.admit_setting)
    job = studio.ask("import", "Reading the file", config=str(file), **flags)
    settings = job.wait(TORCH_SECONDS)["settings"]
    settings["source"] = settings.get("source") and studio.workspace.shown(settings["source"])
    return {"go": link("/new", **as_form(settings), imported=job.id)}


ROUTES = [
    page("/new", new_run),
    action("/new/forecast", forecast),
    action("/new/start", start),
    action("/new/import", import_file),
    upload("/new/file", JOB_FILES, "is not a job's file", lambda _: True),
]
