"""The training arguments of sd-scripts and musubi-tuner: a `--config_file`, or the JSON of bmaltais's GUI.

Defaults here are theirs.
"""

import os
import re
from typing import Any

from latentsmith.training.config.documents import Document
from latentsmith.training.config.importers import kohya
from latentsmith.training.config.importers import kohya_keys as keys
from latentsmith.training.config.importers.architectures import (
    GUIDANCE_DISTILLED,
    UNET,
    Arch,
    found_arch,
    job_names,
    opened,
    trained_families,
)
from latentsmith.training.config.importers.choices import has_tracker, run_folder, run_name
from latentsmith.training.config.importers.kohya_network import network_module, read_network
from latentsmith.training.config.importers.kohya_prompts import read_previews
from latentsmith.training.config.importers.kohya_train import read_saving, read_text_encoder, read_train
from latentsmith.training.config.importers.tables import ConfigTable, ImportContext, same
from latentsmith.training.config.settings import NONE, TrainSettings

LEAST_HINTS = 3
# Other names for a key: in a dataset file, in older versions, and in the GUI.
RENAMED = {
    "train_batch_size": "batch_size",
    "dataset_repeats": "num_repeats",
    "caption_extention": "caption_extension",
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "image_folder": "train_data_dir",
    "lora_network_weights": "network_weights",
    "sdxl_no_half_vae": "no_half_vae",
    "flux1_clip_l": "clip_l",
    "flux1_t5xxl": "t5xxl",
    "flux_fused_backward_pass": "fused_backward_pass",
}
TEXT_ENCODERS = ("clip_l", "t5xxl", "text_encoder", "text_encoder1", "text_encoder2")
FIRST_SHARD = r"0*1-of-[0-9]+\.safetensors$"


def _flattened(document: Document) -> Document:
    """Sections mean nothing to them, and a later value replaces an earlier one. Each key remembers its section."""
    flat = Document()
    flat.repeated = list(document.repeated)
    for name, section in document.items():
        is_section = isinstance(section, Document)
        table, prefix = (section, f"{document.typed_keys[name]}.") if is_section else (document, "")
        flat.repeated += table.repeated * is_section
        for typed in table if is_section else [name]:
            key, value = RENAMED.get(typed, typed), table[typed]
            if key in flat and value in (None, ""):
                continue
            flat.repeated += [key] * (flat.get(key) not in (None, "", value))
            flat[key], flat.typed_keys[key] = value, prefix + table.typed_keys[typed]
    return flat


def recognise(document: Document) -> str | None:
    """A file of our own may hold a key of theirs by mistake, so the keys that only one side has are counted."""
    found = {key for table in (document, *document.values()) if isinstance(table, Document) for key in table}
    plain = {key for key, value in document.items() if not isinstance(value, Document)}
    ours = len(plain & TrainSettings.model_fields.keys() - set(keys.SHARED.split()))
    signs, hints = (len(found.intersection(each.split())) for each in (keys.SIGNS, keys.HINTS))
    if not (signs + hints > ours if signs else hints >= LEAST_HINTS and not ours):
        return None
    module = str(_flattened(document).get("network_module")).strip().lower().rpartition(".")[2]
    is_musubis = module.startswith("lora_") and any(each.module == module for each in job_names())
    if found.intersection(keys.MUSUBI_SIGNS.split()) or is_musubis:
        return "musubi-tuner's training arguments"
    return "the settings of kohya's GUI" if {"max_resolution", "lora_type"} & found else "kohya's training arguments"


def translate(context: ImportContext, document: Document) -> dict[str, Any]:
    flat = _flattened(document)
    is_musubi, is_gui = "musubi" in context.program, "GUI" in context.program
    _refuse_other_goals(ConfigTable(context, flat))
    arguments = ConfigTable(context, _in_use(flat) if is_gui else flat)
    arguments.accept(*keys.HARMLESS.split(), *" ".join(keys.OTHER_GOALS.values()).split(), "model_type")
    arguments.tune(keys.TUNING)
    module = network_module(arguments, is_musubi)
    settings = _model(arguments)
    location = os.path.expanduser(str(context.flags.get("model", settings["model"] or "")))
    arch = _arch(arguments, module, location, is_musubi)
    settings |= _model_options(arguments, arch, location, is_musubi)
    settings |= read_network(arguments, module, arch, is_musubi, is_gui)
    settings |= read_train(arguments, arch, is_musubi)
    if not is_musubi and not settings.get("full"):
        settings["text_encoder_lr"] = read_text_encoder(arguments, arch, location, settings)
    settings |= read_saving(arguments, settings)
    settings |= kohya.read_datasets(arguments)
    settings |= read_previews(arguments, arch, is_musubi, is_gui)
    settings |= {"out": _out(arguments), "log_with": _trackers(arguments)}
    arguments.close(keys.ARGUMENTS, keys.NETWORK, kohya.UNSUPPORTED)
    return settings


def _in_use(flat: Document) -> Document:
    """Without the GUI's widgets that it would not pass on."""
    unused = keys.GUI_STATE.split() + keys.GUI_FLUX.split() * same(flat.get("flux1_checkbox"), None)
    unused += ["no_half_vae"] * all(same(flat.get(key), None) for key in ("sdxl", "sdxl_checkbox"))
    unused += ["noise_offset" if same(flat.get("noise_offset_type"), "multires") else "multires_noise_iterations"]
    for key in [key for key in flat if key in unused or key.startswith(keys.GUI_PREFIXES)]:
        del flat[key]
    return flat


def _refuse_other_goals(arguments: ConfigTable) -> None:
    ending = "latentsmith trains only the denoisers of its own families, on a dataset of images."
    is_idle = arguments.has("sd3_checkbox") and not arguments.asks_for("sd3_checkbox")  # The GUI keeps every path.
    for goal, names in keys.OTHER_GOALS.items():
        for key in names.split():
            if arguments.asks_for(key) and not (key == "clip_g" and is_idle):
                raise arguments.error(key, f"{goal}. {ending}")
    if (kind := arguments.word("model_type", "flux")) != "flux":
        raise arguments.error("model_type", f"is {kind!r}. {ending}")


def _model(arguments: ConfigTable) -> dict[str, Any]:
    model = "dit" if "dit" in arguments else "pretrained_model_name_or_path"
    vae = "ae" if "ae" in arguments else "vae"
    if vae == "ae":
        arguments.decline_unless("vae", (None, arguments.word("ae")), "ae comes first")
    encoders = [_text_encoder(arguments, key) for key in TEXT_ENCODERS]
    arguments.accept("ae", "vae")
    return {
        "model": _denoiser(arguments.model(model, "model")),
        "preview_model": _denoiser(arguments.model("turbo_dit", "preview_model")),
        "vae": arguments.model(vae, "vae"),
        "text_encoder": list(filter(None, encoders)) or None,
    }


def _denoiser(location: str | None) -> str | None:
    """musubi-tuner may be given a diffusers model's transformer, or its first shard, where we take the model."""
    if not location:
        return None
    folder = os.path.dirname(location) if re.search(FIRST_SHARD, location) else location
    model, name = os.path.split(folder)
    return model if name == "transformer" and os.path.isfile(os.path.join(model, "model_index.json")) else location


def _text_encoder(arguments: ConfigTable, key: str) -> str | None:
    """musubi-tuner is given the first of an encoder's shards, where we take their folder."""
    location = arguments.model(key, "text_encoder")
    if not location or not re.search(FIRST_SHARD, location):
        return location
    if not os.path.isfile(os.path.join(folder := os.path.dirname(location), "config.json")):
        raise arguments.error(key, "is one shard of several. Put their config.json and their index beside them.")
    return folder


def _arch(arguments: ConfigTable, module: str | None, location: str, is_musubi: bool) -> Arch:
    """The script that was run is not in the file, but each has keys of its own."""
    arguments.accept("flux1_checkbox")
    if is_musubi and module != "lora_flux":
        arch = _musubi_arch(arguments, module, location)
    else:
        is_flux = module == "lora_flux" or any(map(arguments.asks_for, keys.FLUX_SIGNS.split()))
        arch = GUIDANCE_DISTILLED if is_flux else UNET
    found = found_arch(location, is_flag="model" in arguments.flags or not (module or arch.is_flow))
    return arch if found is None or found.is_flow == arch.is_flow else found


def _musubi_arch(arguments: ConfigTable, module: str | None, location: str) -> Arch:
    """A LoRA's module says which model it is for. Otherwise a model_version does, or the model's own files."""
    known = [each for each in job_names() if each.module]
    named = [each for each in known if each.module == module]
    if not named and "model_version" not in arguments:
        family = opened(location)
        named = [each for each in known if family and each in family.job_names]
    if len(named) == 1 and not named[0].versions:
        return Arch.of(named[0])
    if module and not named and "model_version" not in arguments:
        problem = f"does not say what model it is for, and dit is not known to be one of {trained_families()}."
        raise arguments.error("network_module", problem)
    versions = {version: each for each in known for version in each.versions}
    if (version := arguments.word("model_version")) not in versions:
        raise arguments.wrong("model_version", f"one of {', '.join(filter(None, versions))}")
    return Arch.of(versions[version])


def _model_options(arguments: ConfigTable, arch: Arch, location: str, is_musubi: bool) -> dict[str, Any]:
    if arguments.switch("v_parameterization"):
        family = None if "model_yaml" in arguments.flags else opened(location)
        if not family or family.process.config.get("prediction_type") != "v_prediction":
            arguments.decline("v_parameterization", "the model's scheduler, or --model-yaml, says what it predicts")
    is_fp8 = {key: arguments.switch(key) for key in ("fp8_base", "fp8_base_unet", "fp8_scaled")}
    is_text_fp8 = [arguments.switch(key) for key in ("fp8_text_encoder", "fp8_t5", "fp8_llm", "fp8_vl")]
    is_text_fp8.append(is_fp8["fp8_base"] and not is_fp8["fp8_base_unet"] and not is_musubi)
    compiles = [arguments.switch(key) for key in ("torch_compile", "compile")]
    return {
        "clip_skip": _clip_skip(arguments, arch, location),
        "max_token_length": _max_token_length(arguments, arch),
        "quantize": "fp8" if any(is_fp8.values()) else "none",
        "quantize_text": "fp8" if any(is_text_fp8) else None,
        "offload": _offload(arguments, arch),
        "training_adapter": _training_adapter(arguments) if is_musubi else None,
        "compile": "on" if any(compiles) else None,
    }


def _training_adapter(arguments: ConfigTable) -> str:
    """musubi-tuner's users give one as the only base_weights, at full strength."""
    key, strengths = "base_weights", arguments.items("base_weights_multiplier")
    files = [] if "training_adapter" in arguments.flags else arguments.texts(key)
    if len(files) == 1 and all(same(each, 1) for each in strengths):
        arguments.decline(key, "is the training adapter, which is off for previews, where musubi-tuner leaves it on")
        return arguments.find(key, files[0])
    if files:
        arguments.decline(key, "only one file, at a multiplier of 1, is taken for the training adapter")
    arguments.accept(key)
    return NONE


def _clip_skip(arguments: ConfigTable, arch: Arch, location: str) -> int | None:
    """kohya applies it to SD1.5 alone, where 1 is the model's own last layer."""
    if (skip := arguments.whole("clip_skip", 1)) <= 1 or "clip_skip" in arguments.flags:
        return None
    if arch.is_flow or ((family := opened(location)) and len(family.text.encoders) > 1):
        arguments.decline("clip_skip", "kohya ignores it for this model, and so it is ignored here")
        return None
    return skip


def _max_token_length(arguments: ConfigTable, arch: Arch) -> int | None:
    if (length := arguments.whole("max_token_length", 0)) not in (0, 75, 150, 225):
        raise arguments.wrong("max_token_length", "75, 150 or 225")
    if arch.is_flow and length > 75:
        arguments.decline("max_token_length", "kohya ignores it for FLUX, and so it is ignored here")
    return length if length > 75 and not arch.is_flow else None


def _offload(arguments: ConfigTable, arch: Arch) -> float | None:
    if not (count := arguments.whole("blocks_to_swap", 0)):
        return None
    if not arch.is_flow:
        arguments.decline("blocks_to_swap", "kohya ignores it for a UNet; --offload sets a share of the blocks")
        return None
    return round(min(count / arch.names.blocks, 1), 2)


def _out(arguments: ConfigTable) -> str | None:
    """A folder of its own, since all their runs share output_dir."""
    arguments.accept("output_dir", "output_name")
    if "out" in arguments.flags or not ("output_dir" in arguments or "output_name" in arguments):
        return None
    return run_folder(arguments, "output_dir", run_name(arguments, "output_name") or "last")


def _trackers(arguments: ConfigTable) -> list[str] | None:
    default = "wandb" if arguments.switch("use_wandb") else "tensorboard" if arguments.text("logging_dir") else ""
    if (name := arguments.word("log_with", default)) not in ("", "tensorboard", "wandb", "all"):
        raise arguments.wrong("log_with", "tensorboard, wandb or all")
    key = next((key for key in ("log_with", "use_wandb") if arguments.asks_for(key)), "logging_dir")
    trackers = [
        each for each in ("tensorboard", "wandb") if name in (each, "all") and has_tracker(arguments, key, each)
    ]
    if trackers:
        arguments.decline_unless("logging_dir", None, "the tracker's files go in the run folder")
    return trackers or None
