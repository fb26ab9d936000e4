"""Whether a WebGPU export is whole and unchanged."""

from pathlib import Path

from latentsmith.errors import LatentsmithError, explain_os_errors, some
from latentsmith.exporters.common.integrity import REMEDY, changed_files, describe_damage, file_hasher
from latentsmith.exporters.webgpu.manifest import (
    MANIFEST,
    VERIFICATION,
    WEIGHTS,
    WebManifest,
    read_manifest,
    text_digest,
)
from latentsmith.exporters.webgpu.packing import site_files
from latentsmith.exporters.webgpu.page import INDEX, index_html, is_page_file
from latentsmith.files.memo import known_or
from latentsmith.files.ownership import FileOutput, FolderOutput, changes_in
from latentsmith.files.unsealed import is_json

MANIFEST_FILE = FileOutput("manifest", "", "webgpu", lambda path: is_json(path, indent=None))
VERDICT_FILE = FileOutput("verdict", "", "verdict", is_json)


def has_own_weights(folder: Path, manifest: WebManifest) -> bool:
    """An export with --weights-url may have had them moved there."""
    return manifest.weights_url == f"{WEIGHTS}/" or any(folder.glob(f"{WEIGHTS}/*.bin"))


def incompleteness(folder: Path, manifest: WebManifest) -> str | None:
    """What an unfinished copy or download has left out. No weights are read."""
    shards = manifest.shards if has_own_weights(folder, manifest) else {}
    with explain_os_errors(f"read {folder}"):
        if missing := [name for name in (*manifest.files, *shards) if not (folder / name).is_file()]:
            return f"It lacks {some(missing, 3)}. {REMEDY}"
        cut = [name for name, shard in shards.items() if (folder / name).stat().st_size != shard.bytes]
        cut += [name for name in edited(folder, manifest) if _is_cut_short(folder, name, manifest)]
    return describe_damage(cut, "cut short, or of the wrong size")


def damage(folder: Path, manifest: WebManifest) -> str | None:
    """Also reads every file."""
    shards = manifest.shards if has_own_weights(folder, manifest) else {}
    return incompleteness(folder, manifest) or describe_damage(
        [name for name in edited(folder, manifest) if not is_page_file(name)]
        + changed_files(folder, {name: shard.sha256 for name, shard in shards.items()}, file_hasher("sha256"))
    )


def edited(folder: Path, manifest: WebManifest) -> list[str]:
    return [name for name in changed_files(folder, manifest.files, text_digest) if (folder / name).is_file()]


def _changes(folder: Path) -> list[str] | None:
    """What replacing it would lose of the user's, such as a page that they have edited."""
    try:
        manifest = read_manifest(folder)
    except LatentsmithError:
        return None
    shards, sha256 = manifest.shards, file_hasher("sha256")

    def is_ours(name: str) -> bool:
        path = folder / name
        if name in (MANIFEST, VERIFICATION):
            return not (MANIFEST_FILE if name == MANIFEST else VERDICT_FILE).objection(path)
        if name in shards:
            return not path.stat().st_size or known_or("shard", path, lambda: sha256(path)) == shards[name].sha256
        return name in manifest.files and (
            text_digest(path) == manifest.files[name] or _is_cut_short(folder, name, manifest)
        )

    return changes_in(folder, is_ours, [VERIFICATION])


SITE_FOLDER = FolderOutput("export of this kind", "--out", _changes)


def _is_cut_short(folder: Path, name: str, manifest: WebManifest) -> bool:
    """Truncation differs from an edit in leaving the start of the file that an export is given today."""
    original = index_html(manifest.name) if name == INDEX else site_files().get(name, b"")
    size = (folder / name).stat().st_size
    return not size or (size < len(original) and original.startswith((folder / name).read_bytes()))
