"""`export --to coreml`."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from latentsmith.compute.devices import DTYPES, explain_out_of_memory
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.exporters.common.destination import check_destination
from latentsmith.exporters.common.integrity import size_on_disk
from latentsmith.exporters.common.rounding import report_survival
from latentsmith.exporters.common.source import Source
from latentsmith.exporters.common.target import Target
from latentsmith.exporters.common.verdict import Verdict
from latentsmith.exporters.coreml import naming, verification
from latentsmith.exporters.coreml.components import choose_parts, has_text
from latentsmith.exporters.coreml.contents import EXPORT_FOLDER, find_damage
from latentsmith.exporters.coreml.manifest import CoreMLManifest, has_manifest, is_export, read_manifest
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.mil.reader import read_package
from latentsmith.exporters.coreml.options import CoreMLOptions, resolve_options, takes_sizes
from latentsmith.exporters.coreml.packager import Packager
from latentsmith.exporters.coreml.parts import ControlNetPart, CoreMLPart, EncoderPart, UNetPart
from latentsmith.exporters.coreml.pipeline import sample_packages
from latentsmith.exporters.coreml.resources import check_compiler, compile_and_check
from latentsmith.exporters.coreml.runner import engine
from latentsmith.exporters.coreml.units import UNITS, WORDS, device_of_form
from latentsmith.exporters.settings import CoreMLSettings
from latentsmith.models.writer import documents, networks

PROGRAMS_VERSION = 2  # Raised when the same options give other operations, so that an older export is not reused.


class CoreMLTarget(Target[CoreMLSettings]):
    runnable_name = "Core ML"

    def prepare(self, settings: CoreMLSettings) -> str:
        coremltools()
        return "cpu"

    def write(self, source: Source, out: Path, settings: CoreMLSettings) -> dict[str, Any]:
        source.check_compilable("Core ML", with_text=has_text(settings.components))
        if not any(settings.components):
            source.base.check_weights()  # The last network is reached only after minutes of work on the first.
        if out.suffix in (".mlpackage", ".mlmodelc"):
            raise LatentsmithError(
                f"--out names the folder that will hold the packages, not a package. Try {out.stem}."
            )
        family, options = source.family, resolve_options(source.family, settings)
        if settings.compile:
            check_compiler(out, options.layout)
        parts, with_tokenizer = choose_parts(family, options, settings.components, settings.controlnet)
        if not has_manifest(out):  # One that is may be reused as it stands, whatever has been put beside it.
            check_destination(out, source, 0, EXPORT_FOLDER)
        _point_out_mismatches(parts, options)
        _point_out_device(options, settings)

        texts = documents(family, networks(family), None, with_fallback=True) if with_tokenizer else {}
        recipe, verify = _recipe(source, parts, options, texts), not settings.no_verify
        if earlier := _reusable(out, recipe, verify):
            note(f"{out} already holds this export, made from the same weights and options.")
            verdict = _finish(out, earlier, settings)
        else:
            check_destination(out, source, _least_bytes(parts), EXPORT_FOLDER)
            if any(settings.components) and has_manifest(out):
                _refuse_to_drop(out, parts)
            with (
                EXPORT_FOLDER.replacing(out) as scratch,
                explain_out_of_memory("exporting", "Try a smaller --size, or --no-verify."),
            ):
                manifest = Packager(scratch, source, options, verify).write(parts, texts, recipe)
                verdict = _finish(scratch, manifest, settings)
        for stage in verdict.stages:
            note(verification.describe_stage(stage))
        is_rounded = options.bits == 16 and not options.target_psnr  # A palette's error is told for each stage.
        advice, folders = "Use --dtype float32, or raise the LoRA's strength.", {part.files.folder for part in parts}
        survival = report_survival(source, DTYPES[options.dtype], advice, folders) if is_rounded else {}
        units = {"compute_units": UNITS[settings.device or device_of_form(options.attention)]}
        return _summary(out, earlier or manifest) | units | survival | {"reused": bool(earlier)} | verdict.model_dump()

    recognises = staticmethod(is_export)
    verify = staticmethod(verification.verify_coreml)
    sample = staticmethod(sample_packages)


def _point_out_device(options: CoreMLOptions, settings: CoreMLSettings) -> None:
    own = device_of_form(options.attention)
    other = "gpu" if own == "ane" else "ane"
    if settings.device == other:
        note(f"Mochi Diffusion, `verify` and `sample` choose {WORDS[own]} for {options.attention} attention.")
    elif own == "ane" and options.dtype == "float32":
        note("The Neural Engine takes no float32, so this export will run on the CPU. Try --attention original.")
    elif not (settings.attention or settings.device == own or options.dtype == "float32"):
        note(f"Using {options.attention} attention, for {WORDS[own]}. For {WORDS[other]}, give --device {other}.")


def _point_out_mismatches(parts: Sequence[CoreMLPart], options: CoreMLOptions) -> None:
    """These exports are right, and would still not load where they are most likely wanted."""
    has_unet = any(isinstance(part, UNetPart) for part in parts)
    has_controlnet = any(isinstance(part, ControlNetPart) for part in parts)
    if has_unet and has_controlnet and not options.controlnet_inputs:
        note("This UNet takes no residuals. For one that can be used with the ControlNet, add --controlnet-inputs.")
    needs_pairs = has_controlnet or (has_unet and (options.controlnet_inputs or takes_sizes(parts[0].family)))
    if needs_pairs and options.layout == "apple" and options.batch_size != 2:
        note("Apple's Swift pipeline runs this export only with --batch-size 2.")
    if has_unet and options.layout == "apple":
        family = parts[0].family
        if family.denoiser_files.config.get("time_cond_proj_dim"):
            note("Swift and Mochi Diffusion send no timestep_cond. For ComfyUI-CoreMLSuite, use --layout comfy.")
        if family.scheduler_config.get("prediction_type") == "v_prediction":
            note("This model predicts v, so the program that runs it needs a scheduler that does too.")
        if spacing := family.model_files.named.get("spacing"):
            note(f"Swift and Mochi Diffusion place their own steps. Choose {spacing} spacing there, if they offer it.")
        if family.model_files.vae.config.get("latents_mean"):
            note(
                "Swift and Mochi Diffusion do not apply this VAE's latents_mean and latents_std. coreml.json has them."
            )
        if options.controlnet_inputs:
            never = f", and it has none for {family.name}" if takes_sizes(family) else ""
            note(f"Swift loads this UNet only when a ControlNet is chosen{never}.")
            if not any(isinstance(part, EncoderPart) for part in parts):
                note("Mochi Diffusion offers ControlNets only to a model with a vae_encoder. Add that to --components.")


def _refuse_to_drop(out: Path, parts: Sequence[CoreMLPart]) -> None:
    if lost := sorted({model.name for model in read_manifest(out).models} - {part.name for part in parts}):
        raise LatentsmithError(
            f"An export is replaced whole, so {out} would lose its {some(lost)}. "
            "Add them to --components, or choose another --out."
        )


def _recipe(source: Source, parts: Sequence[CoreMLPart], options: CoreMLOptions, texts: Mapping[str, bytes]) -> str:
    facts = {
        "programs": PROGRAMS_VERSION,
        "source": source.description,
        "options": asdict(options),
        "parts": {naming.package_names(source, part, None)[0]: part.files.identity() for part in parts},
        "dtypes": [str(part.dtype) for part in parts] + [source.base.model_files.has_own_vae],
        "pipeline": source.family.pipeline_config,
        "texts": {name: hashlib.sha256(data).hexdigest() for name, data in texts.items()},
    } | ({"clip_skip": source.base.clip_skip} if source.base.clip_skip > 1 else {})
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _reusable(out: Path, recipe: str, verify: bool) -> CoreMLManifest | None:
    if not has_manifest(out) or (manifest := read_manifest(out)).recipe != recipe:
        return None
    can_serve = verification.can_be_checked(manifest) or not verify
    return manifest if can_serve and not find_damage(out, manifest) else None


def _least_bytes(parts: Sequence[CoreMLPart]) -> int:
    """Counting them also refuses any weights that do not fit their network."""

    def bits(part: CoreMLPart) -> int:
        if not part.takes_palettes:
            return 4 * part.dtype.itemsize  # Each half of a VAE holds about half of its weights.
        if part.options.bits != 16:
            return part.options.bits
        return 2 if part.is_tuned else 8 * part.dtype.itemsize

    return sum(math.prod(weight.shape) * bits(part) for part in parts for weight in part.weights.values()) // 8


def _finish(folder: Path, manifest: CoreMLManifest, settings: CoreMLSettings) -> Verdict:
    """A check that these same files have passed, on this kind of machine, is not run again."""
    if settings.compile:
        return compile_and_check(folder, manifest, not settings.no_verify, settings.device)
    if settings.no_verify:
        return verification.skipped(manifest)
    ran = [getattr(manifest.verdict, key, None) for key in ("engine", "device")]
    if not manifest.verdict or ran != [engine().name, settings.device]:
        manifest.verdict = verification.check_packages(folder, manifest, settings.device)
        manifest.verdict.require_no_faults()
        manifest.write(folder)
    return manifest.verdict


def _count_operations(package: Path) -> dict[str, int]:
    """The Neural Engine takes no float32, and few operations of rank 5."""
    results = read_package(package).inner_results
    return {
        "operations": len(results),
        "float32_operations": sum(var.dtype == torch.float32 for var in results),
        "rank_5_operations": sum(len(var.shape) >= 5 for var in results),
    }


def _summary(out: Path, manifest: CoreMLManifest) -> dict[str, Any]:
    packages = [
        {
            "path": path,
            "component": model.name,
            "size": model.size and list(model.size),
            "bits_per_weight": model.bits_per_weight,
        }
        | _count_operations(out / path)
        for model in manifest.models
        for path in manifest.paths_of(model)
    ]
    sizes = [list(variant.size) for variant in manifest.variants]
    return manifest.options | {"sizes": sizes, "packages": packages, "bytes": size_on_disk(out)}
