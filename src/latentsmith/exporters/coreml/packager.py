"""Writing the packages of an export, one network at a time, with the results that they will be checked against."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from latentsmith import __version__
from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note, progress_bar, stage
from latentsmith.exporters.common.capture import Tensors, require_finite
from latentsmith.exporters.common.source import Source
from latentsmith.exporters.common.verdict import failed_check
from latentsmith.exporters.coreml import interface, naming
from latentsmith.exporters.coreml.chunks import halves
from latentsmith.exporters.coreml.contents import checksums
from latentsmith.exporters.coreml.manifest import PIPELINE, VOCABULARY, CoreMLManifest, ModelEntry, Size, Variant
from latentsmith.exporters.coreml.mil.evaluator import Evaluator
from latentsmith.exporters.coreml.mil.package import Palettized, WeightFile, write_package, write_weights
from latentsmith.exporters.coreml.mil.program import Program, Weight
from latentsmith.exporters.coreml.options import CoreMLOptions
from latentsmith.exporters.coreml.palettes import Bits, as_stored, palettizable, palettize, stored_bytes
from latentsmith.exporters.coreml.parts import CoreMLPart, DecoderPart, TextPart
from latentsmith.exporters.coreml.ranges import TrialImage
from latentsmith.exporters.coreml.runner import check_memory, has_core_ml, lack_of_memory
from latentsmith.exporters.coreml.sensitivity import choose_bits, measure_layers
from latentsmith.exporters.coreml.verification import PackageCheck, decibels
from latentsmith.families.base import Family
from latentsmith.files.text import well_formed
from latentsmith.weights.loader import load_tokenizer

CHECKS = "checks"
QUICK_MULTIPLICATIONS = 5e9  # Results that take PyTorch so little work are kept even with --no-verify.
SENSITIVITY_CELLS = 32  # A backward pass holds every activation, so it runs on latents no larger than this on a side.
LOW_HEADROOM = 2  # Another prompt may well double a value.


class Packager:
    """Writes the files of a Core ML export."""

    def __init__(self, folder: Path, source: Source, options: CoreMLOptions, verify: bool) -> None:
        self._folder, self._source, self._options, self._verify = folder, source, options, verify
        self._encoded: list[Tensors] = []  # The example prompt, from each text encoder so far.
        self._weight_files: dict[tuple[str, frozenset[str]], WeightFile] = {}  # A part's sizes share them.
        self._trial = TrialImage(source.family)

    def write(self, parts: Sequence[CoreMLPart], texts: Mapping[str, bytes], recipe: str) -> CoreMLManifest:
        """`texts` are the configs and tokenizers that `sample` reads."""
        variants = [Variant(size=size, folder=naming.folder_for(self._options, size)) for size in self._options.sizes]
        files = {Path(PIPELINE, name): data for name, data in texts.items()}
        vocabulary = _vocabulary(self._source.family) if texts else {}
        files |= {Path(variant.folder, name): data for variant in variants for name, data in vocabulary.items()}
        for path, data in files.items():
            (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / path).write_bytes(data)
        # All are translated first, so that whatever cannot be done is known before any weights are read.
        translated = [(part, self._translate(part)) for part in parts]
        models = [model for part, programs in translated for model in self._add(part, programs)]
        description = json.dumps(self._source.description, ensure_ascii=False).encode(errors="replace")  # As UTF-8.
        manifest = CoreMLManifest(
            source=json.loads(description),
            recipe=recipe,
            options=asdict(self._options),
            variants=variants,
            models=models,
            latents=next((part.latents for part in parts if isinstance(part, DecoderPart)), None),
            files=checksums(self._folder),
        )
        manifest.write(self._folder)
        return manifest

    @stage("Converting a network")
    def _translate(self, part: CoreMLPart) -> dict[Size, Program]:
        note(f"Converting the {part.name}")
        programs = {}
        for size in part.options.sizes if part.has_size else part.options.sizes[:1]:
            programs[size] = part.translate(part.inputs(size))
            if part.is_tuned or (self._verify and not has_core_ml()):
                without = "leave out --target-psnr" if part.is_tuned else "skip the check with --no-verify"
                check_memory(programs[size], f"the {part.name}", f"Lower --size or --batch-size, or {without}.")
        return programs

    @stage("Writing a network")
    def _add(self, part: CoreMLPart, programs: Mapping[Size, Program]) -> list[ModelEntry]:
        note(f"Writing the {part.name}")
        sizes = list(programs)
        inputs = {size: part.inputs(size, self._text()) for size in sizes}
        is_quick = all(_multiplications(each) < QUICK_MULTIPLICATIONS for each in programs.values())
        is_checked = self._verify or part.is_tuned or is_quick
        checks = {size: PackageCheck(inputs[size], _exact(part, inputs[size]), {}) for size in sizes if is_checked}
        if isinstance(part, TextPart) and checks:
            self._encoded.append(checks[sizes[0]].exact)
        if checks and part.dtype == torch.float16:
            programs, found = self._within_range(part, programs, inputs[sizes[0]])
            checks = {size: check._replace(float16_range=found) for size, check in checks.items()}
        elif part.dtype == torch.float16:
            note(f"With --no-verify, the {part.name} is neither measured against float16's range nor scaled to fit it.")

        layers = palettizable(programs[sizes[0]]) if part.takes_palettes else {}
        bits: Bits = dict.fromkeys(layers, part.options.bits) if part.options.bits != 16 else {}
        if part.options.target_psnr is not None and layers:
            bits = self._tuned_bits(part, part.options.target_psnr, programs, checks)
        return [self._write_at(part, size, programs[size], bits, checks.get(size)) for size in sizes]

    def _within_range(
        self, part: CoreMLPart, programs: Mapping[Size, Program], inputs: Tensors
    ) -> tuple[Mapping[Size, Program], dict[str, Any] | None]:
        """The programs, with their group norms scaled if they need that, and what is left of float16's range."""
        first = next(iter(programs.values()))
        if lack := lack_of_memory(first, "it"):
            note(f"The {part.name}'s float16 range is not measured. {lack}")
            return programs, None
        note(f"Checking the {part.name}'s float16 range")
        measured = self._trial.measure(part, first, inputs)
        peak, scales = measured.peak, measured.group_scales
        if peak.headroom < LOW_HEADROOM:
            verb = "overflows" if peak.headroom < 1 else "nearly overflows"
            said = (
                f"The {part.name} {verb} float16 in {peak.layer}, which reaches {peak.value:,.0f} of 65,504. "
                "--dtype float32 has the range for it."
            )
            if peak.headroom < 1 and self._verify:
                raise failed_check(said)
            note(said)
        if scales:
            programs = {size: part.translate(part.inputs(size), scales) for size in programs}
        return programs, {"headroom": math.floor(100 * peak.headroom) / 100, "layer": peak.layer}

    def _text(self) -> Conditioning | None:
        encoders = self._source.family.text.encoders
        return interface.text_conditioning(encoders, self._encoded) if len(self._encoded) == len(encoders) else None

    def _tuned_bits(
        self, part: CoreMLPart, target: float, programs: Mapping[Size, Program], checks: Mapping[Size, PackageCheck]
    ) -> Bits:
        def measure(bits: Bits) -> float:
            def read(weight: Weight) -> torch.Tensor:
                return as_stored(_values(weight), bits.get(weight.name))

            return min(decibels(Evaluator(programs[s], read)(check.inputs), check.exact) for s, check in checks.items())

        note(f"Measuring how much each layer of the {part.name} matters")
        first = part.options.sizes[0]
        width, height = (min(side, SENSITIVITY_CELLS * part.family.size_multiple) for side in first)
        alone = replace(part, options=replace(part.options, batch_size=1))
        layers = palettizable(programs[first])
        errors = partial(measure_layers, alone, alone.inputs((width, height), self._text()), layers)
        return choose_bits(part.name, layers, errors, target, measure)

    def _write_at(
        self, part: CoreMLPart, size: Size, program: Program, bits: Bits, check: PackageCheck | None
    ) -> ModelEntry:
        own_size = size if part.has_size else None
        served = [size] if own_size else part.options.sizes
        folders = sorted({naming.folder_for(part.options, each) for each in served})
        names = naming.package_names(self._source, part, own_size)
        for name, piece in zip(names, halves(program, bits) if naming.is_chunked(part) else [program], strict=True):
            if (key := (part.name, frozenset(piece.weights))) not in self._weight_files:
                self._weight_files[key] = write_weights(self._folder / folders[0] / name, _stored(piece, bits))
            for folder in folders:
                write_package(self._folder / folder / name, piece, self._weight_files[key], self._metadata(part))

        path = f"{CHECKS}/{part.name}{f'_{size[0]}x{size[1]}' if own_size else ''}.safetensors"
        if check:
            check._replace(palettized=_with_palettes(part, check.inputs, bits)).write(self._folder / path)
        weights = program.weights.values()
        depth = 8 * sum(stored_bytes(each, bits) for each in weights) / sum(each.count for each in weights)
        return ModelEntry(
            name=part.name,
            size=own_size,
            packages=names,
            compiled=naming.compiled_names(part),
            check=path if check else None,
            bits_per_weight=round(depth, 2),
        )

    def _metadata(self, part: CoreMLPart) -> dict[str, Any]:
        version = well_formed(naming.version_of(self._source.base.model_files.repository))
        facts = self._source.description | ({"attention": part.options.attention} if part.denoises else {})
        return {
            "shortDescription": f"The {part.name} of {version}, converted by latentsmith {__version__}.",
            "versionString": version,
            "author": f"See the model card of {version}.",
            "license": f"That of {version}, and of any LoRAs that are merged into it.",
            "userDefined": {f"latentsmith.{key}": json.dumps(value) for key, value in facts.items()},
        }


def _vocabulary(family: Family) -> dict[str, bytes]:
    """As the two files that Swift reads, which not every model comes with. It takes one pair for all its encoders.

    The tokenizer can save them itself, but does not say why a write fails.
    """
    model = json.loads(load_tokenizer(family.text.encoders[0].tokenizer_files).backend_tokenizer.to_str())["model"]
    merges = "".join(f"{line}\n" for line in ("#version: 0.2", *map(" ".join, model["merges"])))
    return dict(zip(VOCABULARY, map(str.encode, [json.dumps(model["vocab"], ensure_ascii=False), merges]), strict=True))


def _values(weight: Weight) -> torch.Tensor:
    exact = weight.read()
    values = exact.to(weight.dtype)
    if not all(each.isfinite() for each in values.aminmax()):
        advice = "Use --dtype float32." if exact.isfinite().all() else "Check the model's file and its LoRAs."
        raise LatentsmithError(f"{weight.name} has values that are not finite in a package. {advice}")
    return values


def _stored(program: Program, bits: Bits) -> Iterator[tuple[str, torch.Tensor | Palettized]]:
    weights = program.weights
    with progress_bar("Writing weights", len(weights)) as bar:
        for name, weight in weights.items():
            yield name, palettize(_values(weight), bits[name]) if name in bits else _values(weight)
            bar.advance()


def _exact(part: CoreMLPart, inputs: Tensors) -> Tensors:
    return require_finite(part.name, part.reference(inputs).run())


def _with_palettes(part: CoreMLPart, inputs: Tensors, bits: Bits) -> Tensors:
    def read(name: str) -> torch.Tensor:
        return as_stored(part.weights[name].read().float(), bits[name])

    weights = {name: part.weights[name]._replace(read=partial(read, name)) for name in bits}
    return part.reference(inputs, part.weights | weights).run() if bits else {}


def _multiplications(program: Program) -> float:
    pairs = ((op.arguments.get("weight"), op.outputs[0]) for op in program.operations)
    return sum(w.count / w.shape[0] * torch.Size(out.shape).numel() for w, out in pairs if isinstance(w, Weight))
