"""A new run: its settings, what `check` forecasts for them, and the command that would do the same.

The page's address holds the settings, so any other page can lead here with some filled in.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from starlette.responses import Response

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.files.paths import file_stem
from latentsmith.files.run_folder import RunFolder
from latentsmith.preflight.summary import headline, sections
from latentsmith.training.config.config_files import OUTPUTS, PATHS, PATHS_OR_NAMES, overriding, read_settings
from latentsmith.training.config.earlier_runs import gather_run_settings, lender
from latentsmith.training.config.settings import GROUPS, OPTIMIZERS, TrainSettings
from latentsmith.ui.forms import TABLES_FILE, FormField, as_form, fields_of, read_form, train_command
from latentsmith.ui.jobs import Job, queue_of
from latentsmith.ui.pages import link
from latentsmith.ui.routing import Asked, Reply, action, page
from latentsmith.ui.run_status import RunStatus, all_runs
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
NAMED_BY_A_JOB = r"(?i)dataset|prompt|\.txt$"  # Under another name, the job would read the earlier file in its place.
# What the form keeps when a file is imported.
KEPT = [name for name in ("trigger", *PATHS, *PATHS_OR_NAMES) if name not in (*OUTPUTS, "models_dir")]
FORECASTS = 4  # Of other pages, which may be open too. Earlier ones are ended.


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
    with explain_os_errors(f"use {given['out']} as the run's folder"):
        _refuse_taken(studio, workspace.run(given["out"]))
    return admitted(workspace, _places(workspace) | given)


def _places(workspace: Workspace) -> dict[str, str]:
    places = {"models_dir": workspace.models_dir, "store": workspace.store}
    return {name: str(path) for name, path in places.items() if path}


def _refuse_taken(studio: Studio, run: RunFolder) -> None:
    """Until its first checkpoint a run has nothing to lose. No dataset or run is looked for within a run's folder."""
    status, name = RunStatus(run, studio.jobs.latest("train", run.path)), studio.workspace.shown(run.path)
    studio.workspace.refuse_own(run.path)
    if status.is_live or status.has_checkpoints:
        raise LatentsmithError(f"{name} is a run already. Give another name, or resume that one.")
    if name == "runs" or (run.path.is_dir() and not run.lock.exists() and any(run.path.iterdir())):
        raise LatentsmithError(f"The folder {name} is for other files. Give the run another name.")


def _free_name(studio: Studio, given: Mapping[str, Any]) -> str:
    after = studio.workspace.admit(given.get("from_run", "").rsplit("@", 1)[0] or given.get("source") or "run")
    taken = {job.spec.subject for job in studio.jobs.all("train")}
    names = numbered(studio.workspace.folder / "runs" / file_stem(after.name))
    return next(path.name for path in names if not os.path.lexists(path) and str(path) not in taken)


def _values(query: Mapping[str, str]) -> dict[str, str]:
    """As the form would send them. A box that is not ticked sends nothing."""
    unticked = [name for name, field in FIELDS.items() if field.kind == "switch" and query.get(name) == "off"]
    wanted = FIELDS.keys() - ([] if query.get("from_run") else unticked)
    return {name: text for name, text in query.items() if name in wanted and text}


def _busy_device(studio: Studio, keywords: Mapping[str, Any]) -> dict[str, Any] | None:
    """The device of these settings, if a run would have to wait for it."""
    default = studio.default_device()
    queues = {job.spec.queue for job in studio.jobs.all() if job.is_live}
    queues |= {queue_of(run.settings.get("device"), default) for run in all_runs(studio) if run.is_live}
    wanted = queues & {queue_of(keywords.get("device"), default)}
    return next((each for each in studio.machine()["devices"] if each["id"] in wanted), None)


def _when_its_turn_comes(keywords: dict[str, Any], busy: Mapping[str, Any] | None) -> dict[str, Any]:
    """What is free of a busy device says nothing of what the run will have."""
    return ({"memory": busy["memory_bytes"] / 10**9} if busy else {}) | keywords


def new_run(studio: Studio, asked: Asked) -> Response:
    workspace, values = studio.workspace, _values(asked.query)
    known, keywords, refusal, inherited = studio.machine(), None, None, {}
    try:
        if origin := values.get("from_run"):
            workspace.admit(origin)
            inherited = as_form(lender(origin).read_config() or {})
        keywords = _keywords(studio, values)
    except LatentsmithError as error:
        refusal = str(error)
    busy, job = _busy_device(studio, keywords or {}), studio.jobs.latest("forecast", asked.visit)
    job = job if job and keywords and job.spec.keywords == _when_its_turn_comes(keywords, busy) else None
    summary, imported = job and job.result, _imported(studio, asked)
    tabled = overriding({"datasets": (keywords or {}).get("datasets", ())})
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
        kept=[FIELDS[name].flag for name in KEPT if imported and name in imported.spec.keywords],
        overruled=[FIELDS[name].flag for name in values if name in tabled],
        is_busy=bool(busy),
    )


def _imported(studio: Studio, asked: Asked) -> Job | None:
    """The job that read the file which filled the form."""
    return next(
        (job for job in studio.jobs.all("import") if job.id == asked.query.get("imported") and job.result), None
    )


def _required(studio: Studio, form: Mapping[str, str]) -> dict[str, Any]:
    if not (keywords := _keywords(studio, form)):
        raise LatentsmithError("Choose a dataset and a model.")
    return keywords


def forecast(studio: Studio, asked: Asked) -> Reply:
    """Each page has its own, or two that are open would end each other's for ever."""
    keywords = _required(studio, _values(asked.query))
    for job in [job for job in studio.jobs.all("forecast") if job.spec.subject != asked.visit][:-FORECASTS]:
        studio.jobs.discard(job)
    studio.ask("forecast", "Checking", asked.visit, **_when_its_turn_comes(keywords, _busy_device(studio, keywords)))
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
    """What was chosen already, and not by an earlier file, takes the place of the file's: that may be elsewhere."""
    workspace, earlier = studio.workspace, _imported(studio, asked)
    if not (file := workspace.admit(asked.form.get("config", "").strip())).is_file():
        raise LatentsmithError(f"{file} is not a file. Choose the job's file, or give its path.")
    filled = {n: text for n, text in _filled(earlier).items() if n not in earlier.spec.keywords} if earlier else {}
    own = {name: text for name, text in asked.query.items() if text.replace("\r", "") != filled.get(name)}
    flags = read_form(TrainSettings, own, KEPT)
    flags["out"] = f"runs/{_free_name(studio, {'source': str(file.with_suffix(''))})}"
    TrainSettings.confined(flags, workspace.admit_setting)
    job = studio.ask("import", "Reading the file", config=str(file), **_places(workspace) | flags)
    job.wait(TORCH_SECONDS)
    return {"go": link("/new", **_filled(job), imported=job.id)}


def _filled(job: Job) -> dict[str, str]:
    """The fields that a file gives. A run is not named for a file that is only called config."""
    workspace, settings = job.spec.workspace, job.result["settings"]
    blank = dict.fromkeys([*_places(workspace), *["out"] * (Path(job.spec.keywords["config"]).stem == "config")])
    return as_form(settings | blank | {"source": settings.get("source") and workspace.shown(settings["source"])})


ROUTES = [
    page("/new", new_run),
    action("/new/forecast", forecast),
    action("/new/start", start),
    action("/new/import", import_file),
    upload("/new/file", JOB_FILES, "is not a job's file", lambda name: not re.search(NAMED_BY_A_JOB, name)),
]
