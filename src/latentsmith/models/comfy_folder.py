"""ComfyUI's `models` folder: finding a file there by its name, or a VAE or text encoder by its header."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from latentsmith.checkpoints import ldm
from latentsmith.checkpoints.detection import DetectedNetwork, open_checkpoint
from latentsmith.checkpoints.lookalikes import Likeness, likeness
from latentsmith.checkpoints.text_encoders import ENCODERS
from latentsmith.errors import LatentsmithError, did_you_mean, some
from latentsmith.events.jobs import check_stop, note
from latentsmith.files.paths import WEIGHT_SUFFIXES, PathLike, absolute, is_url, local_path
from latentsmith.files.tensor_files import as_stored, size_in_bytes
from latentsmith.settings import MODELS_VARIABLE
from latentsmith.weights.ggml_names import ARCHITECTURE
from latentsmith.weights.locator import HUB_FILE
from latentsmith.weights.repository import Folder
from latentsmith.weights.single_file import Config, SingleFile, StateDictAdapter

# In any case. The last of each is the name that AUTOMATIC1111's and Forge's web UIs give it.
MODELS = ("checkpoints", "diffusion_models", "unet", "stable-diffusion")
VAES = ("vae",)
LORAS = ("loras", "lora")
TEXT_ENCODERS = ("text_encoders", "clip", "text_encoder")
MAX_FOLDERS = 10**4  # Links may lead to a whole disk.
# Qwen3-VL's language model has Qwen3's shapes, and other weights.
VISION = r"(model\.)?visual\."


class Candidate(NamedTuple):
    """A file of one network. `bits` is what it spends on a weight, and `label` is all that names it."""

    network: DetectedNetwork
    bits: float
    label: str
    has_vision: bool


class ComfyFolder:
    """With `only`, no other files are taken for a part that a model lacks."""

    def __init__(self, path: Path, only: Sequence[str] | None = None) -> None:
        self.path, self.only = path, only
        self._read: dict[Sequence[str], dict[Path, Candidate | None]] = {}

    def resolve(self, name: PathLike, kinds: Sequence[str]) -> PathLike:
        """A weight file's name, with or without its subfolders, to its path. Any other name is returned as it is."""
        text = os.fspath(name).replace("\\", "/")
        is_file_name = text.lower().endswith(WEIGHT_SUFFIXES) and not is_url(name) and not os.path.isabs(name)
        if not is_file_name or os.path.exists(absolute(name)) or text.startswith(("./", "../", "~")):
            return name
        files = self._files(kinds)
        exact = [path for path in files if path.relative_to(self.path).as_posix().partition("/")[2] == text]
        found = _distinct(exact or [path for path in files if path.as_posix().endswith(f"/{text}")])
        if len(found) > 1:
            raise LatentsmithError(f"{self.path} has more than one {name}: {some(map(str, found))}. Give a whole path.")
        if found or re.fullmatch(HUB_FILE, text):
            return found[0] if found else name
        raise LatentsmithError(
            f"There is no {name} in the working folder, or among the {kinds[0]} of "
            f"{self.path}.{did_you_mean(text, (path.name for path in files))}"
        )

    def models(self) -> list[Path]:
        return self._files(MODELS)

    def loras(self) -> Path:
        """Their folder, which may not be there yet."""
        return next((each for each in _folders(self.path) if each.name.lower() in LORAS), self.path / LORAS[0])

    def choose(
        self,
        part: str,
        config: Config,
        is_exact: bool,
        check: Callable[[SingleFile], object],
        vaes: Sequence[StateDictAdapter] = (ldm.VAE,),
    ) -> SingleFile | None:
        """The best file for the `part` of that folder, and a note of the choice. `check` refuses an incomplete one.

        It must have the sizes of `config` if that `is_exact`, and otherwise only its class.
        """
        kinds, flag = (VAES, "--vae") if part == "vae" else (TEXT_ENCODERS, "--text-encoder")
        if kinds not in self._read:
            self._read[kinds] = {path: self._candidate(path, vaes) for path in _distinct(self._allowed(kinds))}
        ranked, passed = [], [path for path, each in self._read[kinds].items() if each is None]
        for path, each in self._read[kinds].items():
            try:
                if each and (each.network.fits(config) if is_exact else _is_of_class(each.network, config)):
                    check(_single_file(path))
                    is_other = each.has_vision and "vision_config" not in config
                    rank = Likeness.OTHER if is_other else likeness(config, path.stem, each.label)
                    ranked.append((rank, -each.bits, path))
            except LatentsmithError:
                passed.append(path)
        ranked.sort()
        if ranked and ranked[0][0] is not Likeness.OTHER:
            (rank, bits, path), others = ranked[0], self._listed([path for _, _, path in ranked[1:]])
            words = f"The {part} is {path}" + (f", quantized to {-bits:g} bits a weight." if -bits < 15 else ".")
            words += " It is chosen by its shapes, which a fine-tune has too." * (rank is Likeness.UNKNOWN)
            note(words + f" Also of those shapes: {others}. {flag} chooses another." * bool(others))
            return _single_file(path)
        if ranked:
            note(
                f"No {part} is taken from {self.path}. Of the right shapes, but by its name perhaps another model's: "
                f"{self._listed([path for _, _, path in ranked])}. If one is this model's, give it with {flag}."
            )
        elif self.only is None:
            words = f" Passed over as incomplete or unsuitable: {self._listed(passed)}." * bool(passed)
            note(f"{self.path} has no {part} for this model.{words}")
        return None

    def _listed(self, paths: Sequence[Path]) -> str:
        return some((path.relative_to(self.path).as_posix() for path in paths), 3)

    def _allowed(self, kinds: Sequence[str]) -> list[Path]:
        return [path for path in self._files(kinds) if self.only is None or str(path) in self.only]

    def _candidate(self, path: Path, vaes: Sequence[StateDictAdapter]) -> Candidate | None:
        check_stop()
        try:
            checkpoint = open_checkpoint(_single_file(path), (*vaes, *ENCODERS))
        except LatentsmithError:
            return None
        if len(checkpoint.networks) > 1 or checkpoint.unsupported:  # A whole model's parts may be trained for it.
            return None
        [network], (tensors, metadata) = checkpoint.networks, checkpoint.contents
        weights = {key: tensors[key] for key in network.keys if len(tensors[key].shape) > 1}
        bits = 8 * size_in_bytes(as_stored(weights)[0]) / max(sum(math.prod(t.shape) for t in weights.values()), 1)
        said = [metadata.get(key, "") for key in ("modelspec.architecture", "general.name", ARCHITECTURE)]
        label = "/".join([*path.relative_to(self.path).parts[1:], *said])
        return Candidate(network, round(bits, 1), label, any(re.match(VISION, key) for key in tensors))

    def _files(self, kinds: Sequence[str]) -> list[Path]:
        """Less those that are hidden, and those that aria2 is still filling in."""
        tops = [top for kind in kinds for top in _folders(self.path) if top.name.lower() == kind]
        found, seen = [], set[str]()
        for folder, inner, names in (each for top in tops for each in os.walk(top, followlinks=True)):
            if len(seen) > MAX_FOLDERS:
                raise LatentsmithError(f"{self.path} leads to more than {MAX_FOLDERS:,} folders. Name the files.")
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            for name in sorted(names):
                is_whole = not name.startswith(".") and not os.path.exists(Path(folder, f"{name}.aria2"))
                if is_whole and name.lower().endswith(WEIGHT_SUFFIXES) and os.path.isfile(Path(folder, name)):
                    found.append(Path(folder, name))
        return found


def open_comfy_folder(models_dir: PathLike | None, only: Sequence[str] | None = None) -> ComfyFolder | None:
    """The `models` folder, or one that holds it. None stands for the environment's, and an empty name for no folder."""
    origin = MODELS_VARIABLE if models_dir is None else "--models-dir"
    if not (given := os.environ.get(MODELS_VARIABLE) if models_dir is None else os.fspath(models_dir)):
        return None
    if not os.path.isdir(path := local_path(given, origin)):
        raise LatentsmithError(f"{origin} names {path}, which is not a folder. Give ComfyUI's `models` folder.")
    for folder in (path / "models", path / "ComfyUI" / "models", path):
        if any(each.name.lower() in (*MODELS, *VAES, *TEXT_ENCODERS, *LORAS) for each in _folders(folder)):
            return ComfyFolder(folder, only)
    raise LatentsmithError(
        f"{origin} names {path}, which has no checkpoints, diffusion_models, vae or text_encoders folder. "
        "Give ComfyUI's `models` folder."
    )


def _single_file(path: Path) -> SingleFile:
    return SingleFile(str(path), Folder(path.parent), path.name)


def _is_of_class(network: DetectedNetwork, config: Config) -> bool:
    own = network.described().config
    return all(own.get(key) == config.get(key) for key in ("_class_name", "architectures"))


def _folders(path: Path) -> list[Path]:
    return sorted(filter(os.path.isdir, path.glob("*")))


def _distinct(paths: Sequence[Path]) -> list[Path]:
    """The first of those that are links to one file."""
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())
