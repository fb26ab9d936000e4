"""The metadata that ComfyUI, A1111 and Civitai show: kohya's `ss_` keys, and Stability AI's ModelSpec."""

import hashlib
import json
import ntpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from latentsmith.files.paths import file_stem
from latentsmith.files.text import well_formed
from latentsmith.redaction import shareable

TRIGGER, TITLE, RESOLUTION = "modelspec.trigger_phrase", "modelspec.title", "modelspec.resolution"
ARCHITECTURE, STEP, RESIZED = "modelspec.architecture", "latentsmith.step", "latentsmith.resized"
ALGORITHMS = {".lokr_": "lokr", ".hada_": "loha", ".lora_": "locon", ".diff": "full"}  # LyCORIS's names, by their keys.
NARROW_FACTORS = ("lora_A.weight", "lora_down.weight", "lora.down.weight", "lokr_w1_b", "lokr_w2_b", "hada_w1_b")
# Both are the SHA-256 of all that follows the header. A1111 and Civitai find a LoRA by the first.
HASHES = {"sshs_model_hash": "{}", "modelspec.hash_sha256": "0x{}"}
UNFILLED = "0" * 64
BLANK_HASHES = {key: form.format(UNFILLED) for key, form in HASHES.items()}
MAX_VALUE, MAX_TAG_LENGTH = 20_000, 200

# What stays true of a LoRA when it is converted. Other keys describe its tensors, or may hold paths and images.
CREDITS = tuple(f"modelspec.{key}" for key in ("author", "license", "description", "usage_hint", "tags"))
USAGE = (RESOLUTION, "ss_resolution", "ss_clip_skip", "modelspec.encoder_layer", "ss_max_token_length")
TRAINING = re.compile(
    r"latentsmith\.(step|resized|trained_alpha|preserve)|ss_(sd_model_name|(new_)?sd_model_hash|steps|epoch|num_\w+|seed"
    r"|max_train_steps|learning_rate|(unet|text_encoder)_lr|lr_\w+|optimizer|max_grad_norm|mixed_precision"
    r"|total_batch_size|batch_size_per_device|gradient_accumulation_steps|noise_offset|min_snr_gamma|guidance_scale"
    r"|timestep_sampling|prior_loss_weight|caption_dropout_rate|flip_aug|shuffle_caption|keep_tokens|enable_bucket"
    r"|bucket_info|training_(started|finished)_at)"
)
BY_FOLDER = ("ss_dataset_dirs", "ss_reg_dataset_dirs", "ss_tag_frequency")


def step_in(metadata: Mapping[str, str]) -> int | None:
    """Of a file that one of our runs saved."""
    return int(step) if re.fullmatch(r"[0-9]{1,18}", step := metadata.get(STEP, "")) else None


def table_in(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    """A value that should be a JSON object, or nothing if it is anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(metadata.get(key, "")), dict):
            return table
    return {}


def title_tags(title: str) -> dict[str, str]:
    """A1111 takes the last as the LoRA's alias in prompts."""
    return {"modelspec.sai_model_spec": "1.0.0", TITLE: well_formed(title), "ss_output_name": file_stem(title)}


def network_tags(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """kohya's tools write "Dynamic" where the modules' ranks differ. Its own module trains only plain LoRAs.

    The scale is in the weights, so each alpha is the rank. A program that applied another would scale them twice.
    """
    narrow = [tensor for key, tensor in tensors.items() if key.endswith(NARROW_FACTORS)]
    plain, kernels = ({len(each) for each in narrow if (each.shape[2:].numel() > 1) == is_3x3} for is_3x3 in (0, 1))
    rank, kernel_rank = (str(*each) if len(each) == 1 else "Dynamic" for each in (plain or kernels, kernels))
    tags = {"ss_network_dim": rank, "ss_network_alpha": rank} if narrow else {}
    found = [name for mark, name in ALGORITHMS.items() if any(mark in key for key in tensors)]
    arguments = {"dora_wd": "True"} if any(key.endswith(".dora_scale") for key in tensors) else {}
    if found and (found != ["locon"] or arguments):
        tags["ss_network_module"], arguments = "lycoris.kohya", {"algo": found[0]} | arguments
    arguments |= {"conv_dim": kernel_rank, "conv_alpha": kernel_rank} if kernels else {}
    return tags | ({"ss_network_args": json.dumps(arguments)} if arguments else {})


def inherited(metadata: Mapping[str, str], with_training: bool) -> dict[str, str]:
    """What a converted file keeps of any trainer's header. Paths lose their folders, and URLs their secrets."""
    kept = {}
    for key, value in sorted(metadata.items()):
        if key in BY_FOLDER and with_training:
            kept[key] = json.dumps(_counts_by_folder(table_in(metadata, key)))
        elif (key in CREDITS + USAGE or (with_training and TRAINING.fullmatch(key))) and len(value) <= MAX_VALUE:
            kept[key] = last_part(value) if key == "ss_sd_model_name" else shareable(value)
    return kept


def _counts_by_folder(table: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    result: dict[str, dict[str, int]] = {}
    for place, (folder, counts) in enumerate(table.items(), 1):
        name, pairs = last_part(folder[-MAX_TAG_LENGTH:]), counts.items() if isinstance(counts, dict) else ()
        own = {shareable(tag[:MAX_TAG_LENGTH]): count for tag, count in pairs if isinstance(count, int)}
        result[f"{name}_{place}" if name in result else name] = own
    return result


def last_part(location: str) -> str:
    """Of a path of any system, a Hub id or a URL."""
    return well_formed(ntpath.basename(shareable(location).rstrip("\\/")))


def fill_hashes(path: Path) -> None:
    """For a safetensors file that was written with `BLANK_HASHES`."""
    with path.open("rb+") as stream:
        header = stream.read(int.from_bytes(stream.read(8), "little"))
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
        for key, form in HASHES.items():
            blank, filled = (f'"{key}":"{form.format(each)}"'.encode() for each in (UNFILLED, digest))
            header = header.replace(blank, filled)
        stream.seek(8)
        stream.write(header)
