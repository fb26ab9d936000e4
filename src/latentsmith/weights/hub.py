"""Models on the Hugging Face Hub, downloaded one file at a time as stages need them."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm  # type: ignore[attr-defined]
from rich.filesize import decimal

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.files.paths import check_room
from latentsmith.quiet import quietly
from latentsmith.weights.repository import NOTED_BYTES, Download, Folder, Licence, Repository

TIMEOUT_SECONDS = 15
# A small file that every pipeline, or every standalone network, has.
ANCHORS = ("model_index.json", "modular_model_index.json", "config.json", "transformer/config.json")


def open_hub(
    name: str, downloads: Path | None = None, anchors: tuple[str, ...] = ANCHORS, licence: Licence | None = None
) -> Repository:
    """Open `owner/model` or `owner/model@revision`. With no connection, use what was downloaded before.

    It is found again by the first of `anchors` that it has, once that has been downloaded. Its `licence` is told
    before anything of it is first downloaded, and before any weights are.
    """
    repo, _, revision = name.partition("@")
    try:
        with quietly():
            info = hub.model_info(repo, revision=revision or None, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        for anchor in anchors:
            if isinstance(path := hub.try_to_load_from_cache(repo, anchor, downloads, revision or None), str):
                if not hub.is_offline_mode():
                    note(f"The Hub gave no answer for {repo}; using the copy downloaded earlier.")
                return _HubSnapshot(Path(path).parents[anchor.count("/")], name)
        raise _explain(repo, error) from error
    return _HubRepo(name, info, downloads, anchors, licence)


class _HubRepo(Repository):
    """One commit of a repo on the Hub."""

    def __init__(
        self, name: str, info: hub.ModelInfo, downloads: Path | None, anchors: tuple[str, ...], licence: Licence | None
    ) -> None:
        self.name, self._commit, self._downloads, self._untold = name, info.sha, downloads, licence
        self._repo, _, self._revision = name.partition("@")
        self._digests = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        self.files = frozenset(self._digests)
        self._anchor = next((anchor for anchor in anchors if anchor in self._digests), None)
        if self._anchor and self._anchor in ANCHORS:
            self.fetch(self._anchor)

    def _carry_over(self, snapshot: Path) -> None:
        """After a new commit, link what was downloaded and is unchanged, so that it is still found offline."""
        older = [folder for folder in snapshot.parent.iterdir() if folder != snapshot]
        for file, digest in self._digests.items():
            is_dropped = not (snapshot / file).exists() and any((folder / file).exists() for folder in older)
            if is_dropped and (digest is None or (snapshot.parents[1] / "blobs" / digest).exists()):
                self.fetch(file)

    def fetch(self, file: str) -> Path:
        if file != self._anchor:
            return self._download(file, self._commit)
        # Fetching one file by branch records the branch's commit, which is how it is found again offline.
        path, self._anchor = self._download(file, self._revision or None), None
        self._carry_over(path.parents[file.count("/")])
        return path

    def size(self, file: str) -> int:
        return self._sizes[file]

    def to_download(self, file: str) -> Download:
        folder = self._downloads or Path(constants.HF_HUB_CACHE)
        blobs = folder / repo_folder_name(repo_id=self._repo, repo_type="model") / "blobs"
        is_linked = isinstance(hub.try_to_load_from_cache(self._repo, file, folder, self._commit), str)
        is_here = is_linked or ((digest := self._digests[file]) is not None and (blobs / digest).exists())
        return Download() if is_here else Download(self.size(file), folder)

    def read_start(self, file: str, count: int) -> bytes:
        url = hub.hf_hub_url(self._repo, file, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        start = bytearray()
        try:
            with quietly(), hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
                hf_raise_for_status(response)
                for chunk in response.iter_bytes():
                    start += chunk
                    if len(start) >= count:  # A mirror may ignore the range.
                        break
        except Exception as error:
            raise _explain(self._repo, error) from error
        return bytes(start[:count])

    def knows_digest(self, file: str) -> bool:
        return bool(self._digests[file]) or super().knows_digest(file)

    def digest(self, file: str) -> str:
        return self._digests.get(file) or super().digest(file)

    def _download(self, file: str, revision: str | None) -> Path:
        """Only a long download shows the client's progress bar, and what it has to say of retries."""
        size, folder = self.to_download(file)
        if size and self._untold and (file in ANCHORS or self._digests[file]):
            note(self._untold.words(self._repo))
            self._untold = None
        if is_long := size > NOTED_BYTES:
            note(f"Downloading {self._repo}/{file} ({decimal(size)})")
        if folder is not None:
            check_room(folder / file, size, f"{self._repo}/{file}", "HF_HOME chooses where downloads go.")
        download: Any = partial(hub.hf_hub_download, tqdm_class=None if is_long else partial(tqdm, disable=True))
        try:
            with nullcontext() if is_long else quietly():
                return Path(download(self._repo, file, revision=revision, cache_dir=self._downloads))
        except Exception as error:
            raise _explain(self._repo, error) from error


class _HubSnapshot(Folder):
    patterns = ("**/*",)

    def missing(self, what: str) -> LatentsmithError:
        return LatentsmithError(
            f"The {what} of {self.name} has not been downloaded, and the Hub cannot be reached. "
            "Check the connection and HF_HUB_OFFLINE, then run the command again."
        )


def _explain(repo: str, error: Exception) -> LatentsmithError:
    login = "run `hf auth login` or set HF_TOKEN"
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        message = f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then {login}."
    elif isinstance(error, errors.RevisionNotFoundError):
        message = f"{repo} has no such revision. Check what follows the @."
    elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        message = (
            f"{repo} is not a folder here, and the Hub does not offer it to you. Check the name. "
            f"If the model is private or gated, get access at https://huggingface.co/{repo}, then {login}."
        )
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        message = f"Cannot download {repo}: {error.strerror}. HF_HOME chooses where downloads go."
    else:
        message = (
            f"{repo} is not a folder here, and the Hub cannot be reached ({type(error).__name__}). Check the "
            "connection and HF_HUB_OFFLINE, or download the model elsewhere with `hf download` and give its folder."
        )
    return LatentsmithError(message)
