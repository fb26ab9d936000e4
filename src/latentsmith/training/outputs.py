"""What a run is for: its LoRA file, or its diffusers folder."""

import json
import os
import shutil
from pathlib import Path

import torch
from torch import nn

from latentsmith import __version__
from latentsmith.families.base import DEFAULTS_FILE, Family
from latentsmith.lora.spellings import write_lora
from latentsmith.lora.trainable import trained_adapter
from latentsmith.runtime.tensor_files import write_tensors
from latentsmith.training.settings import TrainSettings

PARTS = ("scheduler", "text_encoder", "tokenizer", "vae")  # Folders that start with these make up a pipeline.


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


def save_model(folder: Path, network: nn.Module, family: Family, dtype: torch.dtype) -> None:
    """The trained denoiser, with copies of the base model's other parts. A safety checker is not carried over."""
    index, denoiser = family.located.repository.read_json("model_index.json"), family.denoiser_files
    for name, entry in index.items():
        if isinstance(entry, list) and any(entry) and name != denoiser.folder:
            if name.startswith(PARTS):
                (family.located.vae if name == "vae" else family.component(name)).copy_to(folder / name)
            else:
                index[name] = [None, None]
    if DEFAULTS_FILE in family.located.repository.files:
        shutil.copyfile(family.located.repository.fetch(DEFAULTS_FILE), folder / DEFAULTS_FILE)
    if "safety_checker" in index:
        index["requires_safety_checker"] = False
    (folder / denoiser.folder).mkdir()
    for name, document in (("model_index.json", index), (f"{denoiser.folder}/config.json", denoiser.config)):
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    weights = {name: tensor.to("cpu", dtype) for name, tensor in network.state_dict().items()}
    write_tensors(folder / denoiser.folder / "diffusion_pytorch_model.safetensors", weights)
