"""What a run is for: its LoRA file, or its diffusers folder."""

import json
import os
from pathlib import Path

import torch
from torch import nn

from latentsmith import __version__
from latentsmith.families.base import Family
from latentsmith.lora.spellings import write_lora
from latentsmith.lora.trainable import trained_adapter
from latentsmith.training.settings import TrainSettings


@torch.no_grad()
def save_lora(path: Path, network: nn.Module, family: Family, settings: TrainSettings, step: int) -> None:
    """The metadata names no paths, since LoRA files get shared."""
    metadata = {
        "software": json.dumps({"name": "latentsmith", "version": __version__}),
        "latentsmith.family": family.name,
        "latentsmith.base": os.path.basename(family.located.repository.name),
        "latentsmith.step": str(step),
        "modelspec.trigger_phrase": settings.trigger or "",
    }
    write_lora(path, trained_adapter(network), family.lora_keys, metadata)
