"""`doctor`: describe the machine, and then check it or time it."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import latentsmith
from latentsmith.compute.devices import choose_dtype, choose_placement, dtype_name
from latentsmith.compute.hardware import describe_machine
from latentsmith.diagnostics.checks import CHECKS, pairings, run_check
from latentsmith.diagnostics.privacy import anonymous
from latentsmith.diagnostics.settings import DoctorSettings
from latentsmith.diagnostics.speed import ROWS
from latentsmith.diagnostics.steps import StepInputs
from latentsmith.diagnostics.summary import PLAIN, PLAIN_COMPILED, Check, Choice, DoctorSummary, Measures, Timing
from latentsmith.diagnostics.worker import JobOutcome, Worker
from latentsmith.diagnostics.workloads import Workload, find_workload, tiny_workloads
from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.events.jobs import check_stop, note
from latentsmith.models.registry import open_model
from latentsmith.redaction import redacted, shareable
from latentsmith.settings import command

LIBRARIES = ("diffusers", "transformers", "peft")
ROW_SHARE = 1 / 3  # Of all the time, so that a row that hangs leaves some for the others.
SPARE_SECONDS = 10  # For importing torch before, and tidying up after.
SHORTEST_ROW = 3  # Seconds. With fewer left, none is begun.
MORE_TIME = "Raise --minutes, or choose it with --only."
# How far the first step's loss and gradient norm may be from the plain step's. This finds only gross faults: the
# checks are the finer test.
AGREEMENT = {"loss": 0.05, "grad_norm": 0.25}


@command(DoctorSettings)
def doctor(settings: DoctorSettings) -> DoctorSummary:
    """Check that this machine computes correctly, or with `speed`, time `model` on it. Nothing is downloaded.

    What went wrong is listed in `failures`, and is not raised.
    """
    started, speed, minutes, device = time.monotonic(), settings.speed, settings.minutes, settings.device
    names = _chosen_names(settings.only, ROWS if speed else CHECKS)
    if not (speed or settings.gradient_checkpointing):
        raise LatentsmithError("--no-gradient-checkpointing is for --speed. The checks always checkpoint.")
    machine = describe_machine()
    has_problem = bool(machine["problem"]) and (device or "cuda").startswith("cuda")
    if has_problem:  # At once, since the checks that follow take minutes on a CPU.
        note(str(machine["problem"]))
    chosen = choose_placement("cpu" if has_problem else device, None, torch.float32).device
    place = f"cuda:{chosen.index or 0}" if chosen.type == "cuda" else chosen.type
    gpus = [each["id"] for each in machine["devices"] if each["usable"] and each["id"] != "cpu" and not device]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, closing(Worker(Path(folder))) as worker:
        longest = 60 * minutes * (1 if settings.only else ROW_SHARE)
        runner = _RowRunner(worker, Path(folder), started + 60 * minutes - SPARE_SECONDS, longest)
        workload = find_workload(settings.model, runner.scratch, settings.resolution, place, settings.dtype)
        family = open_model(workload.folder)
        precision = dtype_name(choose_dtype(settings.dtype, chosen, family.text.half_dtype))
        note(f"{'Timing' if speed else 'Checking'} {place}, for {minutes:g} minutes at most.")
        choices = [runner.choose(replace(workload, device=each)) for each in dict.fromkeys([place, *gpus])]
        checks = [] if speed else list(runner.check(tiny_workloads(runner.scratch, place, settings.dtype), names))
        timings = runner.time(workload, names, settings.gradient_checkpointing) if speed and not has_problem else []
    if part := family.denoiser_class.replaces:
        for row in (each for each in timings if each["name"] in (PLAIN, PLAIN_COMPILED)):
            row["detail"] = f"{row['detail']} Not stock diffusers: it has latentsmith's {part}.".strip()
    failures = ["torch cannot use the NVIDIA card"] * has_problem
    failures += [f"planning for {each['name']}" for each in choices if each["status"] == "failed"]
    failures += [f"{each['name']} on {each['model']}" for each in checks if each["status"] not in ("passed", "skipped")]
    failures += [each["name"] for each in timings if each["status"] == "failed"]
    if checks and all(each["status"] == "skipped" for each in checks):
        failures.append("nothing could be checked")
    if timings and not any("seconds" in each or each["status"] == "failed" for each in timings):
        failures.append("nothing could be timed")
    return DoctorSummary(
        versions={"latentsmith": latentsmith.__version__} | {name: metadata.version(name) for name in LIBRARIES},
        machine=redacted(machine, shareable),
        device=place,
        model=anonymous(workload.name),
        resolution=workload.resolution,
        dtype=precision,
        gradient_checkpointing=settings.gradient_checkpointing,
        choices=choices,
        checks=checks,
        timings=timings,
        failures=failures,
        seconds=round(time.monotonic() - started, 1),
    )


def _chosen_names(only: Sequence[str], known: Collection[str]) -> list[str]:
    for name in only:
        if name not in known:
            raise LatentsmithError(f"--only has no row {name!r}.{did_you_mean(name, known)} Use {', '.join(known)}.")
    return [name for name in known if name in only or not only]


def _plan(workload: Workload) -> dict[str, Any]:
    inputs = StepInputs.of(*workload.open(), workload.resolution, {})
    plan = inputs.plan()
    return plan.summary() | {"dtype": dtype_name(inputs.placement.dtype), "room_bytes": round(plan.room)}


class _RowRunner:
    """The rows of a report: it gives each to the worker, within what is left of the time, and says how it went."""

    def __init__(self, worker: Worker, scratch: Path, deadline: float, longest: float) -> None:
        self._worker, self.scratch, self._deadline, self._longest = worker, scratch, deadline, longest

    def _run(self, job: "partial[Any]") -> JobOutcome[Any]:
        check_stop()
        if (left := self._deadline - time.monotonic()) < SHORTEST_ROW:
            return JobOutcome(None, "out of time", f"It was not started. {MORE_TIME}")
        result, status, detail = self._worker.run(job, min(left, self._longest))
        return JobOutcome(result, status, f"{detail} {MORE_TIME}" if status == "out of time" else detail)

    def choose(self, workload: Workload) -> Choice:
        plan, status, detail = self._run(partial(_plan, workload))
        return Choice(name=workload.device, status=status, detail=detail, plan=plan)

    def check(self, workloads: list[Workload], names: Collection[str]) -> Iterator[Check]:
        for name, workload in pairings(workloads):
            if name not in names:
                continue
            started = time.monotonic()
            found, status, detail = self._run(partial(run_check, name, workload, self.scratch))
            error, of, limit = found or (None, "", None)
            if found and found.error > found.limit:
                status, detail = "failed", f"The error in the {of} is more than rounding explains."
            seconds = round(time.monotonic() - started, 1)
            note(f"{name} on {workload.name}: {status}. {detail}".rstrip())
            yield Check(
                name=name, model=workload.name, status=status, detail=detail, error=error, limit=limit, seconds=seconds
            )

    def time(self, workload: Workload, names: Collection[str], checkpointing: bool) -> list[Timing]:
        rows: dict[str, Timing] = {}
        for name in ROWS:
            if name in names or any(ROWS[each].against == name for each in names):
                found, status, detail = self._run(partial(ROWS[name].job, workload, self.scratch, checkpointing))
                rows[name] = Timing(name=name, status=status, detail=detail, **found or Measures())
                note(f"{name}: {found['seconds']:.3g} s each" if found else f"{name}: {status}. {detail}")
        plain = (PLAIN, PLAIN_COMPILED)  # These steps are shown first, and then ours, and then caching.
        shown = sorted(rows, key=lambda name: 0 if name in plain else 1 + (ROWS[name].against != PLAIN))
        for name in shown:
            if "seconds" in rows[name] and (against := ROWS[name].against):
                _compare(rows[name], rows[against], rows.get(PLAIN_COMPILED) if against == PLAIN else None)
        return [rows[name] for name in shown]


def _compare(row: Timing, plain: Mapping[str, Any], compiled: Timing | None) -> None:
    """A step that computes something else has no ratio."""
    ours: Mapping[str, Any] = row
    for key, share in AGREEMENT.items():
        if key in plain and not math.isclose(ours[key], plain[key], rel_tol=share):
            row["status"] = "failed"
            row["detail"] = f"Its first {key} is {ours[key]:.4g}, and the plain step's is {plain[key]:.4g}."
            return
    if "seconds" in plain:
        row["ratio"] = plain["seconds"] / row["seconds"]
    if compiled and compiled is not row and "seconds" in compiled and compiled["status"] == "passed":
        row["compiled_ratio"] = compiled["seconds"] / row["seconds"]
