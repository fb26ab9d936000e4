"""Writing a model as a diffusers folder."""

import json
import shutil
from pathlib import Path

from latentsmith.families.base import DEFAULTS_FILE, Family
from latentsmith.runtime.tensor_files import Tensors, write_tensors

PARTS = ("scheduler", "text_encoder", "tokenizer", "vae")  # Folders that start with these make up a pipeline.


def save_model(folder: Path, family: Family, weights: Tensors) -> None:
    """The denoiser's `weights`, with copies of the model's other parts. A safety checker is not carried over."""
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
    write_tensors(folder / denoiser.folder / "diffusion_pytorch_model.safetensors", weights)
