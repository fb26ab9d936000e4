"""What an export is called when it is given no name."""

import os
from pathlib import Path

from latentsmith.exporters.common.source import Source
from latentsmith.files.paths import WEIGHT_SUFFIXES, absolute, file_stem
from latentsmith.files.run_scores import read_scores
from latentsmith.files.run_weights import run_of
from latentsmith.files.state_dict import open_state_dict
from latentsmith.lora.metadata import step_in
from latentsmith.sampling.request import FOLDER_LORAS


def is_folder(location: str) -> bool:
    """One that is not there yet is known by its last slash."""
    return location.endswith(("/", os.sep)) or os.path.isdir(absolute(location))


def export_name(source: Source) -> str:
    """That of each LoRA, with any strength. A model that has none goes by its own."""
    names = [lora_name(path) + f"-x{strength:g}" * (strength != 1) for path, strength, _ in source.loras]
    return file_stem("_".join(names)) if names else _model_name(source)


def lora_name(path: Path) -> str:
    if run := run_of(path):
        return file_stem(run.path.name, step_in(open_state_dict(path).metadata))
    return file_stem(path.parent.name if path.name in FOLDER_LORAS else path.stem)


def _model_name(source: Source) -> str:
    path = Path(source.base.model_files.named["model"])
    if path.is_absolute() and (run := run_of(path)):  # A full fine-tune, whose result is that of its last checkpoint.
        steps = [each["step"] for each in read_scores(run)["checkpoints"]]
        named = [step for step in steps if path.is_relative_to(run.checkpoint(step))]
        return file_stem(run.path.name, max(named or steps, default=None))
    base = Path(source.description["base"])
    return file_stem(base.stem if base.suffix.lower() in WEIGHT_SUFFIXES else base.name)
