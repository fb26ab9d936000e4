"""The length, optimizer, loss and saving of kohya's and musubi-tuner's training arguments. Defaults are theirs."""

from collections.abc import Mapping
from typing import Any

from latentsmith.training.config.importers.architectures import Arch
from latentsmith.training.config.importers.choices import DTYPES
from latentsmith.training.config.importers.optimizers import (
    finds_own_rate,
    has_clip,
    is_as_named,
    read_optimizer,
    text_encoder_rate,
)
from latentsmith.training.config.importers.tables import ConfigTable, as_number

DEFAULT_RATE = 2e-6
SCHEDULES = dict.fromkeys(("constant", "constant_with_warmup", "adafactor"), "constant")
SCHEDULES |= {"linear": "linear", "polynomial": "linear", "cosine_with_restarts": "cosine-restarts"}
SCHEDULES |= dict.fromkeys(("cosine", "cosine_with_min_lr"), "cosine")
TIMESTEPS = {"uniform": "uniform", "sigmoid": "logit-normal"}
OFFSET_KEYS = ("noise_offset_random_strength", "adaptive_noise_scale")
FLOW_KEYS = (
    "timestep_sampling discrete_flow_shift sigmoid_scale weighting_scheme logit_mean logit_std mode_scale "
    "model_prediction_type guidance_scale"
)


def read_train(arguments: ConfigTable, arch: Arch, is_musubi: bool) -> dict[str, Any]:
    if arguments.word("loss_type", "l2") != "l2":
        arguments.decline("loss_type", "the loss is the mean squared error")
        arguments.tune({"loss_type": "huber_c huber_scale huber_schedule"})
    arguments.accept("huber_c", "huber_scale", "huber_schedule", *OFFSET_KEYS)
    checkpointing = arguments.switch("gradient_checkpointing")
    settings = {
        "accumulate": arguments.whole("gradient_accumulation_steps", 1, least=1),
        "max_grad_norm": arguments.number("max_grad_norm", 1.0),
        "seed": arguments.whole("seed", None),
        # musubi-tuner leaves it to accelerate's own settings.
        "dtype": _precision(arguments, "mixed_precision") or (None if is_musubi else "float32"),
        "gradient_checkpointing": checkpointing if "gradient_checkpointing" in arguments else None,
        "validate_every": arguments.whole("validate_every_n_steps", None),
    }
    loss = _flow_loss(arguments, arch, is_musubi) if arch.is_flow else _unet_loss(arguments)
    return settings | _length(arguments) | _optimizer(arguments) | _schedule(arguments) | loss


def _precision(arguments: ConfigTable, key: str) -> str | None:
    if (name := arguments.word(key)) not in ("", "no", *DTYPES):
        raise arguments.wrong(key, "fp16, bf16, or no for float32")
    return "float32" if name == "no" else DTYPES.get(name)


def _length(arguments: ConfigTable) -> dict[str, Any]:
    """`epoch` is the GUI's, which works out max_train_steps from it unless that is given."""
    epochs, steps, in_gui = (arguments.whole(key, 0) for key in ("max_train_epochs", "max_train_steps", "epoch"))
    if not arguments.flags.keys() & {"steps", "epochs"}:
        if epochs and steps:
            arguments.decline("max_train_steps", "max_train_epochs comes first, as it does in kohya")
        if (epochs or steps) and in_gui not in (0, 1, epochs):
            arguments.decline("epoch", f"max_train_{'epochs' if epochs else 'steps'} comes first, as it does in kohya")
    return {"epochs": epochs or in_gui} if epochs or (in_gui and not steps) else {"steps": steps or 1600}


def _optimizer(arguments: ConfigTable) -> dict[str, Any]:
    key, name = "optimizer_type", arguments.word("optimizer_type", "adamw").rpartition(".")[2]
    for older, meant in (("use_8bit_adam", "adamw8bit"), ("use_lion_optimizer", "lion")):
        if arguments.switch(older):
            key, name = older, meant
    options = arguments.pairs("optimizer_args")
    is_relative = name == "adafactor" and (
        "relative_step" not in options or options.asks_for("relative_step") or options.asks_for("warmup_init")
    )
    theirs = {}
    if name == "adafactor":
        options.accept("relative_step")
        theirs = {"relative_step": is_relative, "scale_parameter": True}
    settings = read_optimizer(arguments, key, name, options, theirs)
    optimizer = settings["optimizer"]
    # With unet_lr, learning_rate is only the text encoder's.
    rates = {key: arguments.number(key, 0.0) for key in ("unet_lr", "learning_rate")}
    key = "unet_lr" if rates["unet_lr"] else "learning_rate"
    if "unet_lr" in arguments and not rates["unet_lr"] and arguments.asks_for("text_encoder_lr"):
        raise arguments.error("unet_lr", "is 0, and latentsmith always trains the denoiser. Give it a rate.")
    if key in arguments and not rates[key] and not is_relative and "lr" not in arguments.flags:
        raise arguments.wrong(key, "above 0")
    if is_as_named(optimizer, name):
        if is_relative and rates[key]:
            arguments.decline(key, "Adafactor has its own rate unless relative_step is false, as in kohya")
            return settings | {"lr": DEFAULT_RATE}
    elif is_relative or finds_own_rate(name) != (optimizer == "prodigy"):
        if "lr" not in arguments.flags:
            arguments.decline(key, f"was meant for {name}, so the default of {optimizer} is used; --lr sets it")
        return settings
    return settings | {"lr": rates[key] or DEFAULT_RATE}


def read_text_encoder(arguments: ConfigTable, arch: Arch, location: str, settings: dict[str, Any]) -> float | None:
    """kohya adapts CLIP too, unless it is told not to or its rate is 0. A second rate is T5's, or is not used."""
    rates = [as_number(each) for each in arguments.items("text_encoder_lr")]
    if None in rates or min(filter(None, rates), default=0) < 0:
        raise arguments.wrong("text_encoder_lr", "a number from 0 up, or a list of them")
    if arguments.switch("network_train_unet_only") or rates[:1] == [0] or "text_encoder_lr" in arguments.flags:
        return None
    if not has_clip(arguments, arch, location):
        arguments.decline("text_encoder_lr" if rates else "network_train_unet_only", "this model has no CLIP to train")
        return None
    if not arch.is_flow and len(set(rates)) > 1:
        arguments.decline("text_encoder_lr", "the first rate is that of every text encoder, as in kohya")
    rate = next(iter(rates), None) or arguments.number("learning_rate", DEFAULT_RATE)
    return text_encoder_rate(arguments, rate, settings) if rate else None


def _schedule(arguments: ConfigTable) -> dict[str, Any]:
    name = arguments.word("lr_scheduler", "constant")
    arguments.accept("lr_scheduler_num_cycles", "lr_scheduler_power")
    if "lr_schedule" not in arguments.flags:
        if name not in SCHEDULES:
            arguments.decline("lr_scheduler", f"there is no {name}, so the rate is constant; --lr-schedule sets it")
        elif name == "cosine_with_min_lr":
            arguments.decline_unless("lr_scheduler_num_cycles", 1, "only cosine_with_restarts has cycles")
        elif name == "polynomial":
            arguments.decline_unless("lr_scheduler_power", 1, "the rate falls in a straight line")
    # A count, or below 1 a share of the run. `lr_warmup` is the GUI's percentage.
    warmup, percentage = arguments.number("lr_warmup_steps", 0), arguments.number("lr_warmup", 0, most=99)
    if warmup > 1 and warmup % 1:
        raise arguments.wrong("lr_warmup_steps", "a whole number of steps, or a share of the run below 1")
    if warmup:
        arguments.decline_unless("lr_warmup", None, "lr_warmup_steps comes first")
    warmup = warmup or percentage / 100
    return {
        "lr_schedule": SCHEDULES.get(name, "constant"),
        "lr_cycles": arguments.whole("lr_scheduler_num_cycles", 1, least=1) if name == "cosine_with_restarts" else None,
        "warmup": warmup if warmup % 1 else int(warmup),
    }


def _unet_loss(arguments: ConfigTable) -> dict[str, Any]:
    for key in FLOW_KEYS.split():
        arguments.decline_unless(key, None, "is for FLUX, and kohya ignores it for a UNet too")
    offset = arguments.number("noise_offset", 0.0, most=1)
    for key in OFFSET_KEYS if offset else ():
        arguments.decline_unless(key, None, "the offset always has the strength of noise_offset")
    return {"min_snr": arguments.number("min_snr_gamma", None) or None, "noise_offset": offset}


def _flow_loss(arguments: ConfigTable, arch: Arch, is_musubi: bool) -> dict[str, Any]:
    for key, setting in (("min_snr_gamma", "min_snr"), ("noise_offset", "noise_offset")):
        arguments.accept(key)
        if setting not in arguments.flags:
            arguments.decline_unless(key, None, f"kohya ignores it for FLUX; --{setting.replace('_', '-')} applies it")
    is_flux1 = arch.takes_guidance and not is_musubi
    if arguments.word("model_prediction_type", "sigma_scaled" if is_flux1 else "raw") != "raw":
        arguments.decline("model_prediction_type", "the model predicts the velocity, as with raw")
    if is_musubi:
        arguments.decline_unless("guidance_scale", 1, "musubi-tuner trains at 1; --guidance sets it")
    guidance = None if is_musubi else arguments.number("guidance_scale", 3.5 if is_flux1 else None)
    return {"guidance": guidance, "timesteps": _timesteps(arguments, arch, 1.0 if is_musubi else 3.0)}


def _timesteps(arguments: ConfigTable, arch: Arch, default_shift: float) -> str | None:
    name, scheme = arguments.word("timestep_sampling", "sigma"), arguments.word("weighting_scheme", "none")
    shift = arguments.number("discrete_flow_shift", default_shift)
    arguments.accept("sigmoid_scale", "logit_mean", "logit_std", "mode_scale")
    if scheme not in ("none", "uniform", "logit_normal"):
        arguments.decline("weighting_scheme", "times are drawn as --timesteps says, and all weigh the same")
    if "timesteps" in arguments.flags:
        return None
    if name == "sigma" and scheme == "logit_normal":
        for key, usual in (("logit_mean", 0), ("logit_std", 1)):
            arguments.decline_unless(key, usual, "the logits are drawn from the standard normal distribution")
    elif name not in ("sigma", "uniform"):
        arguments.decline_unless("sigmoid_scale", 1, "the logits are drawn from the standard normal distribution")
    if name in TIMESTEPS:
        return TIMESTEPS[name]
    if name not in ("sigma", "shift"):
        if name not in arch.names.shift.split():
            arguments.decline("timestep_sampling", f"the model's own shift is used, and not {name}; see --timesteps")
        return "shifted"
    is_uniform = name == "sigma" and scheme != "logit_normal"
    if shift == 1:
        return "uniform" if is_uniform else "logit-normal"
    arguments.decline("discrete_flow_shift", "the shift is the model's own, which may follow the image's size")
    return "shifted-uniform" if is_uniform else "shifted"


def read_saving(arguments: ConfigTable, settings: Mapping[str, Any]) -> dict[str, Any]:
    kinds = ("diffusers", "diffusers_safetensors") if settings.get("full") else "safetensors"
    written = "a whole model is saved as a diffusers folder" if settings.get("full") else "it is saved as safetensors"
    arguments.decline_unless("save_model_as", kinds, f"{written}; `latentsmith export` makes other formats")
    steps, epochs = (arguments.whole(f"save_every_n_{unit}", 0) for unit in ("steps", "epochs"))
    if (saves := arguments.whole("save_n_epoch_ratio", 0)) and "epochs" in settings:
        epochs = settings["epochs"] // saves or 1
    elif saves:
        arguments.decline("save_n_epoch_ratio", "it needs max_train_epochs; --save-every sets the steps between saves")
    last_steps, last_epochs = (arguments.whole(f"save_last_n_{unit}", 0) for unit in ("steps", "epochs"))
    if steps and epochs and not arguments.flags.keys() & {"save_every", "save_every_epochs"}:
        arguments.decline("save_every_n_steps", "a run saves at one interval, which is save_every_n_epochs")
    if epochs:
        arguments.decline_unless("save_last_n_steps", None, "the run saves by epochs")
        saving = {"save_every_epochs": epochs, "keep_loras": last_epochs or None}
    else:
        arguments.decline_unless("save_last_n_epochs", None, "the run saves by steps")
        # They keep each checkpoint that is at most that many steps old.
        saving = {"save_every": steps or None, "keep_loras": last_steps // steps + 1 if steps and last_steps else None}
    return saving | {"save_dtype": _precision(arguments, "save_precision")}
