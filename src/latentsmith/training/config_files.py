"""Gathering training's settings from keywords and a file."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from latentsmith.errors import LatentsmithError, did_you_mean, explain_os_errors
from latentsmith.runtime.files import PathLike, is_url
from latentsmith.runtime.runs import FORMAT
from latentsmith.runtime.text import decode_text
from latentsmith.training.settings import TrainSettings

MAX_FILE_BYTES = 10**6


def gather_settings(given: Mapping[str, Any], config: PathLike | None) -> TrainSettings:
    """Keywords and flags, over the TOML file, over the defaults."""
    from_file = _read_file(Path(config).expanduser()) if config is not None else {}
    explicit = {
        key: value for key, value in given.items() if value is not None or key not in TrainSettings.model_fields
    }
    try:
        settings = TrainSettings(**from_file | explicit)
    except ValidationError as error:
        faults = [_describe(fault, "" if fault["loc"][0] in explicit else f" in {config}") for fault in error.errors()]
        raise LatentsmithError(" ".join(faults)) from error
    for name, flag in (("source", "SOURCE"), ("model", "--model"), ("out", "--out")):
        if not getattr(settings, name):
            raise LatentsmithError(f"Training needs {flag}, or the key {name!r} in a --config file.")
    return settings


def _describe(fault: Mapping[str, Any], where: str) -> str:
    key = str(fault["loc"][0])
    if fault["type"] != "extra_forbidden":
        return f"{key} = {fault['input']!r}{where}: {fault['msg'].replace('Input', 'it')}."
    if isinstance(fault["input"], dict):
        return f"Unknown section [{key}]{where}: settings go at the top level."
    return f"Unknown setting {key!r}{where}.{did_you_mean(key, TrainSettings.model_fields)}"


def _read_file(path: Path) -> dict[str, Any]:
    with explain_os_errors(f"read {path}"), path.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise LatentsmithError(f"{path} is over 1 MB, which no settings file is.")
    try:
        table = tomllib.loads(decode_text(data))
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if b"\\" in data else ""
        raise LatentsmithError(f"{path} is not valid TOML: {error}.{hint}") from error
    except ValueError as error:
        raise LatentsmithError(f"{path} {error}.") from error
    if "format" in table and path.name == "config.toml":  # A run's own record, which goes on with that run.
        table.setdefault("out", ".")
    if table.pop("format", FORMAT) != FORMAT:
        raise LatentsmithError(f"{path} was written by a newer latentsmith. Upgrade to read it.")
    settings: dict[str, Any] = {}
    for spelling, value in table.items():
        key = spelling.lower().replace("-", "_")
        if key in settings:
            raise LatentsmithError(f"{path} sets {key} twice.")
        settings[key] = _beside(path, key, value)
    return settings


def _beside(file: Path, key: str, value: Any) -> Any:
    """Paths in a file are relative to the file. A model may be an alias or a Hub id instead."""
    if (
        key not in ("source", "out", "store", "model", "vae")
        or not isinstance(value, str)
        or not value
        or is_url(value)
    ):
        return value
    path = os.path.join(file.parent, os.path.expanduser(value))
    return value if key in ("model", "vae") and not os.path.exists(path) else path
