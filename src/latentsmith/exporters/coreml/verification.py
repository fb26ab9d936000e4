"""Running each saved package on the inputs that were kept beside it, and comparing it with PyTorch's results.

A network with palettes has two results to compare with. It must match PyTorch with the same palettes, so that a fault
cannot hide in their error. What the palettes cost, against the exact weights, is only reported.
"""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latentsmith.compute.devices import all_finite, explain_out_of_memory
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note, progress_bar
from latentsmith.exporters.common.capture import Tensors
from latentsmith.exporters.common.verdict import NOT_ASKED, Verdict
from latentsmith.exporters.coreml.contents import find_damage
from latentsmith.exporters.coreml.manifest import RESOURCES, CoreMLManifest, ModelEntry, read_manifest
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.runner import Runner, engine, has_core_ml
from latentsmith.exporters.coreml.units import WORDS, device_for
from latentsmith.files.tensor_files import read_tensors, write_tensors

BEST_DECIBELS = 150.0  # Beyond float32's precision. It stands for an exact match, since JSON has no infinity.
COARSE_DECIBELS = 35.0  # Apple's mark. Palettes that fall below it are pointed out.
LOW_ANE_SHARE = 0.5
KINDS = ("inputs", "exact", "palettized")


class PackageCheck(NamedTuple):
    inputs: Tensors
    exact: Tensors
    palettized: Tensors
    float16_range: dict[str, Any] | None = None  # Its `headroom`, and the `layer` that has the least.

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        tensors = {f"{kind}.{name}": each for kind in KINDS for name, each in getattr(self, kind).items()}
        write_tensors(path, tensors, {"float16_range": json.dumps(self.float16_range)})

    @classmethod
    def read(cls, path: Path) -> "PackageCheck":
        tensors, metadata = read_tensors(path)
        named = [(key.partition("."), tensor) for key, tensor in tensors.items()]
        inputs, exact, palettized = ({key[2]: tensor for key, tensor in named if key[0] == kind} for kind in KINDS)
        return cls(inputs, exact, palettized, json.loads(metadata.get("float16_range", "null")))


def scored_parts(name: str, output: torch.Tensor) -> list[torch.Tensor]:
    """A text encoder's first token can be far larger than the others, and would hide them. So they count alone too."""
    return [output, output[:, 1:]] if name == "hidden_embeds" else [output]


def decibels(results: Tensors, expected: Tensors) -> float:
    """Apple's PSNR, 20 log10(peak magnitude / RMS error), of the worst output. One that is not finite scores 0."""
    scores = [BEST_DECIBELS]
    for name, wanted in expected.items():
        if name not in results or results[name].shape != wanted.shape:
            return 0.0
        for found, values in zip(scored_parts(name, results[name]), scored_parts(name, wanted), strict=True):
            error, peak = float((found.double() - values).square().mean().sqrt()), float(values.abs().max())
            if error:
                scores.append(20 * math.log10(peak / error) if peak > error else 0.0)
    return min(scores)


def verify_coreml(folder: Path, slow: bool) -> Verdict:
    """Every package is run whatever its size, so `slow` changes nothing. Nothing that is damaged is run."""
    manifest = read_manifest(folder)
    coremltools()
    damage = find_damage(folder, manifest)
    return Verdict.of(damage, engine=None) if damage else check_packages(folder, manifest)


def check_packages(
    folder: Path, manifest: CoreMLManifest, device: str | None = None, resources: Mapping[str, Path] | None = None
) -> Verdict:
    """`resources` are compiled models that do not have their place yet, by the folder of their packages."""
    if not can_be_checked(manifest):
        return skipped(manifest)
    stages, advice = [], "Export it with a smaller --size, or with --no-verify."
    with progress_bar("Checking", len(manifest.models)) as bar, explain_out_of_memory("checking", advice):
        for model in manifest.models:
            runner = open_runner(folder, manifest, model, device, (resources or {}).get(manifest.folder_of(model)))
            stages.append(_check(model, runner, PackageCheck.read(folder / str(model.check))))
            del runner  # In Core ML it holds the whole network.
            bar.advance()
    faults, used = [stage["fault"] for stage in stages if stage["fault"]], engine()
    note(how := f"The packages were checked {used.description}.")
    return Verdict.of(*faults, stages=stages, engine=used.name, device=device, how=how, pass_mark=used.pass_mark)


def describe_stage(stage: dict[str, Any]) -> str:
    label = f"{stage['name']} at {stage['variant']}" if stage["variant"] else stage["name"]
    cost = "" if stage["quantized_db"] is None else f", and its palettes leave {stage['quantized_db']:.1f} dB"
    where = f" on {WORDS[stage['device']]}" if stage.get("device") else ""
    return f"The {label}{where} matches PyTorch to {stage['decibels']:.1f} dB{cost}."


def can_be_checked(manifest: CoreMLManifest) -> bool:
    return all(model.check for model in manifest.models)


def skipped(manifest: CoreMLManifest) -> Verdict:
    remedy = "It holds no results to compare with, so to check it, export it again without that flag."
    return Verdict.of(reason=NOT_ASKED, engine=None, **({} if can_be_checked(manifest) else {"remedy": remedy}))


def open_runner(
    export: Path,
    manifest: CoreMLManifest,
    model: ModelEntry,
    device: str | None,
    resources: Path | None = None,
    repeated: bool = False,
) -> Runner:
    folder, device = export / manifest.folder_of(model), device_for(manifest, model, device)
    compiled = [(resources or folder / RESOURCES) / name for name in model.compiled]
    is_compiled = has_core_ml() and all(map(Path.is_dir, compiled))
    return Runner([folder / name for name in model.packages], compiled if is_compiled else (), device, repeated)


def _check(model: ModelEntry, runner: Runner, check: PackageCheck) -> dict[str, Any]:
    stage: dict[str, Any] = {"name": model.name, "variant": "x".join(map(str, model.size or ()))}
    stage |= {"decibels": 0.0, "quantized_db": None, "overflows": [], "milliseconds": 0.0}
    stage |= {"float16_range": check.float16_range, "device": runner.device, "ane_share": None}
    started = time.perf_counter()
    try:
        results = runner(check.inputs)
    except LatentsmithError as error:
        return stage | {"fault": str(error)}
    stage |= {"milliseconds": 1000 * (time.perf_counter() - started), "overflows": runner.overflows}
    stage["decibels"] = decibels(results, check.palettized or check.exact)
    if check.palettized:
        stage["quantized_db"] = decibels(results, check.exact)
    if stage["overflows"] or not all_finite(results):
        where = f", first in {stage['overflows'][0]}" if stage["overflows"] else ""
        return stage | {"fault": f"The {model.label} overflows{where}. --dtype float32 has the range for it."}
    if check.float16_range and check.float16_range["headroom"] < 1:
        where = f"float16 in {check.float16_range['layer']}"
        return stage | {"fault": f"The {model.label} overflows {where}. --dtype float32 has the range for it."}
    if (score := stage["decibels"]) < (mark := engine().pass_mark):
        fault = f"The {model.label} matches PyTorch to {score:.1f} dB, and the pass mark is {mark:.0f}."
        return stage | {"fault": fault}
    if check.palettized and (kept := stage["quantized_db"]) < COARSE_DECIBELS:
        note(f"Palettes leave the {model.label} at {kept:.0f} dB. More --bits would give better images.")
    if (share := runner.ane_share()) is not None:
        advice = " The rest falls to the CPU, so an export with --device gpu may be faster." * (share < LOW_ANE_SHARE)
        note(f"The Neural Engine does {share:.0%} of the work of the {model.label}.{advice}")
    return stage | {"ane_share": share, "fault": None}
