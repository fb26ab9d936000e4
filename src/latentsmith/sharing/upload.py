"""Putting files into a repository on the Hub, without losing or exposing anything that is there."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple, TypedDict

import huggingface_hub as hub
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils.tqdm import disable_progress_bars

from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import check_stop, note, stage
from latentsmith.quiet import quietly
from latentsmith.sharing.card import CARD
from latentsmith.weights.hub import TIMEOUT_SECONDS
from latentsmith.weights.repository import NOTED_BYTES

README = "README.md"
LOGIN = "Run `hf auth login` with a token that may write, or set HF_TOKEN to one."


class PublishSummary(TypedDict):
    """`files` has the size of each. `uploaded` names those that were sent. A dry run has no `url` or `commit`.

    A Space has no `step`. `weights_repo` is where its weights are, if they have a repository of their own.
    """

    repo: str
    url: str | None
    private: bool
    step: int | None
    weights_repo: str | None
    files: dict[str, int]
    uploaded: list[str]
    commit: str | None
    card: str


class Uploaded(NamedTuple):
    url: str
    commit: str
    files: list[str]  # Those that were new, or had changed.


class Repo:
    """A model's repository or a static Space, as it was when it was opened. It is made if need be.

    Who can see one that exists is never changed, since its other files and its history would go with it.
    """

    def __init__(self, name: str, is_public: bool, scratch: Path, is_space: bool = False) -> None:
        if not (token := hub.get_token()):
            raise LatentsmithError(f"Publishing needs a Hugging Face token. {LOGIN}")
        self._api, self._name, self._scratch = hub.HfApi(token=token), name, scratch
        self._type, sdk = ("space", "static") if is_space else ("model", None)
        self.url = url = f"{self._api.endpoint}/{'spaces/' * is_space}{name}"
        with _explained(url):
            self._api.create_repo(name, private=not is_public, exist_ok=True, repo_type=self._type, space_sdk=sdk)
            info = self._api.repo_info(name, repo_type=self._type, files_metadata=True, timeout=TIMEOUT_SECONDS)
        if not info.private and not is_public:
            raise LatentsmithError(
                f"{url} is public, so anyone would see the {'model' if is_space else 'LoRA'}, and nothing was "
                "uploaded. Give --public if you mean that, or choose another --to."
            )
        if info.private and is_public:
            raise LatentsmithError(
                f"{url} is private, and --public would also show all that it has ever held, so nothing was uploaded. "
                f"Make it public at {url}/settings, or leave out --public."
            )
        self.files = {each.rfilename: each for each in getattr(info, "siblings", None) or ()}
        self.head, self.sdk = info.sha or "", getattr(info, "sdk", None)

    def changed(self, files: Mapping[str, Path]) -> dict[str, Path]:
        return {n: path for n, path in files.items() if n not in self.files or not _is_same(self.files[n], path)}

    def download(self, name: str) -> Path:
        with _explained(self.url):
            folder = self._scratch / "theirs"
            found = self._api.hf_hub_download(
                self._name, name, repo_type=self._type, revision=self.head, local_dir=folder
            )
        return Path(str(found))

    def commit_titles(self) -> list[str]:
        with _explained(self.url):
            return [each.title for each in self._api.list_repo_commits(self._name, repo_type=self._type)]

    def refuse_to_replace(self, names: Sequence[str]) -> None:
        if names:
            raise LatentsmithError(
                f"{self.url} has other files under the same names, and nothing was uploaded: {some(names)}. "
                "Give --force to replace them, or choose another --to."
            )

    def spare_edited_card(self, changed: dict[str, Path]) -> None:
        if README in changed and README in self.files and CARD.objection(self.download(README)):
            note(f"The card at {self.url} is not as latentsmith wrote it, so it stays. --force replaces it.")
            del changed[README]

    def commit(self, message: str, files: Mapping[str, Path], deleted: Sequence[str] = ()) -> None:
        """It fails if anyone else has committed meanwhile."""
        if not files and not deleted:
            return
        check_stop()
        operations: list[hub.CommitOperation] = [hub.CommitOperationAdd(name, path) for name, path in files.items()]
        operations += map(hub.CommitOperationDelete, deleted)
        is_long = sum(path.stat().st_size for path in files.values()) > NOTED_BYTES  # Then the client shows progress.
        with nullcontext() if is_long else disable_progress_bars(), stage("Uploading"), _explained(self.url):
            self.head = self._api.create_commit(
                self._name, operations, commit_message=message, repo_type=self._type, parent_commit=self.head
            ).oid


def upload(name: str, files: Mapping[str, Path], message: str, is_public: bool, force: bool, scratch: Path) -> Uploaded:
    """To a model's repository, in one commit."""
    repo = Repo(name, is_public, scratch)
    changed = repo.changed(files)
    if not force:
        repo.refuse_to_replace([each for each in changed if each in repo.files and each != README])
        repo.spare_edited_card(changed)
    repo.commit(message, changed)
    return Uploaded(repo.url, repo.head, list(changed))


def _is_same(theirs: RepoSibling, path: Path) -> bool:
    """The Hub names a large file by its SHA-256, and a small one as Git does."""
    digest = hashlib.sha256() if theirs.lfs else hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == (
            theirs.lfs.sha256 if theirs.lfs else theirs.blob_id
        )


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", None)
        said = getattr(error, "server_message", None) or str(error) or type(error).__name__
        if "/spaces/" in url and "storage limit" in said.lower():
            advice = "A Space's earlier versions count too. Put the weights elsewhere, with --public --weights-to."
        elif status in (401, 403, 404):
            advice = f"Check that --to begins with your name or your organisation's. {LOGIN}"
        elif status == 400:
            advice = "Check --to, --license and --base-model."
        else:
            advice = "Check the connection and HF_HUB_OFFLINE, and run the command again."
        raise LatentsmithError(f"Cannot publish to {url}: {' '.join(said.split()).rstrip('.')}. {advice}") from error
