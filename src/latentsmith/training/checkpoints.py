"""Checkpoints: a folder for each saved step, which gets its name only when it is whole."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from latentsmith.errors import LatentsmithError
from latentsmith.runtime.files import atomic, remove
from latentsmith.runtime.progress import note
from latentsmith.runtime.tensor_files import open_tensors, write_tensors
from latentsmith.training.trainer import Trainer

STATE = "state.safetensors"
KEPT_STATES = 2  # Optimizer states are large. Every checkpoint's LoRA is kept, to choose the best from.


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    inputs: dict[str, str]  # Fingerprints of the model and the dataset that it was trained on.

    def restore(self, trainer: Trainer) -> None:
        with open_tensors(self.path) as file:
            trainer.restore(((name, file.get_tensor(name)) for name in file.offset_keys()), file.metadata())


def _checksum(tensors: Iterable[torch.Tensor], metadata: dict[str, str]) -> str:
    digest = xxhash.xxh3_64(json.dumps(metadata, sort_keys=True).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).numpy().data)
    return digest.hexdigest()


def _states(folder: Path) -> list[Path]:
    """Newest first."""
    steps = {
        int(m[1]): path for path in folder.glob(f"*/{STATE}") if (m := re.fullmatch(r"step-(\d+)", path.parent.name))
    }
    return [steps[step] for step in sorted(steps, reverse=True)]


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    states = _states(folder)
    for path in states:
        with suppress(LatentsmithError, KeyError, AttributeError), open_tensors(path) as file:
            metadata = file.metadata()
            tensors = (file.get_tensor(name) for name in sorted(file.keys()))
            if metadata.pop("checksum") == _checksum(tensors, metadata):
                return Checkpoint(path, int(metadata["step"]), json.loads(metadata["inputs"]))
        note(f"The checkpoint {path} is damaged.")
    if states:
        raise LatentsmithError(f"No checkpoint in {folder} can be read. Restore one, or choose a new --out.")
    return None


def save_checkpoint(folder: Path, trainer: Trainer, inputs: dict[str, str], add_files: Callable[[Path], None]) -> None:
    tensors, metadata = trainer.state()
    metadata |= {"inputs": json.dumps(inputs), "format": "pt"}
    metadata["checksum"] = _checksum((tensors[name] for name in sorted(tensors)), metadata)
    path = folder / f"step-{trainer.step:06d}"
    with atomic(path) as scratch:
        scratch.mkdir()
        write_tensors(scratch / STATE, tensors, metadata)
        add_files(scratch)
    states = _states(folder)
    for old in states[states.index(path / STATE) + KEPT_STATES :]:
        old.unlink()
        if not any(old.parent.iterdir()):
            old.parent.rmdir()
    for leftover in folder.glob(".step-*"):  # From a save that was killed.
        remove(leftover)
