"""What `check` returns, and the same in words."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from rich.filesize import decimal

from latentsmith.errors import some
from latentsmith.precompute.review import TruncatedSample

STAGES = {"pictures": "encoding images", "captions": "encoding captions"}  # The others are called by their keys.
USUAL_RESOLUTION, USUAL_MULTIPLE = 1024, 8  # Of the buckets, with no model.
MOST_REASONS = MOST_BUCKETS = 8
# How the sentences about some findings begin.
DUPLICATES, SMALL, CROPPED = "Duplicates", "Too small, and so enlarged", "Heavily cropped"
UNCAPTIONED, HELD_OUT = "No caption of their own", "Held out for validation"


class SmallImage(TypedDict):
    name: str
    size: list[int]
    bucket: list[int]


class CroppedImage(SmallImage):
    lost: float


class Bucket(TypedDict):
    size: list[int]
    samples: int


class Findings(TypedDict):
    """A dataset's faults. `input` is `samples` plus the skipped, which include images that get no caption.

    `sharing_a_caption` are those of `missing_captions` in a dataset where no image has one, which is no fault.
    `noted` has every name for each of the `notes` that gives only a few.
    """

    input: int
    samples: int
    skipped: Sequence[Mapping[str, Any]]
    missing_captions: list[str]
    sharing_a_caption: list[str]
    duplicates: list[list[str]]
    truncated: list[TruncatedSample]
    missing_references: list[str]
    notes: list[str]
    noted: dict[str, list[str]]
    small: list[SmallImage]
    cropped: list[CroppedImage]
    buckets: list[Bucket]


class DiskForecast(TypedDict):
    """Bytes that would be added. `store` is `latents`, `text` and their records, and `total` is `store` and `run`."""

    total: int
    store: int
    latents: int
    text: int
    run: int


class MemoryForecast(TypedDict):
    """Bytes on the device: the `peak` of all `stages`, and the `room` for it. On a CPU, of the whole process.

    `settings` are what `train` would choose. If they do not fit, `suggested` has changes that do, if there are any.
    """

    device: str
    peak: int
    room: int
    fits: bool
    stages: dict[str, int]
    offloaded: int
    settings: dict[str, Any]
    suggested: dict[str, Any]


class Needs(TypedDict):
    """What training would need. Each is None if there is no model, or if it cannot be known."""

    download: int | None
    disk: DiskForecast | None
    memory: MemoryForecast | None


class TrainingForecast(TypedDict):
    """For one process. `recipe` has the main settings as `train` would fill them in, and is empty with no model."""

    held_out: list[str]
    steps_per_epoch: int | None
    steps: int | None
    recipe: dict[str, Any]


class CheckSummary(Findings, TrainingForecast, Needs):
    """What `check` returns. `problems` are what would stop `train`, and `crops` say how each dataset is cut."""

    crops: list[dict[str, Any]]
    model: str | None
    problems: list[str]
    report: str | None


def headline(summary: CheckSummary) -> str:
    held, skipped = len(summary["held_out"]), len(summary["skipped"])
    parts = [f"{summary['samples'] - held:,} to train on", *[f"{held:,} held out"] * bool(held), f"{skipped:,} skipped"]
    return f"{summary['input']:,} in = {' + '.join(parts)}."


def sections(summary: CheckSummary) -> list[tuple[str, list[str]]]:
    parts = {"Dataset": _dataset(summary), "Training": _training(summary), "Needs": _needs(summary)}
    return [(heading, lines) for heading, part in parts.items() if (lines := list(part))]


def sides(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _dataset(summary: CheckSummary) -> Iterator[str]:
    uncaptioned, by_reason = set(summary["missing_captions"]), defaultdict(list)
    for item in summary["skipped"]:
        by_reason[None if item["name"] in uncaptioned else item["reason"]].append(item["name"])
    left_out, reasons = by_reason.pop(None, []), sorted(by_reason, key=lambda reason: -len(by_reason[reason]))
    for reason in reasons[:MOST_REASONS]:
        yield f"Skipped {some(by_reason[reason], 3)}: {str(reason).rstrip('.')}."
    if others := [name for reason in reasons[MOST_REASONS:] for name in by_reason[reason]]:
        yield f"Skipped for other reasons: {some(others, 3)}."
    if left_out:
        yield f"No caption, and so skipped ({len(left_out):,}): {some(left_out, 3)}. Add captions, or give --trigger."
    if sharing := len(summary["sharing_a_caption"]):
        which = "every image" if sharing == summary["samples"] else f"{sharing:,} of the images"
        yield f"The trigger, a default caption or the folder's name is the caption of {which}."
    findings = {
        UNCAPTIONED: sorted(uncaptioned.difference(left_out, summary["sharing_a_caption"])),
        DUPLICATES: [" = ".join(group[:3]) + " = ..." * (len(group) > 3) for group in summary["duplicates"]],
        SMALL: [f"{item['name']} ({sides(item['size'])} to {sides(item['bucket'])})" for item in summary["small"]],
        CROPPED: [f"{item['name']} (loses {item['lost']:.0%})" for item in summary["cropped"]],
    }
    yield from (f"{what} ({len(items):,}): {some(items, 3)}." for what, items in findings.items() if items)
    yield from summary["notes"]
    if summary["samples"] and not (summary["skipped"] or summary["notes"] or any(findings.values())):
        yield "No bad files or duplicates, every image gets a caption, and none is too small or heavily cropped."
    if buckets := [f"{sides(each['size'])} ({each['samples']:,})" for each in summary["buckets"]]:
        yield f"Buckets: {some(buckets, MOST_BUCKETS)}."


def _training(summary: CheckSummary) -> Iterator[str]:
    if held := summary["held_out"]:
        yield f"{HELD_OUT} ({len(held):,}): {some(held, 3)}."
    if epoch := summary["steps_per_epoch"]:
        line = f"{epoch:,} step{'s' * (epoch > 1)} per epoch"
        if steps := summary["steps"]:
            epochs = f"{steps / epoch:,.{1 if steps >= epoch else 3}f}".rstrip("0").rstrip(".")
            line += f", so --steps {steps} is {epochs} epoch{'s' * (epochs != '1')}"
        yield f"{line}."
    if summary["recipe"]:
        yield f"Recipe: {_flags(summary['recipe'])}"


def _needs(summary: CheckSummary) -> Iterator[str]:
    download, disk, memory = summary["download"], summary["disk"], summary["memory"]
    if summary["model"] is None:
        yield "Give --model for its buckets, recipe and limit on captions, and the download, disk and memory."
    if download is not None:
        yield f"Download: {decimal(download) if download else 'nothing'}."
    if disk:
        store = f"{decimal(disk['store'])} in the store ({decimal(disk['text'])} of it text)"
        yield f"Disk: {decimal(disk['total'])}, with {store} and {decimal(disk['run'])} in the run."
    if memory:
        stages = ", ".join(f"{STAGES.get(name, name)} {decimal(size)}" for name, size in memory["stages"].items())
        host = f" {decimal(memory['offloaded'])} is offloaded to CPU memory." if memory["offloaded"] else ""
        yield f"Memory: {decimal(memory['peak'])} of {decimal(memory['room'])} on {memory['device']} ({stages}).{host}"
        yield _verdict(memory)


def _verdict(memory: MemoryForecast) -> str:
    if memory["suggested"]:
        return f"That does not fit. It would with: {_flags(memory['suggested'])}"
    if not memory["fits"]:
        return "That does not fit, even at 256 px. Choose a smaller model, a larger machine, or a LoRA over --full."
    chosen = {name: value for name, value in memory["settings"].items() if value and value not in ("none", "off")}
    if chosen.pop("compiled", False):
        chosen["compile"] = "on"
    count, blocks = chosen.pop("checkpointed_blocks", 0), chosen.pop("blocks")
    checkpointed = f" and gradient checkpointing of {count} of {blocks} blocks" if count else ""
    return f"That fits, with {_flags(chosen)}{checkpointed}."


def _flags(settings: Mapping[str, Any]) -> str:
    """A switch that is off is to be left out."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    given = ([flag] if value is True else [flag, str(value)] for flag, value in flags.items() if value is not False)
    dropped = [f"no {flag}" for flag, value in flags.items() if value is False]
    return " and ".join(filter(None, [" ".join(map(shlex.join, given)), *dropped]))
