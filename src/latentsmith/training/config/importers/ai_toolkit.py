"""An ai-toolkit job: what it trains, on which model, and where the result goes. Defaults here are ai-toolkit's."""

import glob
import os
from typing import Any

from latentsmith.training.config.documents import Document
from latentsmith.training.config.importers import ai_toolkit_keys as keys
from latentsmith.training.config.importers.ai_toolkit_data import read_datasets, read_previews
from latentsmith.training.config.importers.ai_toolkit_train import in_updates, read_dtype, read_text_encoder, read_train
from latentsmith.training.config.importers.architectures import (
    FLOW,
    GUIDANCE_DISTILLED,
    UNET,
    Arch,
    found_arch,
    job_names,
    release_of,
)
from latentsmith.training.config.importers.choices import (
    NEVER,
    WHOLE_RANK,
    convolution_settings,
    has_tracker,
    lokr_factor,
    run_folder,
    run_name,
)
from latentsmith.training.config.importers.devices import choose_device
from latentsmith.training.config.importers.tables import ConfigTable, ImportContext, NestedTables
from latentsmith.training.config.settings import NONE

TRAINERS = ("sd_trainer", "diffusion_trainer", "ui_trainer")
OTHER_GOALS = ("adapter", "embedding", "decorator", "slider", "do_lorm")
ARCHS = {
    **dict.fromkeys(("sd1", "sd15", "sdxl"), UNET),
    **dict.fromkeys(("flux", "flex1"), GUIDANCE_DISTILLED),
}
LEGACY_ARCHS = {"is_xl": "sdxl", "is_flux": "flux", "is_v2": "sd2", "is_v3": "sd3"} | {
    f"is_{name}": name for name in ("pixart", "pixart_sigma", "auraflow", "lumina2", "vega", "ssd")
}
QUANTIZATIONS = dict.fromkeys(("qfloat8", "float8", "qfloat8_e4m3fn"), "fp8")
QUANTIZATIONS |= {"qint8": "int8", "int8": "int8", "nf4": "nf4"}


def recognise(document: Document) -> str | None:
    return "an ai-toolkit job" if "job" in document or isinstance(document.get("config"), dict) else None


def translate(context: ImportContext, document: Document) -> dict[str, Any]:
    context.substitutes = True
    top = ConfigTable(context, document)
    config = top.table("config")
    context.name = run_name(config, "name")
    process = _process(top, config)
    model, train = process.table("model"), process.table("train")
    arch, settings = _model(model, train)
    settings |= _network(process, arch)
    settings |= read_train(train, arch.is_flow, arch.takes_guidance)
    location = os.path.expanduser(str(context.flags.get("model", settings["model"] or "")))
    settings["text_encoder_lr"] = read_text_encoder(train, arch, location, settings)
    settings |= _save(process.table("save"), train, arch, settings["full"])
    settings |= read_datasets(process, train)
    settings |= read_previews(process.table("sample"), train, arch.is_flow, arch.takes_negative)
    holder = NestedTables(config, process)
    settings |= {
        "out": _out(holder["training_folder"], process.text("name") or context.name, config),
        "device": choose_device(holder["device"]),
        "seed": holder["training_seed"].whole("training_seed", None),
        "trigger": process.text("trigger_word"),
        "log_with": _trackers(process.table("logging"), holder["log_dir"]),
    }
    train.close(keys.TRAIN)
    process.close(keys.PROCESS)
    config.close()
    top.close(keys.JOB)
    return settings


def _process(top: ConfigTable, config: ConfigTable) -> ConfigTable:
    if (job := top.word("job", "extension")) != "extension":
        raise top.error("job", f"is {job!r}. Only training jobs are run: `job: extension`, of the type sd_trainer.")
    processes = config.tables("process")
    if len(processes) != 1:
        advice = "Put each in a file of its own." if processes else "It holds the model, the datasets and the rest."
        raise config.error("process", f"must list one process, and lists {len(processes)}. {advice}")
    process = processes[0]
    if (kind := process.word("type", TRAINERS[0])) not in TRAINERS:
        raise process.error("type", f"is {kind!r}. The types that are run are {', '.join(TRAINERS)}.")
    for key in OTHER_GOALS:
        if process.is_on(key):
            raise process.error(key, "asks for something other than a LoRA or a whole denoiser. Take it out.")
    return process


def _arch(model: ConfigTable, train: ConfigTable, location: str) -> Arch:
    legacy = [key for key in LEGACY_ARCHS if model.switch(key)]
    key = legacy[0] if legacy and "arch" not in model else "arch"
    name = model.word("arch").partition(":")[0] or LEGACY_ARCHS.get(key)
    others = job_names() if name and name not in ARCHS else ()
    archs = ARCHS | {each: Arch.of(names) for names in others for each in names.archs}
    if name and name not in archs:
        raise model.error(key, f"asks for {name!r}, which latentsmith does not train. It trains {', '.join(archs)}.")
    for other in legacy:
        if LEGACY_ARCHS[other] != name:
            model.decline(other, f"{key} comes first")
    arch = archs[name] if name else FLOW if train.word("noise_scheduler") == "flowmatch" else UNET
    found = found_arch(location, is_flag="model" in model.flags)
    if found is None or found.is_flow == arch.is_flow:
        return arch
    if name:
        network = "transformer" if found.is_flow else "UNet"
        model.decline(key, f"the model's own files say what it is, and it has a {network}")
    return found


def _model(model: ConfigTable, train: ConfigTable) -> tuple[Arch, dict[str, Any]]:
    # The parts are never loaded together, and are quantized as they load, which is what low_vram asks for.
    model.accept("low_vram")
    location = model.model("name_or_path", "model")
    arch = _arch(model, train, os.path.expanduser(str(model.flags.get("model", location or ""))))
    options, quantizes = model.table("model_kwargs"), model.switch("quantize")
    if options.switch("edit"):
        raise options.error("edit", "gives references to a model that was released without them. Take it out.")
    holders = NestedTables(options, model)
    vae, text_encoder = holders["vae_path"].model("vae_path", "vae"), model.model("te_name_or_path", "text_encoder")
    text_encoder = text_encoder or holders["text_encoder_path"].model("text_encoder_path", "text_encoder")
    if location and (file := _denoiser_in(location, options.text("checkpoint_filename"), arch)):
        own_vae = os.path.join(location, "ae.safetensors")
        location, vae = file, vae or (own_vae if os.path.isfile(own_vae) else None)
    elif alias := arch.names.repacks.get(location or ""):
        model.decline("name_or_path", f"holds ComfyUI's files in several precisions, so {alias} is used")
        location = alias
    extras = _extras(model, location) if arch.names.reads_extras else None
    is_file = (location or "").endswith(".safetensors")
    settings: dict[str, Any] = {
        "model": location,
        "release": release_of(model.word("arch")) if is_file else None,
        "vae": vae or extras,
        "text_encoder": text_encoder or extras,
        "training_adapter": model.model("assistant_lora_path", "training_adapter") or NONE,
        "match_target_size": options.switch("match_target_res", arch.names.matches_target),
        "quantize": _quantization(model, "qtype", quantizes, "quantize"),
        "quantize_text": _quantization(model, "qtype_te", model.switch("quantize_te", quantizes), "quantize_text"),
        "compile": "on" if any([model.switch("compile"), model.switch("block_compile")]) else None,
    }
    offloads = model.switch("layer_offloading", model.switch("auto_memory"))
    for name, part in (("offload", "transformer"), ("offload_text", "text_encoder")):
        share = model.number(f"layer_offloading_{part}_percent", 1.0, most=1)
        settings[name] = share if offloads else 0.0 if "layer_offloading" in model else None
    options.accept("checkpoint_filename")
    options.close(keys.MODEL_OPTIONS)
    model.close(keys.MODEL)
    return arch, settings


def _extras(model: ConfigTable, location: str | None) -> str | None:
    """The model that lends its VAE and text encoder. ai-toolkit passes it over for a folder that has its own."""
    if not location or os.path.isdir(os.path.join(location, "text_encoder")):
        model.accept("extras_name_or_path")
        return None
    extras = model.model("extras_name_or_path", "")
    return None if extras == location else extras


def _denoiser_in(location: str, named: str | None, arch: Arch) -> str | None:
    """The file that ai-toolkit takes from a folder or a repo, unless that is a whole model and the job names none."""
    if named and not location.endswith(".safetensors"):
        return os.path.join(location, named) if os.path.isdir(location) else f"{location}/{named}"
    if glob.glob(os.path.join(glob.escape(location), "*model_index.json")):  # A modular pipeline's, too.
        return None
    files = glob.glob(os.path.join(glob.escape(location), arch.names.file or "*.safetensors"))
    return files[0] if len(files) == 1 and arch.names.archs else None


def _quantization(model: ConfigTable, key: str, is_on: bool, setting: str) -> str:
    name, _, adapter = model.word(key, "qfloat8").partition("|")
    if not is_on or setting in model.flags:
        return "none"
    if adapter:
        model.decline(key, "no accuracy recovery adapter is applied")
    if name in QUANTIZATIONS:
        return QUANTIZATIONS[name]
    nearest = "nf4" if name.endswith(tuple("1234")) else "int8"
    model.decline(key, f"there is no {name}, so {nearest} is used")
    return nearest


def _network(process: ConfigTable, arch: Arch) -> dict[str, Any]:
    network, flags = process.table("network"), process.flags
    if "network" not in process:
        if "full" not in flags:
            process.context.notes.append("The job has no network, so the whole denoiser is trained.")
        return {"full": True}
    if flags.get("full"):
        network.drop("--full trains the whole denoiser")
        return {"full": True}
    if (kind := network.word("type", "lora")) not in ("lora", "locon", "lokr", "dora"):
        raise network.error("type", f"is {kind!r}, which is not trained. Change it to lora, lokr or dora.")
    adapter = flags.get("adapter", kind.replace("locon", "lora"))
    network.accept("lokr_full_rank", "lokr_factor", "old_lokr_format", "lorm", "split_multistage_loras")
    rank = network.whole("rank", network.whole("linear", 4, least=1), least=1)
    network.decline_unless("linear", rank, "rank comes first")
    alpha: float | None = network.number("linear_alpha", network.number("alpha", 1.0)) or rank
    conv = network.whole("conv", 0)
    conv_alpha = network.number("conv_alpha", 0) or conv
    if kind == adapter == "lokr" and network.switch("lokr_full_rank", True):  # It then reads no rank and no alpha.
        rank, alpha, conv, conv_alpha = WHOLE_RANK, None, WHOLE_RANK * (not arch.is_flow), WHOLE_RANK
        network.accept("transformer_only")
    elif arch.is_flow:
        for key in ("linear_alpha", "alpha") if "alpha" not in flags else ():
            network.decline_unless(key, rank, "ai-toolkit ignores it for this model: the scale is 1; see --alpha")
        for key in ("conv", "conv_alpha"):
            network.decline_unless(key, None, "this model has no convolutions")
        network.decline_unless("transformer_only", True, "the LoRA adapts the blocks' linear layers")
        alpha, conv = None, 0
    else:
        network.accept("transformer_only")
    options = network.table("network_kwargs")
    settings = {
        "full": False,
        "adapter": adapter,
        "lokr_factor": lokr_factor(network, "lokr_factor") if adapter == "lokr" else None,
        "rank": rank,
        "alpha": alpha,
        "only_layers": _layers(options, "only_if_contains"),
        "skip_layers": _layers(options, "ignore_if_contains"),
        "init_lora": network.location("pretrained_lora_path", "init_lora"),
    }
    options.close(keys.NETWORK)
    network.close(keys.NETWORK)
    return settings | convolution_settings(rank, alpha or rank, conv, conv_alpha)


def _layers(options: ConfigTable, key: str) -> list[str] | None:
    """ai-toolkit puts prefixes of its own before a layer's path, and also matches it with `$$` for dots."""
    words = [word.replace("$$", ".").replace("lora_unet.", "unet.") for word in options.texts(key)]
    fused = ("transformer.double_blocks", "transformer.single_blocks")
    return [word.removeprefix("transformer.") if word.startswith(fused) else word for word in words] or None


def _save(save: ConfigTable, train: ConfigTable, arch: Arch, is_full: bool) -> dict[str, Any]:
    if save.word("save_format", "diffusers" if arch.is_flow else "safetensors") != "diffusers" and is_full:
        save.decline("save_format", "a whole model is saved as a diffusers folder; `latentsmith export` makes one file")
    if not save.asks_for("push_to_hub"):
        save.accept("hf_repo_id", "hf_private")
    settings = {
        "save_dtype": read_dtype(save, "float16"),
        "save_every": in_updates(save.whole("save_every", 1000), train) or NEVER,
        "keep_loras": max(save.whole("max_step_saves_to_keep", 5, least=-1), 0) or None,
    }
    save.close(keys.SAVE)
    return settings


def _out(table: ConfigTable, name: str | None, config: ConfigTable) -> str | None:
    context = table.context
    if "out" in context.flags:
        return None
    if not name:
        raise config.error("name", "is missing. It names the run's folder; or give --out.")
    out = run_folder(table, "training_folder", name)
    stem = glob.escape(os.path.join(out, name))
    saves = sorted(glob.glob(f"{stem}_[0-9]*.safetensors")) + glob.glob(f"{stem}.safetensors") * (name != "lora")
    if saves and "init_lora" not in context.flags:
        context.notes.append(f"ai-toolkit's run in {out} is not resumed. To start from it, add --init-lora {saves[-1]}")
    return out


def _trackers(logging: ConfigTable, holder: ConfigTable) -> list[str] | None:
    asked = (("wandb", logging, "use_wandb"), ("tensorboard", holder, "log_dir"))
    trackers = [name for name, table, key in asked if table.is_on(key) and has_tracker(table, key, name)]
    if "tensorboard" in trackers:
        holder.decline("log_dir", "TensorBoard's files go in the run folder")
    logging.close(keys.LOGGING)
    return trackers or None
