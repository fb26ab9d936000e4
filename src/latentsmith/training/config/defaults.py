"""Refusing settings that cannot go together, and filling in those that were left to the model and the machine."""

import os
from pathlib import Path
from typing import Any

from latentsmith.compute.devices import Placement, dtype_name
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.extras import need
from latentsmith.families.base import Family
from latentsmith.files.paths import absolute
from latentsmith.lora.registry import KINDS
from latentsmith.training.config.recipes import recipe_settings
from latentsmith.training.config.settings import IN_EPOCHS, NONE, OPTIMIZERS, RunSettings, TrainSettings
from latentsmith.weights.memory_plan import MemoryOptions

PATHS = (
    "source",
    "metadata_file",
    "references",
    "masks",
    "regularisation",
    "preview_reference",
    "init_lora",
    "from_run",
    "store",
    "models_dir",
)
USUAL_RATES = {"adamw": (1e-8, 0.05), "prodigy": (0.05, 10)}  # Far wider than any published recipe's.


def resolve(given: TrainSettings, family: Family, placement: Placement, processes: int = 1) -> RunSettings:
    """Paths are made absolute, so that the run's config.toml works from any folder.

    `model_fields_set` stays what was given, which tells it from what the recipe decided.
    """
    for name, in_epochs in IN_EPOCHS.items():
        if name in given.model_fields_set and getattr(given, in_epochs):
            raise LatentsmithError(f"Give {name} or {in_epochs}, and not both.")
    launched = "fsdp" if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" else "ddp"
    values = _with_absolute_paths(given.model_dump()) | family.model_files.named | recipe_settings(given, family)
    defaults = {
        "resolution": [family.defaults.resolution],
        "alpha": float(values["rank"]),
        "ema": 0.999 if given.full else 0.0,
        "lr": 1.0,  # Prodigy's. Any other optimizer has the recipe's.
        "dtype": dtype_name(placement.dtype),
        "timesteps": family.process.timestep_samplings[0],
    }
    values |= {name: value for name, value in defaults.items() if values[name] is None}
    values["parallel"] = (given.parallel or launched) if processes > 1 else None
    settings = TrainSettings.model_construct(set(given.model_fields_set), **dict(TrainSettings.given(**values)))
    check_together(settings, family, placement)
    _advise(settings, family)
    return RunSettings.of(settings)


def _with_absolute_paths(table: dict[str, Any]) -> dict[str, Any]:
    def made_absolute(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [made_absolute(name, each) for each in value]
        if isinstance(value, dict):
            return _with_absolute_paths(value)
        return absolute(value) if name in PATHS and value else value

    return {name: made_absolute(name, value) for name, value in table.items()}


def check_together(settings: TrainSettings, family: Family, placement: Placement) -> None:
    memory_options = MemoryOptions(settings.quantize, w8a8=settings.w8a8)
    memory_options.check(placement.device)
    is_quantized_or_offloaded = memory_options.form not in (None, "none") or settings.offload
    if family.model_files.loras:
        raise LatentsmithError(
            "--model is a LoRA run, not a base model. To go on with that run, repeat its command with more --steps. "
            "To start a new one from it, give it to --from or --init-lora."
        )
    if settings.adapter not in KINDS:
        raise LatentsmithError(f"There is no --adapter {settings.adapter}. Use {' or '.join(KINDS)}.")
    if settings.convolutions and family.convolution_targets is None:
        raise LatentsmithError(f"{family.name} has no convolutions to adapt. Leave out --convolutions.")
    if settings.timesteps not in family.process.timestep_samplings:
        raise LatentsmithError(
            f"The timesteps of {family.name} can only be {' or '.join(family.process.timestep_samplings)}."
        )
    if settings.full and (settings.init_lora or settings.only_layers or settings.skip_layers):
        raise LatentsmithError(
            "--full trains every layer, so it cannot go with --init-lora, --only-layers or --skip-layers. "
            "To start from a LoRA, merge it first with `export --to diffusers`."
        )
    if settings.parallel == "fsdp" and (is_quantized_or_offloaded or settings.optimizer != "adamw"):
        raise LatentsmithError(
            "FSDP slices plain weights and AdamW's moments, so it cannot go with --quantize, --w8a8, --offload or "
            "another --optimizer. Leave those out, or use --parallel ddp."
        )
    if settings.parallel == "fsdp" and settings.adapter == "dora":
        raise LatentsmithError("FSDP would round a DoRA's magnitudes. Use --parallel ddp, or another --adapter.")
    if settings.full and (settings.conv_rank or settings.conv_alpha):
        raise LatentsmithError("--full trains no adapter, so it cannot go with --conv-rank or --conv-alpha.")
    if settings.full and settings.adapter != "lora":
        raise LatentsmithError(f"--full trains no adapter, so it cannot go with --adapter {settings.adapter}.")
    if settings.lr_cycles > 1 and settings.lr_schedule != "cosine-restarts":
        raise LatentsmithError("--lr-cycles is only for --lr-schedule cosine-restarts. Give that too, or leave it out.")
    if settings.parallel and settings.full and is_quantized_or_offloaded:
        raise LatentsmithError(
            "Several processes cannot train a whole model that is quantized or offloaded. Use --parallel fsdp."
        )
    if "nf4" in (settings.quantize, settings.quantize_text):
        need("bitsandbytes", "quant", "nf4")
    if settings.optimizer == "adamw8bit":
        if placement.device.type == "mps":
            raise LatentsmithError("8-bit AdamW does not run on Apple GPUs. Use --optimizer adamw.")
        need("bitsandbytes", "quant", "--optimizer adamw8bit")
    for tracker in settings.log_with or ():
        need(tracker, tracker, f"--log-with {tracker}")


def _advise(settings: TrainSettings, family: Family) -> None:
    if settings.guidance != 1 and family.defaults.guided != "as input":
        note(f"This model takes no guidance as an input, so --guidance {settings.guidance} is not used in training.")
    assert settings.lr is not None
    low, high = USUAL_RATES["prodigy" if settings.optimizer == "prodigy" else "adamw"]
    if settings.optimizer == "prodigy" and not low <= settings.lr <= high:
        note(f"Prodigy finds its own learning rate, and --lr {settings.lr:g} multiplies that. Leave it out, or give 1.")
    elif settings.optimizer in OPTIMIZERS and not low <= settings.lr <= high:
        outcome = "diverge" if settings.lr > high else "learn nothing"
        name = "Adafactor" if settings.optimizer == "adafactor" else "AdamW"
        note(f"--lr {settings.lr:g} is likely to {outcome} with {name}. 1e-4 is usual, and 1 is only for Prodigy.")
    for each in settings.all_datasets if settings.out and not os.path.isfile(settings.out) else ():
        if each.source and Path(absolute(settings.out or "")).is_relative_to(each.source):
            note(
                f"--out is inside the dataset {each.source}. latentsmith passes over its own runs, but another "
                "program would take their previews for training images."
            )
    has_adapter = (settings.training_adapter or family.defaults.training_adapter or NONE) != NONE
    if family.defaults.trains_better_as and not has_adapter:
        note(
            f"This model is distilled, and training wears its few-step sampling away. Train on "
            f"{family.defaults.trains_better_as} instead: that LoRA also applies to this model."
        )
