"""Gathering training's settings from keywords and a file: our own, or another trainer's."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from latentsmith.data.paths import corrected_path, refuse_windows_path
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.files.paths import PathLike, is_url
from latentsmith.files.run_folder import FORMAT
from latentsmith.files.versions import refuse_newer
from latentsmith.settings import Admit, complaint
from latentsmith.synonyms import suggest_setting
from latentsmith.training.config.documents import Document, read_document
from latentsmith.training.config.importers import ai_toolkit, kohya, kohya_arguments
from latentsmith.training.config.importers.first_release import as_begun
from latentsmith.training.config.importers.tables import ImportContext
from latentsmith.training.config.settings import (
    IN_EPOCHS,
    NOT_FOR_REGULARISATION,
    OPTIMIZERS,
    DatasetSettings,
    PreviewPrompt,
    SourceSettings,
    TrainSettings,
)

PATHS = (
    *("source", "metadata_file", "references", "masks", "regularisation", "preview_reference"),
    *("out", "store", "init_lora", "from_run", "model_yaml", "models_dir"),
)
PATHS_OR_NAMES = ("model", "vae", "text_encoder", "training_adapter", "preview_model")  # Or aliases, or Hub ids.
BESIDE_SOURCE = ("metadata_file", "references", "masks")
TABLES: dict[str, type[BaseModel]] = {"datasets": DatasetSettings, "previews": PreviewPrompt}
PREVIEW_FLAGS = {"preview_steps": "steps", "preview_reference": "references"}
OUTPUTS = ("out", "store", "from_run")
NAMED_FAULTS = 10
# A file's settings that go with one value of another. A flag that gives it another value takes them away.
ONLY_WITH = {
    ("convolutions", True): ("conv_rank", "conv_alpha"),
    ("adapter", "lokr"): ("lokr_factor",),
    ("lr_schedule", "cosine-restarts"): ("lr_cycles",),
    ("preserve", True): ("preserve_class", "preserve_prompt", "preserve_weight"),
}


def gather_settings(
    given: Mapping[str, Any], config: PathLike | None, needs: Sequence[str] = ("model", "out")
) -> TrainSettings:
    """`needs` are the settings that must be given, besides the images."""
    check_complete(settings := read_settings(given, config), needs)
    return settings


def read_settings(given: Mapping[str, Any], config: PathLike | None, admit: Admit | None = None) -> TrainSettings:
    """Keywords and flags, over the file, over the defaults. Notes the imported keys that are not honoured.

    With `admit`, the file is a stranger's: it reaches no other places, and no environment variable.
    """
    flags = {key: value for key, value in given.items() if value is not None or key not in TrainSettings.model_fields}
    from_file: dict[str, Any] = {}
    if config is not None:
        path = Path(config).expanduser()
        document = read_document(path)
        if from_file := _translate(path, document, flags, admit):
            flags.pop("source", None)  # It has taken a dataset's place.
        else:
            from_file = _own_settings(path, document, flags)
    try:
        settings = TrainSettings.model_validate(_override(from_file, flags), context=admit)
    except ValidationError as error:
        faults = error.errors()[:NAMED_FAULTS]
        said = (_describe(fault, "" if fault["loc"][0] in flags else f" in {config}") for fault in faults)
        raise LatentsmithError(" ".join(said)) from error
    if settings.optimizer not in OPTIMIZERS and "optimizer" not in flags:
        raise LatentsmithError(
            f"{config} names the optimizer {settings.optimizer[:100]!r}. Importing it would run its code, which a file "
            "may not ask for. If you trust it, give it with --optimizer on the command line, or as a keyword."
        )
    return settings


def _translate(path: Path, document: Document, flags: Mapping[str, Any], admit: Admit | None) -> dict[str, Any]:
    """Our settings for another program's file. There are none if it is not one."""
    importer = next((each for each in (ai_toolkit, kohya_arguments) if each.recognise(document)), kohya)
    if not (program := importer.recognise(document)):
        return {}
    context = ImportContext(path, program, flags, admit=admit)
    settings = _without_none(importer.translate(context, document))
    if os.environ.get("RANK", "0") in ("", "0"):
        note(context.report())
    if isinstance(out := flags.get("out") or settings.get("out"), str | os.PathLike):
        settings = as_begun(settings, out)
    datasets = settings["datasets"]
    if flags.get("source") and all(table.get("is_regularisation") for table in datasets):
        settings["source"] = flags["source"]
    elif len(datasets) == 1 and not datasets[0].get("is_regularisation") and datasets[0].get("weight", 1) == 1:
        only = settings.pop("datasets")[0]
        settings |= {key: value for key, value in only.items() if key in SourceSettings.model_fields}
    return settings


def _without_none(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: [_without_none(each) for each in value] if key in TABLES else value
        for key, value in table.items()
        if value is not None
    }


def _override(from_file: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag also overrides what the file's tables set for themselves, and what it gives in epochs or steps."""
    other_units = {name for pair in IN_EPOCHS.items() if flags.keys() & pair for name in pair}
    named = str(from_file.get("optimizer", "adamw")).lower()
    idle = {"optimizer_args"} if str(flags.get("optimizer", named)).lower() != named else set()
    idle |= {name for (flag, on), names in ONLY_WITH.items() if flags.get(flag, on) != on for name in names}
    settings = _without(from_file, other_units | idle) | dict(flags)
    if "datasets" in from_file and "datasets" not in flags:
        shared = {key for key in flags if key in SourceSettings.model_fields} - {"source", *BESIDE_SOURCE}
        # With no source for them to go with, --references and --masks are for the file's datasets.
        moved = {key: settings.pop(key) for key in BESIDE_SOURCE if key in flags and not settings.get("source")}
        settings["datasets"] = [
            _without(table, shared - set(NOT_FOR_REGULARISATION))
            if table.get("is_regularisation")
            else _without(table, shared) | moved
            for table in from_file["datasets"]
        ]
    if "previews" in from_file and "previews" not in flags:
        replaced = {key for flag, key in PREVIEW_FLAGS.items() if flag in flags}
        if "preview_model" in flags and "preview_model" not in from_file:  # They were meant for the trained model.
            replaced |= {"steps", "guidance"}
        settings["previews"] = [_without(table, replaced) for table in from_file["previews"]]
    return settings


def overriding(from_file: Mapping[str, Any]) -> set[str]:
    """The settings whose flags would take the place of something in these tables."""
    own = {key for table in from_file.get("datasets", ()) for key in table} - {"source", *BESIDE_SOURCE}
    return own | ({*PREVIEW_FLAGS, "preview_model"} if from_file.get("previews") else set())


def _without(table: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def check_complete(settings: TrainSettings, needs: Sequence[str]) -> None:
    for number, table in enumerate(settings.datasets, 1):
        if not table.source:
            raise LatentsmithError(f"[[datasets]] table {number} needs a source: its folder, table, tar or URL.")
    if not settings.source and all(table.is_regularisation for table in settings.datasets):
        others = " Regularisation images are not enough." if settings.datasets else ""
        raise LatentsmithError(f"Training needs SOURCE, or the key 'source' or a dataset in a --config file.{others}")
    for key in BESIDE_SOURCE:
        if getattr(settings, key) and not settings.source:
            raise LatentsmithError(f"{key} goes with a source, and there is none. Move it into a [[datasets]] table.")
    for name in needs:
        if not getattr(settings, name):
            raise LatentsmithError(f"Training needs --{name}, or the key {name!r} in a --config file.")


def _describe(fault: Mapping[str, Any], where: str) -> str:
    location, fields = list(fault["loc"]), TrainSettings.model_fields
    is_nested = location[0] in TABLES and len(location) > 2
    if is_nested:
        where, fields = f" in [[{location[0]}]] table {location[1] + 1}{where}", TABLES[location[0]].model_fields
    key = str(location[2 if is_nested else 0])
    if fault["type"] == "missing":
        return f"{key} is missing{where}."
    if fault["type"] != "extra_forbidden":
        return f"{key} = {reprlib.repr(fault['input'])}{where}: {complaint(fault)}."
    if is_nested and key in TrainSettings.model_fields:
        return f"{key}{where} is a setting of the whole run. Move it to the top, above the first table."
    if isinstance(fault["input"], dict) and not is_nested:
        return f"Unknown section [{key}]{where}: settings go at the top level."
    return f"Unknown setting {key!r}{where}.{suggest_setting(key, fields)}"


def _own_settings(path: Path, document: Document, flags: Mapping[str, Any]) -> dict[str, Any]:
    if "format" in document and path.name == "config.toml":  # A run's own record, which goes on with that run.
        document.setdefault("out", ".")
    refuse_newer(path, document.pop("format", FORMAT), FORMAT)
    for key in flags.keys() & {*PATHS, *PATHS_OR_NAMES}:  # The file's may be another machine's.
        document.pop(key, None)
    settings = _own_table(path, document)
    for name in TABLES.keys() & settings.keys():
        if not isinstance(settings[name], list) or not all(isinstance(table, Document) for table in settings[name]):
            raise LatentsmithError(f"In {path}, {name} must be tables, each headed [[{name}]] with double brackets.")
        settings[name] = [_own_table(path, table) for table in settings[name]]
    return settings


def _own_table(path: Path, table: Document) -> dict[str, Any]:
    if table.repeated:
        raise LatentsmithError(f"{path} sets {table.repeated[0]} twice.")
    return {key: _beside(path, key, value) for key, value in table.items() if value is not None}


def _beside(file: Path, key: str, value: Any) -> Any:
    """Paths in our own file are relative to the file."""
    if key not in PATHS + PATHS_OR_NAMES:
        return value
    if isinstance(value, list):
        return [_beside(file, key, each) for each in value]
    if not isinstance(value, str) or not value or is_url(value):
        return value
    refuse_windows_path(value, f", the {key} in {file},")
    path = os.path.join(file.parent, os.path.expanduser(value))
    if not os.path.exists(path):
        path = os.path.join(file.parent, os.path.expanduser(value.replace("\\", os.sep)))
    path = corrected_path(path) if key in PATHS and key not in OUTPUTS else path
    return value if key in PATHS_OR_NAMES and not os.path.exists(path) else path
