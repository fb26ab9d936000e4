"""The folders that the server was given, outside which it reads and writes nothing for a page."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from latentsmith.data.paths import corrected_path, refuse_windows_path
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.files.paths import WEIGHT_SUFFIXES, absolute, is_url, local_path
from latentsmith.files.run_folder import RUN_CONTENTS, RUN_MARKER, RunFolder
from latentsmith.files.run_weights import run_of
from latentsmith.settings import MODELS_VARIABLE
from latentsmith.training.config.settings import ModelSettings
from latentsmith.ui.settings import UiSettings

STATE = ".latentsmith"
MODEL_PARTS = ("model", "vae", "text_encoder", "model_yaml")  # What is read of the model that a run names.


@dataclass(frozen=True)
class Workspace:
    """Each is a real path, with no link in it."""

    folder: Path
    allowed: tuple[Path, ...] = ()
    models_dir: Path | None = None
    store: Path | None = None

    @classmethod
    def of(cls, settings: UiSettings) -> Self:
        def existing(location: str, flag: str) -> Path:
            if not os.path.isdir(path := local_path(location, flag)):
                raise LatentsmithError(f"{flag} is {location}, which is not a folder. Check the path, or make it.")
            return path.resolve()

        models_dir = os.environ.get(MODELS_VARIABLE) if settings.models_dir is None else settings.models_dir
        if not os.access(folder := existing(settings.folder, "FOLDER"), os.W_OK):
            raise LatentsmithError(
                f"{folder} is read-only, and FOLDER is where runs are written. Name another, and give this to --allow."
            )
        return cls(
            folder,
            tuple(existing(each, "--allow") for each in settings.allow),
            existing(models_dir, "--models-dir") if models_dir else None,
            local_path(settings.store, "--store").resolve() if settings.store else None,
        )

    @property
    def state(self) -> Path:
        """Where jobs, and what undoes an edit, are kept."""
        return self.folder / STATE

    @property
    def _roots(self) -> list[Path]:
        return list(filter(None, (self.folder, *self.allowed, self.models_dir, self.store)))

    def __contains__(self, path: str | Path) -> bool:
        return any(map(Path(os.path.realpath(path)).is_relative_to, self._roots))

    def admit(self, location: str) -> Path:
        """The real path, or an error. An alias or a Hub id passes for a path within the folder."""
        if is_url(location) or "\0" in location:
            raise LatentsmithError(f"{location!r} is not a place on this machine. The command line takes URLs.")
        refuse_windows_path(location)
        path = self.folder / os.path.expanduser(location)
        # Windows signs in to the host of \\host\share as soon as such a path is looked at.
        if len(drive := path.drive.lower()) > 2 and drive not in (root.drive.lower() for root in self._roots):
            raise _outside(location, path.drive)
        bare = re.sub(r"(@[^/\\@]*?)?(:[^/\\:]*)?$", "", str(path))  # Without a checkpoint or a strength.
        for each in (str(path), bare, absolute(path), corrected_path(str(path))):
            if each not in self:
                real = os.path.realpath(each)
                link = f" leads to {real}, which" * (real != absolute(each))
                raise _outside(location + link, real if os.path.isdir(real) else os.path.dirname(real))
        return Path(os.path.realpath(path))

    def admit_setting(self, location: str, above: frozenset[Path] = frozenset()) -> None:
        """A run stands for its model too."""
        if (run := run_of(self._comfy_file(location) or self.admit(location))) and run.path not in above:
            parts = {name: value for name, value in (run.read_config() or {}).items() if name in MODEL_PARTS}
            ModelSettings.confined(parts, lambda each: self.admit_setting(each, above | {run.path}))

    def _comfy_file(self, location: str) -> Path | None:
        """ComfyUI's weights are often links to another disk, or are in a folder that is one."""
        path = self.folder / os.path.expanduser(location)
        is_within = self.models_dir and path.is_relative_to(self.models_dir) and ".." not in path.parts
        return path.resolve() if is_within and path.suffix.lower() in WEIGHT_SUFFIXES and os.path.isfile(path) else None

    def refuse_own(self, path: Path) -> None:
        """In any letter case, since a Mac's real path keeps the case that was typed."""
        if Path(str(path).casefold()).is_relative_to(str(self.state).casefold()):
            raise LatentsmithError(f"{self.state} is latentsmith's own. Choose another folder.")

    def run(self, location: str) -> RunFolder:
        """It need not exist yet."""
        if not location:
            raise LatentsmithError("No run is named. Choose one under Runs.")
        return RunFolder(self.admit(location))

    def walk(self, top: Path) -> Iterator[Path]:
        """The folders that a dataset is read from. A link among their files that leads outside is refused."""
        waiting, seen = [top], {top}
        for folder in waiting:
            with explain_os_errors(f"read {folder}"):
                entries = list(os.scandir(folder)) if os.access(folder, os.R_OK) else []
            ours = RUN_CONTENTS if any(entry.name == RUN_MARKER for entry in entries) else ()
            for entry in entries:
                is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                if entry.name in ours or (is_folder and entry.name.startswith(".")):
                    continue
                is_plain = not (is_folder or entry.is_symlink())  # Windows' junctions are folders, and not links.
                if not is_plain and (real := self.admit(entry.path)) not in seen and is_folder:
                    seen.add(real)
                    waiting.append(real)
            yield folder

    def shown(self, path: str | Path) -> str:
        """As a command that is run in the folder would name it."""
        path = Path(path)
        return path.relative_to(self.folder).as_posix() if path.is_relative_to(self.folder) else str(path)


def _outside(what: str, folder: str) -> LatentsmithError:
    advice = f"To use it, start that again with --allow {folder}"
    return LatentsmithError(f"{what} is outside the folders that latentsmith ui was given. {advice}")
