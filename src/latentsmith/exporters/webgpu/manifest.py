"""The file that says what an export holds. The runtime reads it as `Manifest` of site/runtime/types.d.ts."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from latentsmith.errors import LatentsmithError, explain_os_errors

FORMAT = 1
MANIFEST, VERIFICATION, WEIGHTS, PROGRAMS = "manifest.json", "verification.json", "weights", "programs"
SITE = Path(__file__).parent / "site"
Manifest = dict[str, Any]


def is_export(folder: Path) -> bool:
    """Whether it is, or was, an export: a damaged one should be reported as that."""
    return (folder / "latentsmith.js").is_file()


def holds_only_an_export(folder: Path) -> bool:
    """Whether replacing it would lose nothing of the user's, such as a page that they have edited."""
    return is_export(folder) and _checksums(folder).items() <= read_manifest(folder)["files"].items()


def _checksums(folder: Path) -> dict[str, str]:
    """Of all but the weights, whose names are their checksums."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    unlisted = rf"{MANIFEST}|{VERIFICATION}|{WEIGHTS}/[0-9a-f]{{64}}\.bin|(.*/)?\.DS_Store"
    return {
        n: xxhash.xxh3_64_hexdigest((folder / n).read_bytes()) for n in sorted(names) if not re.fullmatch(unlisted, n)
    }


def write_manifest(folder: Path, fields: Manifest) -> None:
    manifest = {"format": FORMAT, "target": "webgpu", "files": _checksums(folder)} | fields
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not is_export(folder):
        raise LatentsmithError(f"{folder} is not a WebGPU export. Make one with `latentsmith export --to webgpu`.")
    try:
        with explain_os_errors(f"read {path}"):
            manifest: Manifest = json.loads(path.read_bytes())
        if (found := manifest["format"]) > FORMAT:
            raise LatentsmithError(f"{path} has format {found}, and this latentsmith reads {FORMAT}. Upgrade it.")
        operations(manifest)
        manifest["files"] = dict(manifest["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise LatentsmithError(f"{path} is damaged. Remove {folder}, and export the model again.") from error
    return manifest


def operations(manifest: Manifest) -> int:
    """In one run of every stage."""
    stages = [*manifest["encoders"], *(size[name] for size in manifest["sizes"] for name in ("denoiser", "decoder"))]
    return sum(int(stage["cost"]) for stage in stages)
