"""The cards of a LoRA and a Space. Triggers and prompts are the user's, and stay text in YAML, Markdown and code."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import yaml

from latentsmith.exporters.webgpu.manifest import WebManifest
from latentsmith.files.ownership import FileOutput
from latentsmith.files.text import well_formed
from latentsmith.redaction import shareable
from latentsmith.sharing.gallery import GalleryImage

CARD = FileOutput("model card", "", "card")
# The rows of its table, by the names of `inspect`'s facts.
ROWS = {
    "steps": "Steps",
    "epoch": "Epochs",
    "images": "Images, with their repeats",
    "resolution": "Resolution",
    "batch_size": "Batch size",
    "optimizer": "Optimizer",
    "lr": "Learning rate",
    "text_encoder_lr": "Text encoders' learning rate",
    "lr_schedule": "Schedule",
    "clip_skip": "CLIP skip",
    "max_token_length": "Tokens of a prompt",
}


def write_card(
    repo: str,
    file: str,
    facts: Mapping[str, Any],
    previews: Sequence[GalleryImage],
    base_model: str | None,
    licence: str | None,
    is_edit: bool,
) -> str:
    """`facts` are what `inspect` says of the LoRA. `base_model` is a Hub id."""
    trigger, prompts = _line(facts.get("trigger", "")), [_line(each.prompt) for each in previews]
    task = "image-to-image" if is_edit else "text-to-image"
    header = {
        "library_name": "diffusers",
        "pipeline_tag": task,
        "tags": [task, "lora", "diffusers", "template:diffusion-lora", "latentsmith"],
        "base_model": base_model,
        "base_model_relation": base_model and "adapter",
        "instance_prompt": trigger,
        "license": licence,
        "widget": [{"text": text, "output": {"url": each.name}} for text, each in zip(prompts, previews, strict=True)],
    }
    return _render(
        "card.md",
        header,
        repo=repo,
        file=file,
        facts=facts,
        trigger=trigger,
        prompt=next(filter(None, prompts), trigger or "a photo"),
        has_gallery=bool(previews),
        drawn_by=_line(previews[0].drawn_by) if previews else "",
        base_model=base_model,
        base=_line(facts.get("base", "")),
        is_edit=is_edit,
        training={label: _line(facts["training"][key]) for key, label in ROWS.items() if key in facts["training"]},
    )


def write_space_card(manifest: WebManifest, base_model: str | None, licence: str | None) -> str:
    """Its header is what makes the Hub serve the folder."""
    header = {
        "title": _line(manifest.name),
        "sdk": "static",
        "app_file": "index.html",
        "short_description": "Generates images in your browser, with WebGPU",  # The Hub takes 60 characters.
        "tags": ["text-to-image", "webgpu", "latentsmith"],
        "models": base_model and [base_model],
        "license": licence,
    }
    triggers, examples = (list(map(_line, each)) for each in (manifest.triggers, manifest.examples))
    return _render("space.md", header, base=_line(base_model or manifest.base), triggers=triggers, examples=examples)


def _render(template: str, header: Mapping[str, Any], **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("latentsmith.sharing", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    pages.filters |= {"text": _as_text, "shell": shlex.quote, "python": repr}
    top = yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False, allow_unicode=True, width=10**6)
    return pages.get_template(template).render(header=top, seal=CARD.blank, **values)


def _line(text: str) -> str:
    """On one line, nothing in it can close a code fence or the YAML."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", shareable(well_formed(text))).split())


def _as_text(text: str) -> str:
    """In a code span, Markdown and HTML mean nothing."""
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"
