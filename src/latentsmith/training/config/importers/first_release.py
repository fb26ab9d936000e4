"""Earlier versions honoured fewer of a job's keys. A run that they began from one resumes as it began."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.files.run_folder import RunFolder
from latentsmith.training.config.settings import NONE

IGNORED = (
    "conv_rank conv_alpha lr_cycles optimizer_args text_encoder_lr noise_offset "
    "preserve preserve_class preserve_prompt preserve_weight"
)
NEAREST = {"adafactor": "adamw", "cosine-restarts": "cosine"}  # What it took in place of an optimizer and a schedule.


def as_begun(settings: dict[str, Any], out: str | os.PathLike[str]) -> dict[str, Any]:
    run, kept = RunFolder(Path(out).expanduser()), dict(settings)
    if any(run.checkpoints.glob("step-*")) and "training_adapter" not in (run.read_config() or {}):
        kept.pop("training_adapter", None)
    if _is_first_releases(run):
        kept = {name: value for name, value in kept.items() if name not in IGNORED.split()}
        kept |= {name: NEAREST[kept[name]] for name in ("optimizer", "lr_schedule") if kept.get(name) in NEAREST}
    if changed := [name for name, value in settings.items() if value and value != NONE and kept.get(name) != value]:
        note(f"An earlier version began {out}. It goes on as it began, without the file's {some(changed, 12)}.")
    return kept


def _is_first_releases(run: RunFolder) -> bool:
    """Its checkpoints do not say how the dataset is read, however often it has been resumed since."""
    for state in run.checkpoints.glob("step-*/state.safetensors"):
        from latentsmith.files.tensor_files import open_tensors  # It imports torch.

        with suppress(LatentsmithError, KeyError, TypeError, ValueError), open_tensors(state) as file:
            return "reading" not in json.loads(file.metadata()["inputs"])
    return False
