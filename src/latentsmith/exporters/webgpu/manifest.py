"""The file that says what an export holds. Its fields are those of `Manifest` in site/runtime/types.d.ts."""

import json
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, explain_os_errors

FORMAT = 1
MANIFEST, VERIFICATION, WEIGHTS, PROGRAMS = "manifest.json", "verification.json", "weights", "programs"
SITE = Path(__file__).parent / "site"
Manifest = dict[str, Any]


def is_export(folder: Path) -> bool:
    """Whether it is, or was, an export: a damaged one should be reported as that."""
    return (folder / "latentsmith.js").is_file()


def holds_only_an_export(folder: Path) -> bool:
    ours = {MANIFEST, VERIFICATION, WEIGHTS, PROGRAMS, *(path.name for path in SITE.iterdir())}
    return is_export(folder) and all(path.name in ours for path in folder.iterdir())


def write_manifest(folder: Path, fields: Manifest) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "target": "webgpu"} | fields), encoding="utf-8")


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
    except (ValueError, KeyError, TypeError) as error:
        raise LatentsmithError(f"{path} is damaged. Export the model again.") from error
    return manifest


def operations(manifest: Manifest) -> int:
    """In one run of every stage."""
    stages = [*manifest["encoders"], *(size[name] for size in manifest["sizes"] for name in ("denoiser", "decoder"))]
    return sum(int(stage["cost"]) for stage in stages)
