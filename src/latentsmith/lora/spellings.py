"""LoRA files: reading the spellings that people have, and writing one that ComfyUI and diffusers both load."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from latentsmith.errors import LatentsmithError, some
from latentsmith.lora.adapter import Adapter, Factors, KeyMap, adaptable
from latentsmith.runtime.devices import all_finite
from latentsmith.runtime.tensor_files import read_tensors, write_tensors

KEY = re.compile(
    r"(.+?)[._](?:(?:lora_A|lora[._]down)(?:\.default)?\.(?P<down>weight)|(?:lora_B|lora[._]up)(?:\.default)?\.(?P<up>weight)|(?P<alpha>alpha))"
)
PREFIXES = {  # With dots already turned to underscores.
    "text_encoder_2": r"(?:lora_te[23]|text_encoder_2)_(?:text_model_)?",
    "text_encoder": r"(?:lora_te1?|text_encoder)_(?:text_model_)?",
    "denoiser": r"(?:lora_unet_|lora_transformer_|base_model_model_|diffusion_model_|unet_|transformer_(?!blocks))?",
}
OTHER_KINDS = {"lokr_": "LoKr", "hada_": "LoHa", "dora_scale": "DoRA", "magnitude_vector": "DoRA", "lora_mid": "Tucker"}


def write_lora(path: Path, adapter: Adapter, keys: KeyMap, metadata: dict[str, str]) -> None:
    """The scale is in the weights, and alpha is the rank: the one form that means the same in every program."""
    tensors: dict[str, torch.Tensor] = {}
    for module, (down, up) in adapter.items():
        if keys.saves_kohya:
            name = "lora_unet_" + _flat(module)
            tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
            tensors[f"{name}.alpha"] = torch.tensor(float(len(down)))
        else:
            tensors |= {f"{keys.prefix}.{module}.lora_A.weight": down, f"{keys.prefix}.{module}.lora_B.weight": up}
    write_tensors(path, tensors, metadata)


def read_lora(path: Path, networks: Mapping[str, nn.Module], keys: KeyMap) -> dict[str, Adapter]:
    """The file's adapter for each of `networks`, which need no weights. Every key must meet a module that it fits."""
    modules = {role: adaptable(network) for role, network in networks.items()}
    # Underscored names are ambiguous by themselves, so they are looked up among the network's own.
    targets: dict[tuple[str, str], list[str]] = defaultdict(list)
    for role in modules:
        for module in modules[role]:
            foreign = keys.foreign_names(module) if role == "denoiser" else None
            for name in {module.removeprefix("text_model."), foreign or module}:
                targets[role, _flat(name)].append(module)
    adapters: dict[str, Adapter] = {role: {} for role in networks}
    strangers = []
    for name, (down, up) in _read_factors(path).items():
        role, match = next((role, m) for role, prefix in PREFIXES.items() if (m := re.match(prefix, _flat(name))))
        paths = targets.get((role, _flat(name)[match.end() :]), [])
        shapes = [modules[role][module].weight.shape for module in paths]
        rows = [shape[0] for shape in shapes]
        fits = all(down[0].numel() == math.prod(shape[1:]) for shape in shapes) and up.numel() == sum(rows) * len(down)
        if not paths or not fits:
            strangers.append(name)
            continue
        for module, shape, part in zip(paths, shapes, up.flatten(1).split(rows), strict=True):
            kernel = (1,) * (len(shape) - 2)
            adapters[role][module] = Factors(down.reshape(-1, *shape[1:]), part.reshape(*part.shape, *kernel))
    if strangers:
        raise LatentsmithError(
            f"The LoRA {path} does not fit this model: there is no module of the right size for {some(strangers, 3)}. "
            "Use it with the model that it was trained on."
        )
    return adapters


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _read_factors(path: Path) -> dict[str, Factors]:
    tensors, metadata = read_tensors(path)
    parts: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if kind := next((kind for mark, kind in OTHER_KINDS.items() if mark in key), None):
            raise LatentsmithError(f"{path} is a {kind} adapter. Only plain LoRAs can be applied.")
        if not (match := KEY.fullmatch(key)):
            raise LatentsmithError(f"{path} is not a LoRA: it holds {key}.")
        parts[match[1]][str(match.lastgroup)] = tensor.float()
    if not parts:
        raise LatentsmithError(f"{path} is not a LoRA: it is empty.")
    settings, factors = _peft_settings(path, metadata), {}
    for name, part in parts.items():
        if not {"down", "up"} <= part.keys() or min(part["down"].ndim, part["up"].ndim) < 2 or not all_finite(part):
            raise LatentsmithError(f"The LoRA {path} is damaged: {name} is incomplete, or is not finite.")
        rank = len(part["down"])
        scale = part["alpha"].item() / rank if "alpha" in part else _peft_scale(settings, name, rank)
        factors[name] = Factors(part["down"], part["up"] * scale)
    return factors


def _peft_settings(path: Path, metadata: dict[str, str]) -> dict[str, object]:
    """diffusers keeps peft's settings in the header, under each network's prefix. peft keeps them in a file beside."""
    beside = path.with_name("adapter_config.json")
    try:
        if path.name == "adapter_model.safetensors" and beside.exists():
            return {f"base_model.model.{key}": value for key, value in json.loads(beside.read_bytes()).items()}
        return dict(json.loads(metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError, AttributeError) as error:
        raise LatentsmithError(f"The adapter settings of {path} are not a JSON object.") from error


def _peft_scale(settings: Mapping[str, object], name: str, rank: int) -> float:
    prefix = "base_model.model" if name.startswith("base_model.model.") else name.partition(".")[0]
    if (alpha := settings.get(f"{prefix}.lora_alpha")) is None:
        return 1.0
    if isinstance(patterns := settings.get(f"{prefix}.alpha_pattern"), dict):
        module = name.removeprefix(prefix)
        alpha = next((value for end, value in patterns.items() if module.endswith("." + end.lstrip("^"))), alpha)
    return float(str(alpha)) / (math.sqrt(rank) if settings.get(f"{prefix}.use_rslora") else rank)
