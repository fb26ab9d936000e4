"""The network of kohya's and musubi-tuner's training arguments. Defaults here are theirs."""

import re
from typing import Any

from latentsmith.training.config.importers import kohya_keys as keys
from latentsmith.training.config.importers.architectures import Arch, job_names, trained_families
from latentsmith.training.config.importers.choices import WHOLE_RANK, convolution_settings, lokr_factor
from latentsmith.training.config.importers.tables import ConfigTable

LYCORIS = "lycoris.kohya"
MODULES = ("lora", "lora_flux", "lokr", "loha", LYCORIS)
NEARLY_LORA = ("lora_fa", "dylora")  # They write plain LoRAs, which they train in another way.
GUI_TYPES = {"standard": "lora", "kohya locon": "lora", "flux1": "lora_flux", "lora-fa": "lora_fa"}
GUI_TYPES |= {"kohya dylora": "dylora"} | dict.fromkeys(
    ("locon", "lycoris/locon", "lycoris/lokr", "lycoris/loha"), LYCORIS
)
ALGORITHMS = {"lora": "lora", "locon": "lora", "lokr": "lokr", "loha": "loha"}
GUI_WITHOUT_CONVOLUTIONS = ("standard", "flux1", "lora-fa")
FLUX1_BLOCKS = {"double": 19, "single": 38}


def network_module(arguments: ConfigTable, is_musubi: bool) -> str | None:
    """Without its package. Nothing is imported: it is only a name."""
    key = "lora_type" if "lora_type" in arguments else "network_module"
    name = arguments.word(key)
    module = GUI_TYPES.get(name, name) if key == "lora_type" else re.sub(r"^(musubi_tuner\.)?networks\.", "", name)
    is_video = is_musubi and module == "lora" and "model_version" not in arguments  # That is HunyuanVideo's.
    is_known = module in ("", *MODULES, *NEARLY_LORA) or any(each.module == module for each in job_names())
    if is_video or not is_known:
        raise arguments.error(
            key, f"is {name!r}, and latentsmith trains LoRA, LoKr, LoHa and DoRA for {trained_families()}."
        )
    if module in NEARLY_LORA:
        arguments.decline(key, "a plain LoRA is trained")
    return module or None


def read_network(
    arguments: ConfigTable, module: str | None, arch: Arch, is_musubi: bool, is_gui: bool
) -> dict[str, Any]:
    flags = arguments.flags
    own = [key for key in ("network_dim", "network_alpha", "network_args", "network_weights") if key in arguments]
    is_fine_tune = "model_version" not in arguments and any(map(arguments.asks_for, keys.MUSUBI_FINE_TUNING.split()))
    is_lora = module or own or (is_musubi and not is_fine_tune) or flags.keys() & {"rank", "alpha", "init_lora"}
    arguments.accept("network_train_unet_only", "network_dim", "network_alpha", "network_args", "network_weights")
    if flags.get("full", not is_lora):
        if "full" not in flags:
            arguments.context.notes.append("The file has no network_module, so the whole denoiser, alone, is trained.")
        for key in own + ["network_module"] * ("network_module" in arguments):
            arguments.decline(key, "--full trains the whole denoiser")
        return {"full": True}
    options = arguments if is_gui else arguments.pairs("network_args")
    options.accept("verbose", "bypass_mode", "split_qkv")
    adapter = _adapter(arguments, options, module)
    rank = arguments.whole("network_dim", 4, least=1)
    alpha = arguments.number("network_alpha", 1.0) or rank
    conv, conv_alpha = _convolutions(arguments, options, module == LYCORIS, arch, rank, alpha)
    if adapter == "lokr":  # Its users ask for whole matrices with a huge rank, and those are never scaled.
        least = 1 if options.switch("full_matrix") else WHOLE_RANK
        rank, alpha = (WHOLE_RANK, WHOLE_RANK) if rank >= least else (rank, alpha)
        conv, conv_alpha = (WHOLE_RANK, WHOLE_RANK) if conv >= least else (conv, conv_alpha)
    start = arguments.location("network_weights", "init_lora")
    is_from_weights = start and arguments.switch("dim_from_weights")
    settings = {
        "adapter": adapter,
        "lokr_factor": lokr_factor(options, "factor") if adapter == "lokr" else None,
        "rank": rank,
        "alpha": None if is_from_weights else alpha,
        "skip_layers": _skipped_blocks(options) if arch.is_flow else None,
        "init_lora": start,
    }
    if not is_gui:
        options.close(keys.NETWORK)
    return settings | convolution_settings(rank, alpha, conv, conv_alpha)


def _adapter(arguments: ConfigTable, options: ConfigTable, module: str | None) -> str:
    named = arguments.word("lora_type").removeprefix("lycoris/") or module or ""
    if (algorithm := options.word("algo", ALGORITHMS.get(named, "lora"))) not in ALGORITHMS:
        raise options.error("algo", f"is {algorithm!r}, which is not trained. Change it to lora, lokr or loha.")
    adapter = ALGORITHMS[algorithm]
    options.accept("factor", "full_matrix", "wd_on_output", *["decompose_both"] * (adapter != "lokr"))
    if module == LYCORIS and adapter == "lora" and options.switch("dora_wd"):
        options.decline_unless("wd_on_output", True, "a DoRA has a magnitude for each output")
        adapter = "dora"
    return str(arguments.flags.get("adapter", adapter))


def _convolutions(
    arguments: ConfigTable, options: ConfigTable, is_lycoris: bool, arch: Arch, rank: int, alpha: float
) -> tuple[int, float]:
    """Their rank, which is 0 if they are not adapted, and their alpha."""
    key = "lycoris_preset" if options is arguments else "preset"
    options.accept(key, "conv_dim", "conv_alpha")
    preset = options.word(key, "full") if is_lycoris else "full"
    if preset not in ("full", "attn-mlp"):
        options.decline(key, "the LoRA adapts the transformer blocks; --only-layers and --convolutions choose others")
    if preset != "full" or arguments.word("lora_type") in GUI_WITHOUT_CONVOLUTIONS:
        return 0, 0
    if arch.is_flow:
        options.decline_unless("conv_dim", None, "this model has no convolutions")
        return 0, 0
    conv = options.whole("conv_dim", rank * is_lycoris)
    return conv, options.number("conv_alpha", alpha if is_lycoris else 1.0) or conv


def _skipped_blocks(options: ConfigTable) -> list[str] | None:
    if (kinds := options.word("train_blocks", "all")) not in ("all", *FLUX1_BLOCKS):
        raise options.wrong("train_blocks", "all, double or single")
    skipped = []
    for kind, count in FLUX1_BLOCKS.items():
        text = options.word(key := f"train_{kind}_block_indices", "all").replace(" ", "")
        if kinds not in ("all", kind) or text == "none":
            skipped.append(f"{kind}_blocks.")
        elif text != "all":
            if not re.fullmatch(r"(\d{1,3}(-\d{1,3})?(,|$))+", text):
                raise options.wrong(key, "all, none, or numbers and ranges such as 0,4-7")
            spans = [list(map(int, span.split("-"))) for span in text.strip(",").split(",")]
            unchosen = (index for index in range(count) if not any(span[0] <= index <= span[-1] for span in spans))
            skipped += [f"{kind}_blocks.{index}." for index in unchosen]
    return skipped or None
