"""The sample prompts of sd-scripts and musubi-tuner: lines with options, or TOML or JSON. Defaults are theirs."""

import re
from pathlib import Path
from typing import Any

from latentsmith.data import names
from latentsmith.training.config.documents import Document, read_text, read_values
from latentsmith.training.config.importers import kohya_keys as keys
from latentsmith.training.config.importers.architectures import Arch
from latentsmith.training.config.importers.choices import MAX_PREVIEWS, NEVER
from latentsmith.training.config.importers.tables import ConfigTable, NestedTables

OPTIONS = (
    {"w": "width", "h": "height", "d": "seed", "s": "sample_steps", "l": "scale", "g": "guidance_scale"}
    | {"n": "negative_prompt", "ss": "sample_sampler", "cn": "controlnet_image", "fs": "flow_shift"}
    | {"ci": "control_image_path", "f": "frame_count", "i": "image_path", "ei": "end_image_path", "of": "one_frame"}
    | {"ctr": "cfg_trunc_ratio", "rcfg": "renorm_cfg"}
)
KEY = "sample_prompts"


def read_previews(arguments: ConfigTable, arch: Arch, is_musubi: bool, is_gui: bool) -> dict[str, Any]:
    flags = arguments.flags
    steps, epochs = (arguments.whole(f"sample_every_n_{unit}", 0) for unit in ("steps", "epochs"))
    if steps and epochs:
        arguments.decline("sample_every_n_steps", "sample_every_n_epochs comes first, as it does in kohya")
    steps = steps or NEVER * arguments.switch("sample_at_first")
    asked = [flags[key] for key in ("preview_every", "preview_every_epochs") if key in flags] or [steps, epochs]
    arguments.accept(KEY, "sample_sampler")
    if not any(asked):
        if not any(key in flags for key in ("preview_every", "preview_every_epochs", "preview_prompt")):
            arguments.decline_unless(KEY, None, "nothing says when to preview; --preview-every does")
        return {} if "preview_prompt" in flags else {"preview_every": 0}
    if "preview_prompt" in flags:
        arguments.decline_unless(KEY, None, "--preview-prompt takes its place")
    prompts = [] if "preview_prompt" in flags else _prompts(arguments, is_gui)
    arguments.decline_unless("sample_sampler", ("euler", "k_euler"), "previews use Euler steps, or LCM's")
    previews = [_preview(levels, arch, side=256 if is_musubi else 512) for levels in prompts]
    for table in dict.fromkeys(table for levels in prompts for table in levels.tables):
        table.close(keys.PREVIEW)
    every = {"preview_every_epochs": epochs} if epochs else {"preview_every": steps}
    return every | {"previews": previews, "preview_steps": 20 if arch.is_flow else 30}


def _prompts(arguments: ConfigTable, is_gui: bool) -> list[NestedTables]:
    """The GUI's settings hold the lines themselves."""
    context, text, path = arguments.context, arguments.text(KEY) or "", arguments.where(KEY)
    if text and not is_gui:
        if not (found := context.find(text)) or not Path(found).is_file():
            arguments.decline(KEY, "there is no such file, so captions of the dataset are previewed")
            return []
        context = context.within(Path(found))
    is_lines = is_gui or not text or not names.has_suffix(text, (".toml", ".json"))
    if is_lines:
        lines = (read_text(context.file) if text and not is_gui else text).split("\n")
        content: Any = [line for line in lines if line.strip() and not line.startswith("#")]
    else:
        content = read_values(context.file)
    shared = []
    if isinstance(content, Document):
        top = ConfigTable(context, content, path)
        shared = [top.table("prompt")]
        prompts = shared[0].tables("subset")
        top.close()
    else:
        items = [_options(each) if isinstance(each, str) else each for each in content or ()]
        prompts = ConfigTable(context, Document([(path, items)])).tables(path.lower().replace("-", "_"))
    if len(prompts) > MAX_PREVIEWS:
        raise arguments.error(KEY, f"lists {len(prompts)} previews, and the limit is {MAX_PREVIEWS}.")
    return [NestedTables(*shared, each) for each in prompts]


def _options(line: str) -> Document:
    """A line such as "a fox --w 768 --n blurry". Only --ci may be repeated."""
    prompt, *parts = re.split(r"\s--(?=[A-Za-z])", line.strip())
    pairs = [(name.lower(), value.strip()) for name, _, value in (part.partition(" ") for part in parts)]
    references = [value for name, value in pairs if name == "ci"]
    table = Document([("prompt", prompt), *((OPTIONS.get(n, n), references if n == "ci" else v) for n, v in pairs)])
    table.typed_keys |= {OPTIONS.get(name, name): f"--{name}" for name, _ in pairs}
    return table


def _preview(levels: NestedTables, arch: Arch, side: int) -> dict[str, Any]:
    multiple = 16 if arch.is_flow else 8  # They too round down.
    width, height = (levels[key].whole(key, side, least=multiple) // multiple * multiple for key in ("width", "height"))
    negative = levels["negative_prompt"].text("negative_prompt")
    if negative and not arch.takes_negative:
        levels["negative_prompt"].decline("negative_prompt", "this model takes no negative prompt")
    table = levels[key := "control_image_path"]
    references = [] if "preview_reference" in table.flags else [table.find(key, each) for each in table.texts(key)]
    seed = levels["seed"].whole("seed", -1, least=-1)
    return {
        "prompt": (levels["prompt"].text("prompt") or "").strip(),
        "size": f"{width}x{height}",
        "steps": levels["sample_steps"].whole("sample_steps", None, least=1),
        "guidance": _guidance(levels, arch),
        "seed": seed if seed >= 0 else None,
        "negative": negative if arch.takes_negative else None,
        "references": references or None,
    }


def _guidance(levels: NestedTables, arch: Arch) -> float | None:
    """A UNet's is --l. FLUX's is --g, and was --l in older versions, where now 1 asks nothing of the dev models."""
    key = "cfg_scale" if "cfg_scale" in levels["cfg_scale"] else "scale"
    scale, guidance = levels[key].number(key, None), levels["guidance_scale"].number("guidance_scale", None)
    if not arch.is_flow:
        levels["guidance_scale"].decline_unless("guidance_scale", None, "is for FLUX; a UNet's guidance is --l")
        return 7.5 if scale is None else scale
    if guidance is not None:
        levels[key].decline_unless(key, (1, guidance), "a preview has one guidance, which is --g")
    return guidance if guidance is not None or (scale == 1 and arch.takes_guidance) else scale
