"""What `doctor` returns, and the same as Markdown. It imports no torch."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from rich.filesize import decimal

if TYPE_CHECKING:
    from latentsmith.compute.hardware import Machine

Status = Literal["passed", "failed", "skipped", "out of memory", "out of time"]
PLAIN, PLAIN_COMPILED = "plain", "plain-compiled"
TIMING_HEADS = ("Mode", "Time", "Against plain", "Against plain-compiled", "First step", "Planned", "Peak", "Notes")


class DoctorRow(TypedDict):
    name: str
    status: Status
    detail: str


class Choice(DoctorRow):
    """What `train` would choose on the device `name`. `plan` is as in its summary, with the dtype and the budget."""

    plan: dict[str, Any] | None


class Check(DoctorRow):
    """The result of one check. `error` is relative to the CPU's result in float32."""

    model: str
    error: float | None
    limit: float | None
    seconds: float


class Measures(TypedDict, total=False):
    """A row's figures. `seconds` are for one step, image or caption. A ratio is the plain time over this one."""

    seconds: float
    all_seconds: list[float]
    start_seconds: float  # Of the first step, with any compiling.
    ratio: float
    compiled_ratio: float
    peak_bytes: int
    steady_bytes: int  # The peak of the timed steps alone.
    loss: float
    grad_norm: float | None
    plan: dict[str, Any]


class Timing(DoctorRow, Measures):
    pass


class DoctorSummary(TypedDict):
    """What `doctor` returns. `failures` is empty if all is well. `checks` and `timings` ran on `device`."""

    versions: dict[str, str]
    machine: "Machine"
    device: str
    model: str
    resolution: int
    dtype: str
    gradient_checkpointing: bool
    choices: list[Choice]
    checks: list[Check]
    timings: list[Timing]
    failures: list[str]
    seconds: float


class DoctorTable(NamedTuple):
    about: str
    heads: Sequence[str]
    rows: list[Sequence[str]]


def tables(summary: DoctorSummary) -> list[DoctorTable]:
    """The devices, and then the checks or the timings, in plain words."""
    machine, job = summary["machine"], f"{summary['model']} at {summary['resolution']} px"
    software = [f"{name} {version}" for name, version in summary["versions"].items()]
    software += [f"torch {machine['torch']} ({machine['build']})", f"Python {machine['python']}", machine["system"]]
    software += [f"NVIDIA driver {machine['driver']}"] if machine["driver"] else []
    chosen = {each["name"]: _plan(each["plan"]) if each["plan"] else _result(each) for each in summary["choices"]}
    devices: list[Sequence[str]] = []
    for each in machine["devices"]:
        name = each["name"] + (f", capability {each['capability']}" if each["capability"] else "")
        choice = chosen.get(each["id"], "" if each["usable"] else "torch cannot use it")
        devices.append((each["id"], name, decimal(each["memory_bytes"]), choice))
    found = [
        DoctorTable(", ".join(software), ("Device", "Name", "Memory", f"`train` would choose, for {job}"), devices)
    ]
    if summary["checks"]:
        about = f"Checks on {summary['device']}, against the CPU in float32:"
        found.append(
            DoctorTable(about, ("Check", "Model", "Error", "Limit", "Result"), [*map(_check, summary["checks"])])
        )
    if summary["timings"]:
        blocks = "every block" if summary["gradient_checkpointing"] else "no block"
        what = f"{job} on {summary['device']} in {summary['dtype']}, rank 16, batch 1."
        about = f"{what} Plain is diffusers and peft. Every step but `defaults` checkpoints {blocks}."
        found.append(DoctorTable(about, TIMING_HEADS, [*map(_timing, summary["timings"])]))
    return found


def markdown(summary: DoctorSummary) -> str:
    escaped = tables(summary | {"model": _text(summary["model"])})  # `_table` escapes the rows.
    parts = [part for about, heads, rows in escaped for part in (about, _table(heads, rows))]
    if problem := summary["machine"]["problem"]:
        parts.insert(2, f"**Problem:** {problem}")
    counts = Counter(row["status"] for row in (*summary["checks"], *summary["timings"]))
    tally = [f"{count} {status}" for status, count in counts.items()] or ["Nothing was run"]
    parts.append(f"{', '.join(tally)}, in {summary['seconds']:.0f} s.")
    if summary["failures"]:
        parts.append(f"**Failed:** {_text(', '.join(summary['failures']))}.")
    return "\n\n".join(parts)


def _check(check: Check) -> tuple[str, ...]:
    figures = ("" if value is None else f"{value:.2g}" for value in (check["error"], check["limit"]))
    return check["name"], check["model"], *figures, _result(check)


def _timing(timing: Timing) -> tuple[str, ...]:
    row: Mapping[str, Any] = timing
    plan = timing.get("plan")
    notes = [_choices(plan)] if plan else []
    return (
        timing["name"],
        f"{row['seconds']:.3g} s" if "seconds" in row else "",
        *(f"{row[key]:.2f}x" if key in row else "" for key in ("ratio", "compiled_ratio")),
        f"{row['start_seconds']:.1f} s" if "start_seconds" in row else "",
        decimal(plan["predicted_bytes"]) if plan else "",
        decimal(row["peak_bytes"]) if "peak_bytes" in row else "",
        "; ".join(notes + [_result(timing)] * (timing["status"] != "passed" or bool(timing["detail"]))),
    )


def _result(row: DoctorRow) -> str:
    status = "FAILED" if row["status"] == "failed" else row["status"]
    return f"{status}: {row['detail']}" if row["detail"] else status


def _choices(plan: Mapping[str, Any]) -> str:
    words = [plan["quantize"]] * (plan["quantize"] != "none")
    words += [f"8-bit products ({plan['w8a8']})"] * (plan["w8a8"] in ("forward", "both"))
    words += ["compiled" if plan["compiled"] else "eager"]
    words += [f"{plan['offload']:.0%} offloaded"] * bool(plan["offload"])
    return ", ".join([*words, f"{plan['checkpointed_blocks']} of {plan['blocks']} blocks checkpointed"])


def _plan(plan: Mapping[str, Any]) -> str:
    needed, room = plan["predicted_bytes"], plan["room_bytes"]
    fits = "" if needed <= room else ", which may not fit"
    return f"{plan['dtype']}, {_choices(plan)}: {decimal(needed)} of {decimal(room)}{fits}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(words: str) -> str:
    """Nothing in it is read as markup, or ends a cell."""
    return re.sub(r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(words.split()))
