"""The commands that tell what a file is, and that publish a run or a page."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich.filesize import decimal

import latentsmith
from latentsmith.cli.flags import Json, flags, show
from latentsmith.errors import some
from latentsmith.sharing.settings import InspectSettings, PublishSettings

MAX_SHOWN = 300
# Line breaks, and the marks that reorder a line. The terminal's own control codes are escaped for every command.
DISGUISES = r"[\n\u2028\u2029\u202a-\u202e\u2066-\u2069]"
LABELS = {"lr": "Learning rate", "text_encoder_lr": "Text encoders' rate", "lr_schedule": "Schedule"}
LABELS |= {"images": "Images × repeats", "min_snr": "Min-SNR", "clip_skip": "CLIP skip", "license": "Licence"}


@flags(InspectSettings)
def inspect(file: str, /, *, metadata: bool = False, json: Json = False, **given: Any) -> None:
    """Tell what a LoRA, a model, a run or an export is. It reads no weights.

    Args:
        metadata: Also list every key of the file's header.
    """
    facts = latentsmith.inspect(file, **given)
    rows = [(label, _one_line(str(value))) for label, value in _rows(facts) if value not in (None, "")]
    lines = [f"{label:<{max(len(label) for label, _ in rows) + 2}}{value}" for label, value in rows]
    if metadata:
        lines += ["", *(f"{_one_line(key)} = {_one_line(value)}" for key, value in facts.get("metadata", {}).items())]
    show(facts, "\n".join(lines).rstrip(), json)


def _one_line(text: str) -> str:
    shown = re.sub(DISGUISES, lambda match: ascii(match[0])[1:-1], text[:MAX_SHOWN])
    return shown + "..." * (len(text) > MAX_SHOWN)


def _label(key: str) -> str:
    return LABELS.get(key) or key.replace("_", " ").capitalize()


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    yield from ((_label(key), facts.get(key)) for key in ("path", "kind", "problem", "title", "trigger", "family"))
    if "fits" in facts:
        yield "Fits", ", ".join(facts["fits"]) or "no released model"
    yield from ((_label(key), facts.get(key)) for key in ("architecture", "base", "merged_from", "prediction"))
    ranks = [f"{rank} ({count:,} layers)" for rank, count in facts.get("ranks", {}).items()]
    yield "Rank", some(ranks) if len(ranks) > 1 else facts.get("rank")
    yield "Alpha", facts.get("alpha")
    if "resize_loss" in facts:
        yield "Resized", f"with a loss of {facts['resize_loss']:.1%}"
    layers = ", ".join(f"{count:,} of the {role}" for role, count in facts.get("layers", {}).items())
    yield "Layers", layers + (f"; {count:,} are 3×3 convolutions" if (count := facts.get("convolutions")) else "")
    yield "Parts", ", ".join(f"{each['name']} ({each['parameters']:,} parameters)" for each in facts.get("parts", ()))
    if "bytes" in facts:
        yield "Size", f"{decimal(facts['bytes'])}, {facts['parameters']:,} values in {' and '.join(facts['dtypes'])}"
    yield "Image sizes", ", ".join(facts.get("sizes", ()))
    yield "Bits", facts.get("bits")
    yield from (
        (_label(key), value) for key, value in facts.get("training", {}).items() if value != "0" or key == "seed"
    )
    yield "Tags", ", ".join(f"{tag} ({count:,})" for tag, count in facts.get("tags", {}).items())
    yield from ((_label(key), facts.get(key)) for key in ("author", "license", "software"))
    if run := facts.get("run"):
        yield "Checkpoints", some(map(str, run["checkpoints"]), 20)
        yield "Best", run["best"] and f"{run['best']}. {run['reason']}"


@flags(PublishSettings)
def publish(run: str, /, *, json: Json = False, **given: Any) -> None:
    """Upload a run's LoRA to the Hugging Face Hub, or a WebGPU export as a Space. It is private by default."""
    summary = latentsmith.publish(run, **given)
    names, is_space = summary["uploaded"] if summary["url"] else summary["files"], summary["step"] is None
    sizes: Counter[str] = Counter()
    for name in names:
        folder, slash, _ = name.partition("/")
        sizes[folder + slash if is_space else name] += summary["files"][name]
    files = "".join(f"\n  {name} ({decimal(size)})" for name, size in sizes.items())
    where = f"{summary['url'] or summary['repo']}, which is {'private' if summary['private'] else 'public'}"
    where += f", with its weights in {summary['weights_repo']}" if summary["weights_repo"] else ""
    if not summary["url"]:
        sentence = f"{summary['card']}\nNothing was sent. Without --dry-run, these go to {where}:{files}"
    else:
        what = "the page" if is_space else f"step {summary['step']}"
        sentence = f"Published {what} to {where}:{files}" if files else f"{where}, is up to date."
    show(summary, sentence, json)
