"""What a file of weights is, from the names and shapes of its tensors and from what its header claims."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentsmith.checkpoints.detection import ADAPTER, open_checkpoint
from latentsmith.checkpoints.text_encoders import ENCODERS
from latentsmith.compute.devices import dtype_name
from latentsmith.errors import LatentsmithError
from latentsmith.files.state_dict import Weights
from latentsmith.lora.adapter import BIAS
from latentsmith.lora.keys import DENOISER
from latentsmith.lora.metadata import MAX_TAG_LENGTH, MAX_VALUE, RESIZED, RESOLUTION, TITLE, TRIGGER, table_in
from latentsmith.lora.names import split_name
from latentsmith.lora.reader import UNSUPPORTED, LazyAdapter, find_adapters, is_adapter_file
from latentsmith.models.lora_hints import fitting_releases
from latentsmith.models.registry import FAMILIES, open_model
from latentsmith.weights.single_file import SingleFile

TOP_TAGS = 20
# For each fact, the keys that may state it. The first that a header has counts.
STATED = {
    "title": (TITLE, "ss_output_name", "name", "general.name"),
    "trigger": (TRIGGER,),
    "base": ("latentsmith.base", "ss_sd_model_name"),
    "architecture": ("modelspec.architecture", "ss_base_model_version", "general.architecture"),
    "alpha": ("ss_network_alpha",),
    "author": ("modelspec.author",),
    "license": ("modelspec.license",),
    "merged_from": ("modelspec.merged_from",),
    "export": ("latentsmith.export",),
}
TRAINED = {
    "steps": ("ss_steps", "latentsmith.step"),
    "epoch": ("ss_epoch",),
    "images": ("ss_num_train_images",),
    "regularisation_images": ("ss_num_reg_images",),
    "resolution": (RESOLUTION, "ss_resolution"),
    "batch_size": ("ss_total_batch_size", "ss_batch_size_per_device"),
    "optimizer": ("ss_optimizer",),
    "lr": ("ss_unet_lr", "ss_learning_rate"),
    "text_encoder_lr": ("ss_text_encoder_lr",),
    "lr_schedule": ("ss_lr_scheduler",),
    "trained_alpha": ("latentsmith.trained_alpha",),
    "noise_offset": ("ss_noise_offset",),
    "min_snr": ("ss_min_snr_gamma",),
    "clip_skip": ("ss_clip_skip",),
    "max_token_length": ("ss_max_token_length",),
    "preserve": ("latentsmith.preserve",),
    "seed": ("ss_seed",),
}


def describe_file(file: SingleFile) -> dict[str, Any]:
    """A sound file that latentsmith cannot use is described too, and `problem` says why."""
    tensors, metadata = file.open(file.file)
    facts = {"bytes": file.size(file.file)} | count_tensors(tensors) | stated_facts(metadata)
    adapter_marks = "|".join([ADAPTER, *UNSUPPORTED])
    is_adapter = is_adapter_file(tensors) or 2 * sum(bool(re.search(adapter_marks, key)) for key in tensors) > len(
        tensors
    )
    try:
        found = adapter_facts(Path(file.file), tensors, metadata) if is_adapter else _model_facts(file)
    except LatentsmithError as error:
        found = {"kind": "adapter" if is_adapter else "weights", "family": None, "problem": str(error)}
    return found | facts


def count_tensors(tensors: Weights) -> dict[str, Any]:
    """The dtype that holds the most comes first."""
    counts: Counter[str] = Counter()
    for key, each in tensors.items():
        if not key.endswith(".alpha"):
            counts[dtype_name(each.dtype)] += math.prod(each.shape)
    return {"tensors": len(tensors), "parameters": counts.total(), "dtypes": [name for name, _ in counts.most_common()]}


def stated_facts(metadata: Mapping[str, str]) -> dict[str, Any]:
    """All of it is text that anyone may have written."""

    def first(table: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
        said = {name: [metadata.get(key, "") for key in keys] for name, keys in table.items()}
        return {name: _cut(each) for name, values in said.items() if (each := next(filter(_is_set, values), None))}

    progress = table_in(metadata, "training_info")  # ai-toolkit's.
    training = {name: str(progress[key]) for name, key in (("steps", "step"), ("epoch", "epoch")) if key in progress}
    software, resized = table_in(metadata, "software"), table_in(metadata, RESIZED)
    writer = " ".join(str(software[key]) for key in ("name", "version") if key in software)
    return (
        first(STATED)
        | ({"software": _cut(writer)} if writer else {})
        | ({"resize_loss": loss} if isinstance(loss := resized.get("loss"), float) and math.isfinite(loss) else {})
        | {"training": training | first(TRAINED), "tags": _top_tags(metadata)}
        | {"metadata": {_cut(key): _cut(value) for key, value in sorted(metadata.items())}}
    )


def _is_set(value: str) -> bool:
    """kohya writes a setting that was not given as Python spells it."""
    return value not in ("", "None")


def _cut(text: str) -> str:
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}... ({len(text):,} characters)"


def _top_tags(metadata: Mapping[str, str]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for table in table_in(metadata, "ss_tag_frequency").values():
        for tag, count in table.items() if isinstance(table, dict) else ():
            counts[tag.strip()[:MAX_TAG_LENGTH]] += count if isinstance(count, int) and 0 < count < 10**12 else 0
    return dict((+counts).most_common(TOP_TAGS))


def adapter_kind(found: Mapping[str, LazyAdapter]) -> str:
    """Such as LoRA, DoRA, or "LoKr and diff"."""

    def title(each: LazyAdapter) -> str:
        if each.tensors.keys().isdisjoint(("magnitude", "row_magnitude")):
            return each.kind.title
        return "DoRA" if each.kind.title == "LoRA" else f"{each.kind.title} with DoRA"

    return " and ".join(name for name, _ in Counter(map(title, found.values())).most_common())


def adapter_facts(name: Path, tensors: Weights, metadata: Mapping[str, str]) -> dict[str, Any]:
    """Its shapes say which released models it fits. Only failing that is its word taken for its family."""
    found = find_adapters(name, tensors)
    layers = {name: each for name, each in found.items() if not name.endswith(BIAS)}
    ranks = Counter(each.size.rank for each in layers.values() if each.size.rank)
    sizes = {name: each.size[:2] for name, each in layers.items() if split_name(name)[0] == DENOISER}
    fitting = fitting_releases(tuple(FAMILIES), sizes)
    families, stated = [family for family, _ in fitting], metadata.get("latentsmith.family")
    return {
        "kind": adapter_kind(found),
        "family": families[0] if families and stated not in families else stated and _cut(stated),
        "fits": [alias for _, alias in fitting],
        "rank": max(ranks, key=ranks.__getitem__, default=None),
        "ranks": {str(rank): count for rank, count in sorted(ranks.items())},
        "layers": dict(Counter(split_name(name)[0] for name in layers)),
        "convolutions": sum(any(math.prod(t.shape[2:]) > 1 for t in each.tensors.values()) for each in layers.values()),
    }


def _model_facts(file: SingleFile) -> dict[str, Any]:
    denoisers = tuple(dict.fromkeys(filter(None, (family.state_dict_adapter for family in FAMILIES))))
    vaes = dict.fromkeys(family.vae_adapter for family in FAMILIES)
    checkpoint = open_checkpoint(file, (*denoisers, *vaes, *ENCODERS))
    parts = [
        {"name": network.adapter.kind, "parameters": sum(map(math.prod, network.shapes.values()))}
        for network in checkpoint.networks
    ]
    if not checkpoint.unsupported and not checkpoint.of(*denoisers):
        return {"kind": " and ".join(each.adapter.kind for each in checkpoint.networks), "family": None, "parts": parts}
    family = open_model(file.name, models_dir="")
    return {"kind": "model", "family": family.name, "parts": parts} | prediction_of(family.scheduler_config)


def prediction_of(scheduler: Mapping[str, Any]) -> dict[str, str]:
    return {"prediction": str(scheduler["prediction_type"])} if "prediction_type" in scheduler else {}
