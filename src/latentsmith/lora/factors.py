"""The factors in a LoRA file, under the file's own names, with each writer's kind of alpha folded in."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.lora.adapter import Factors
from latentsmith.runtime.devices import all_finite
from latentsmith.runtime.tensor_files import Lazy

KEY = re.compile(
    r"(?P<module>.+?)[._](?:(?P<alpha>alpha)|lora(?:_linear_layer)?[._](?:(?P<down>A|down)|(?P<up>B|up))(?:\.\w+)?\.weight)"
)
OTHER_KINDS = {
    r"lokr_": "a LoKr adapter",
    r"hada_": "a LoHa adapter",
    r"dora_scale|magnitude_vector": "a DoRA adapter",
    r"lora_mid": "a Tucker adapter",
    r"oft_(blocks|R)": "an OFT adapter",
    r"\.diff(_b)?$|lora_B\.bias$": "an adapter that also changes norms or biases",
}
PEFT_PREFIX = "base_model.model"


def read_factors(path: Path, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> dict[str, Factors]:
    """In float32. The names are all checked before any tensor is read, since the file might be a whole model."""
    for mark, kind in OTHER_KINDS.items():
        if any(re.search(mark, key) for key in tensors):
            raise LatentsmithError(f"{path} is {kind}. Only plain LoRAs can be applied.")
    modules: dict[str, dict[str, Lazy]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := KEY.fullmatch(key)):
            raise LatentsmithError(f"{path} is not a LoRA: it holds {key}.")
        if modules[match["module"]].setdefault(str(match.lastgroup), tensor) is not tensor:
            raise LatentsmithError(f"The LoRA {path} has several adapters for {match['module']}. Save one of them.")
    if not modules:
        raise LatentsmithError(f"{path} is not a LoRA: it is empty.")
    settings, factors = _peft_settings(path, metadata), {}
    for name, lazy in modules.items():
        part = {kind: tensor.read().to(torch.float32, copy=True) for kind, tensor in lazy.items()}
        if not _is_whole(part):
            raise LatentsmithError(f"The LoRA {path} is damaged: {name} is incomplete, or is not finite.")
        rank = len(part["down"])
        try:
            scale = part["alpha"].item() / rank if "alpha" in part else _peft_scale(settings, name, rank)
        except (ValueError, re.error) as error:
            raise LatentsmithError(f"The adapter settings of {path} give no usable alpha for {name}.") from error
        factors[name] = Factors(part["down"], part["up"] * scale)
    return factors


def _is_whole(part: dict[str, torch.Tensor]) -> bool:
    if not {"down", "up"} <= part.keys() or min(part["down"].ndim, part["up"].ndim) < 2:
        return False
    ranks_agree = 0 < len(part["down"]) == part["up"].shape[1] == math.prod(part["up"].shape[1:])
    return ranks_agree and ("alpha" not in part or part["alpha"].numel() == 1) and all_finite(part)


def _peft_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, object]:
    """diffusers keeps peft's settings in the header, under each network's prefix. peft keeps them in a file beside."""
    beside = path.with_name("adapter_config.json")
    try:
        settings = dict(json.loads(metadata.get("lora_adapter_metadata", "{}")))
        if path.stem == "adapter_model" and beside.exists():
            with explain_os_errors(f"read {beside}"):
                settings |= {f"{PEFT_PREFIX}.{key}": value for key, value in json.loads(beside.read_bytes()).items()}
        return settings
    except (ValueError, TypeError, AttributeError) as error:
        raise LatentsmithError(f"The adapter settings of {path} are not a JSON object.") from error


def _peft_scale(settings: Mapping[str, object], name: str, rank: int) -> float:
    prefix = PEFT_PREFIX if name.startswith(f"{PEFT_PREFIX}.") else name.partition(".")[0]
    if (alpha := settings.get(f"{prefix}.lora_alpha")) is None:
        return 1.0
    if isinstance(patterns := settings.get(f"{prefix}.alpha_pattern"), dict):
        module = name.removeprefix(f"{prefix}.")  # peft matches each pattern against the path's last words.
        alpha = next((value for end, value in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module)), alpha)
    if not math.isfinite(number := float(str(alpha))):
        raise ValueError(alpha)
    return number / (math.sqrt(rank) if settings.get(f"{prefix}.use_rslora") else rank)
