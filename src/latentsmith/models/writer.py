"""Writing a model as a diffusers folder or as a single file, one tensor at a time."""

import json
import shutil
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from latentsmith.compute.devices import dtype_name
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import check_stop
from latentsmith.families.base import DEFAULTS_FILE, Family, Layout, has_part
from latentsmith.files.state_dict import Weights
from latentsmith.files.tensor_files import LazyTensor, Tensors, write_tensors
from latentsmith.models.loader import SCHEDULER
from latentsmith.weights.component import Component, tokenizer_folder
from latentsmith.weights.key_conversion import to_original
from latentsmith.weights.loader import read_weights
from latentsmith.weights.modular import INDEX, MODULAR_INDEX, modular_index
from latentsmith.weights.single_file import FallbackRepo, FilePart, pack_documents


def networks(family: Family) -> dict[str, Component]:
    """By their folders. A safety checker is not one of them, and is never carried over."""
    parts = [family.denoiser_files, family.model_files.vae, *(encoder.files for encoder in family.text.encoders)]
    return {part.folder: part for part in parts}


def stored_as(weights: Weights, dtype: torch.dtype | None) -> Weights:
    """In `dtype`, or else each in its own. The statistics that latents are normalised by are never rounded."""

    def cast(key: str, tensor: LazyTensor) -> LazyTensor:
        own = dtype if dtype and tensor.dtype.is_floating_point and ".running_" not in key else tensor.dtype
        return LazyTensor(tensor.shape, own, partial(rounded, key, tensor, own))

    return {key: cast(key, tensor) for key, tensor in weights.items()}


def rounded(key: str, tensor: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
    exact = tensor.read()
    result = exact.to(dtype)
    if dtype == torch.float16 != exact.dtype and result.isinf().any():
        raise LatentsmithError(f"{key} has values too large for float16. Use --dtype bfloat16.")
    return result


def save_model(
    folder: Path,
    family: Family,
    weights: Tensors,
    dtype: torch.dtype | None = None,
    metadata: dict[str, str] | None = None,
) -> None:
    """The denoiser's `weights`, and the model's other parts, in `dtype` if that is given."""
    parts = networks(family)
    for name, data in documents(family, parts, dtype, with_fallback=True).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    for name, part in parts.items():
        check_stop()
        path = folder / name / f"{'diffusion_pytorch_model' if '_class_name' in part.config else 'model'}.safetensors"
        if name == family.denoiser_folder:
            write_tensors(path, weights, metadata)
        elif dtype or part.edit or isinstance(part, FilePart):
            write_tensors(path, stored_as(read_weights(part), dtype), metadata)
        else:  # The same bytes keep the same recipe, so the new model finds the old one's entries in a store.
            for file, copy in part.weight_copies().items():
                shutil.copyfile(part.fetch(file), folder / name / copy)


def as_single_file(family: Family, layout: Layout, dtype: torch.dtype | None) -> tuple[Weights, dict[str, str]]:
    """The tensors, and the header that holds the configs and tokenizers that other programs do without."""
    tensors: Weights = {}
    for folder, (prefix, adapter) in layout.items():
        weights = adapter.tidied(stored_as(read_weights(family.component(folder)), dtype))
        theirs = to_original(weights, adapter.naming(weights)) if adapter.naming else weights
        tensors |= {prefix + key: tensor for key, tensor in theirs.items()}
    metadata = pack_documents(documents(family, layout, dtype, with_fallback=False))
    if family.scheduler_config.get("prediction_type") == "v_prediction":
        metadata["modelspec.prediction_type"] = "v"
        markers = ["v_pred", "ztsnr"] if family.scheduler_config.get("rescale_betas_zero_snr") else ["v_pred"]
        tensors |= dict.fromkeys(markers, LazyTensor((0,), torch.float32, partial(torch.zeros, 0)))
    return tensors, metadata


def documents(
    family: Family, folders: Collection[str], dtype: torch.dtype | None, with_fallback: bool
) -> dict[str, bytes]:
    """The small files that go with these networks. The fallback repository's tokenizer only `with_fallback`."""
    index, own = dict(family.pipeline_config), family.model_files.repository
    kept = {
        "scheduler",
        *networks(family),
        *(tokenizer_folder(encoder.files.folder, index) for encoder in family.text.encoders),
    }
    index |= {name: [None, None] for name in index if has_part(index, name) and name not in kept}
    index |= {"requires_safety_checker": False} if "safety_checker" in index else {}
    configs = {INDEX: index, SCHEDULER: family.scheduler_config}
    configs |= {f"{folder}/config.json": _with_dtype(family.component(folder).config, dtype) for folder in folders}
    verbatim = {DEFAULTS_FILE: own.read_bytes(DEFAULTS_FILE)} if DEFAULTS_FILE in own.files else {}
    if any(map(family.model_files.named.get, ("clip_skip", "max_token_length"))):
        verbatim[DEFAULTS_FILE] = json.dumps(family.stated).encode()
    for encoder in family.text.encoders:
        files, folder = encoder.tokenizer_files, tokenizer_folder(encoder.files.folder, index)
        if encoder.files.folder not in folders or (isinstance(files.repository, FallbackRepo) and not with_fallback):
            continue
        if INDEX in files.repository.files:
            index[folder] = files.repository.read_json(INDEX).get(files.folder) or index[folder]
        for name in files.tokenizer_documents():
            if name.endswith("config.json"):
                configs[f"{folder}/{name}"] = files.read_json(name)
            else:
                verbatim[f"{folder}/{name}"] = files.read_bytes(name)
    if "_blocks_class_name" in index:  # diffusers finds a modular pipeline by no other.
        configs[MODULAR_INDEX] = modular_index(index)
    texts = {name: json.dumps(_without_paths(config), indent=2) + "\n" for name, config in configs.items()}
    return {name: text.encode() for name, text in texts.items()} | verbatim


def _with_dtype(config: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """transformers loads a network in the dtype that its config names."""
    if dtype is None:
        return config
    inner = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | inner | {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in config}


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Libraries note where they loaded a part from, and models get shared."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith(("name_or_path", "_file"))
    }
