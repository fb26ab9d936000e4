"""What the exports that are folders have in common: a manifest with a format number, and a verdict on their check."""

import json
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel

from latentsmith.errors import LatentsmithError, explain_os_errors

MAX_MANIFEST_BYTES = 16 * 2**20  # A real one has some tens of kilobytes.
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # What file managers leave in a folder that is only looked at.
Verdict = dict[str, Any]  # `verified`; `faults` if the check ran and failed; `reason` if it did not run.
Schema = TypeVar("Schema", bound=BaseModel)


def _inside(name: str) -> str:
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"{name} is outside the export")
    return name


Name = Annotated[str, AfterValidator(_inside)]  # Of a file, from the export's folder.


def parse_manifest(path: Path, schema: type[Schema], newest: int) -> Schema:
    """The format is looked at first, since a newer one need not fit the schema."""
    with explain_os_errors(f"read {path}"), path.open("rb") as stream:
        data = stream.read(MAX_MANIFEST_BYTES)
    try:
        if (found := json.loads(data)["format"]) > newest:
            raise LatentsmithError(f"{path} has format {found}, and this latentsmith reads {newest}. Upgrade it.")
        return schema.model_validate_json(data)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LatentsmithError(f"{path} is damaged. Copy the export again, or export to a new folder.") from error


def not_verified(reason: str) -> Verdict:
    return {"verified": False, "reason": reason, "faults": [], "stages": []}


def failed(fault: str) -> Verdict:
    return {"verified": False, "reason": None, "faults": [fault], "stages": []}
