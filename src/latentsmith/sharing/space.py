"""`publish` of a WebGPU export: a static Space, which the Hub serves as it is."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import hf_hub_url
from rich.filesize import decimal

from latentsmith.errors import LatentsmithError, explain_os_errors, some
from latentsmith.events.jobs import note
from latentsmith.exporters.common.manifests import parse_manifest
from latentsmith.exporters.webgpu.folder import MANIFEST_FILE, damage
from latentsmith.exporters.webgpu.manifest import FORMAT, MANIFEST, WEIGHTS, WebManifest, read_manifest, text_digest
from latentsmith.exporters.webgpu.page import INDEX
from latentsmith.files.ownership import files_in
from latentsmith.sharing.card import CARD, write_space_card
from latentsmith.sharing.settings import PublishSettings
from latentsmith.sharing.upload import README, PublishSummary, Repo

SPACE_BYTES = 10**9  # The Hub refuses more large files than this in a Space, though not in a model's repository.
COMMIT_FILES = 50  # Its documentation advises fewer than 100.
WEIGHTS_MESSAGE = "Add weights for the page"
PLACEHOLDER = b"Welcome to your static Space!"  # In the page that the Hub gives a new Space.


def publish_space(folder: Path, settings: PublishSettings) -> PublishSummary:
    """The weights go first, and are named by their contents. So the page changes in one commit, or not at all."""
    if settings.lora or settings.no_previews:
        raise LatentsmithError(f"--lora and --no-previews are for a run, and {folder} is an export. Leave them out.")
    manifest = read_manifest(folder)
    if fault := damage(folder, manifest):
        raise LatentsmithError(f"{folder} is not a whole export. {fault}")
    if others := sorted({*files_in(folder)} - {*manifest.paths}):
        note(f"Not part of the export, and not uploaded: {some(others)}. `hf upload --repo-type space` adds files.")
    weights_repo = _weights_repo(manifest, settings)
    weights = {name: folder / name for name in manifest.shards if weights_repo or _is_beside(manifest)}
    if not weights:
        note(f"The page takes its weights from {manifest.weights_url}, so they are not uploaded.")
    with tempfile.TemporaryDirectory(prefix="latentsmith-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        page = {each: folder / each for each in manifest.files} | {each: scratch / each for each in (MANIFEST, README)}
        with explain_os_errors(f"write to {scratch}"):
            _write_manifest(page[MANIFEST], folder, manifest, weights_repo)
            CARD.write(page[README], write_space_card(manifest, settings.base_model, settings.license))
        summary = PublishSummary(
            repo=settings.to,
            url=None,
            private=not settings.public,
            step=None,
            weights_repo=weights_repo,
            files={each: path.stat().st_size for each, path in (page | weights).items()},
            uploaded=[],
            commit=None,
            card=page[README].read_text("utf-8"),
        )
        if not settings.dry_run:
            space = Repo(settings.to, settings.public, scratch, is_space=True)
            changed, stale = _plan(space, page, {} if weights_repo else weights, settings.force)
            sent = _send_weights(Repo(weights_repo, True, scratch) if weights_repo else space, weights)
            space.commit("Publish the page", changed, stale)
            summary.update({"url": space.url, "commit": space.head, "uploaded": [*changed, *sent]})
    return summary


def _is_beside(manifest: WebManifest) -> bool:
    return manifest.weights_url == f"{WEIGHTS}/"


def _weights_repo(manifest: WebManifest, settings: PublishSettings) -> str | None:
    size = sum(shard.bytes for shard in manifest.shards.values())
    if not _is_beside(manifest):
        if settings.weights_to:
            raise LatentsmithError("The export was made with --weights-url, so leave out --weights-to.")
        if not manifest.weights_url.startswith(("https://", "//")):
            raise LatentsmithError(
                f"The page takes its weights from {manifest.weights_url}, which a Space cannot reach. "
                "Export it again with an https:// address for --weights-url, or with none."
            )
        return None
    repo = settings.weights_to or (f"{settings.to}-weights" if size > SPACE_BYTES else None)
    if repo and not settings.public:
        why = f"A Space holds {decimal(SPACE_BYTES)}, and the weights take {decimal(size)}. " * (size > SPACE_BYTES)
        raise LatentsmithError(
            f"{why}The weights would go to {repo}, which must be public for a page to read it. "
            f"Give --public, or {'export with fewer --bits' if why else 'leave out --weights-to'}."
        )
    return repo


def _write_manifest(path: Path, folder: Path, manifest: WebManifest, weights_repo: str | None) -> None:
    """With the digests of an edited page, so that it records what was uploaded."""
    fields = json.loads((folder / MANIFEST).read_bytes())
    fields.pop("seal", None)
    fields["files"] = {name: text_digest(folder / name) for name in manifest.files}
    if weights_repo:
        fields["weightsUrl"] = f"{hf_hub_url(weights_repo, WEIGHTS)}/"
    MANIFEST_FILE.write(path, json.dumps({"seal": MANIFEST_FILE.blank} | fields))


def _plan(
    space: Repo, page: Mapping[str, Path], weights: Mapping[str, Path], force: bool
) -> tuple[dict[str, Path], list[str]]:
    """The files of the page to send, and those to delete, which an earlier export had and nobody has changed."""
    changed, earlier = space.changed(page), _published(space)

    def is_ours(name: str) -> bool:
        if not earlier or name not in earlier.paths:
            return False
        return name not in earlier.files or text_digest(space.download(name)) == earlier.files[name]

    if not force and not _is_new(space):
        if space.sdk != "static":
            raise LatentsmithError(
                f"{space.url} is not a static Space, and nothing was uploaded. "
                "Give --force to make it one, or choose another --to."
            )
        space.refuse_to_replace([n for n in changed if n in space.files and n != README and not is_ours(n)])
        space.spare_edited_card(changed)
    return changed, [name for name in space.files if name not in page and name not in weights and is_ours(name)]


def _published(space: Repo) -> WebManifest | None:
    if MANIFEST not in space.files or MANIFEST_FILE.objection(path := space.download(MANIFEST)):
        return None
    try:
        return parse_manifest(path, WebManifest, FORMAT)
    except LatentsmithError:  # Another program's, or a later version's.
        return None


def _is_new(space: Repo) -> bool:
    """Whether it has only what the Hub starts one with, and the weights of an upload that was stopped."""
    if space.sdk != "static" or (INDEX in space.files and PLACEHOLDER not in space.download(INDEX).read_bytes()):
        return False
    return sum(title != WEIGHTS_MESSAGE for title in space.commit_titles()) <= 1


def _send_weights(repo: Repo, weights: Mapping[str, Path]) -> list[str]:
    names = list(repo.changed(weights))
    for start in range(0, len(names), COMMIT_FILES):
        repo.commit(WEIGHTS_MESSAGE, {name: weights[name] for name in names[start : start + COMMIT_FILES]})
    return names
