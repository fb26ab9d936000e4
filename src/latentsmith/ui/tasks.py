"""What a job can do. These run in its process, so they may import torch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import latentsmith
from latentsmith.captioning.settings import CaptionSettings
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import listening, only_to
from latentsmith.events.types import NoteEvent
from latentsmith.training.config.config_files import read_settings
from latentsmith.training.config.earlier_runs import gather_run_settings
from latentsmith.ui.edits import Change, EditHistory
from latentsmith.ui.jobs import Job
from latentsmith.ui.listing import Listing

IMAGES = "images"  # In the folder of a job that samples.


def _call(function: str, job: Job) -> Any:
    return getattr(latentsmith, function)(**job.spec.keywords)


def _on_datasets(function: str, job: Job) -> Any:
    """Only a pass over a dataset shows whether a link or a table leads out of the workspace."""
    with only_to():
        for table in gather_run_settings(job.spec.keywords, None, needs=()).all_datasets:
            Listing(job.spec.workspace, str(table.source), table)
    return _call(function, job)


def _caption(job: Job) -> Any:
    """What it writes can be undone, as any edit can, even if it is stopped."""
    from latentsmith.captioning.caption import write_captions

    settings = CaptionSettings.given(**job.spec.keywords)
    reading = Preprocessing.given(**settings.model_dump(include={"caption_extension", "references", "masks"}))
    Listing(job.spec.workspace, settings.source, reading)
    written: dict[Path, bytes] = {}
    try:
        return write_captions(settings, written) | {"captions": None}
    finally:
        changes = [Change(path, None, data) for path, data in written.items()]
        EditHistory(job.spec.workspace, Path(job.spec.subject)).record(f"captioning {len(changes):,} by model", changes)


def _sample(job: Job) -> None:
    latentsmith.sample(**job.spec.keywords, out=job.path / IMAGES)


def _import(job: Job) -> dict[str, Any]:
    flags, said = dict(job.spec.keywords), list[Any]()
    with listening(said.append):
        settings = read_settings(flags, flags.pop("config"), job.spec.workspace.admit_setting)
    notes = [event.message for event in said if isinstance(event, NoteEvent)]
    return {"settings": settings.model_dump(mode="json", exclude_unset=True, exclude_none=True), "notes": notes}


def _describe(job: Job) -> dict[str, Any]:
    """All that a page needs to know and only torch can tell."""
    from latentsmith.captioning.network import ALIASES
    from latentsmith.compute.hardware import describe_machine
    from latentsmith.lora.registry import KINDS
    from latentsmith.models.comfy_folder import open_comfy_folder
    from latentsmith.models.registry import FAMILIES

    models = {
        alias: family.licences[alias].words(repo) if alias in family.licences else ""
        for family in FAMILIES
        for alias, repo in family.aliases.items()
    }
    comfy: dict[str, Any] = {"models": [], "loras": None, "problem": None}
    try:
        if folder := open_comfy_folder(job.spec.workspace.models_dir or ""):
            comfy |= {"models": list(map(str, folder.models())), "loras": str(folder.loras())}
    except LatentsmithError as error:
        comfy["problem"] = str(error)
    known = {"models": models, "comfy": comfy, "captioners": list(ALIASES), "adapters": list(KINDS)}
    return dict(describe_machine()) | known


def _store(job: Job) -> dict[str, Any]:
    """Its size and what a clean-up would free, after one if it is asked for."""
    from latentsmith.store import garbage, upkeep

    if store := job.spec.workspace.store:
        store.mkdir(parents=True, exist_ok=True)
    freed = garbage.gc(store, **job.spec.keywords)["bytes"] if job.spec.keywords else None
    unused = {name: garbage.gc(store, runs_only=name == "by_runs")["bytes"] for name in ("at_all", "by_runs")}
    return {"status": upkeep.status(store), "unused": unused, "freed": freed}


TASKS: dict[str, Callable[[Job], Any]] = {
    "train": partial(_on_datasets, "train"),
    "check": partial(_on_datasets, "check"),
    "forecast": partial(_on_datasets, "check"),
    "caption": _caption,
    "sample": _sample,
    "import": _import,
    "describe": _describe,
    "store": _store,
    **{name: partial(_call, name) for name in ("export", "publish", "doctor")},
}
