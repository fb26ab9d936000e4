"""The Resources folder of compiled models, which Apple's Swift pipeline and Mochi Diffusion load. It takes Xcode."""

import filecmp
import json
import shlex
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import check_stop, note
from latentsmith.exporters.common.verdict import Verdict
from latentsmith.exporters.coreml.contents import changes, find_damage
from latentsmith.exporters.coreml.manifest import RESOURCES, VOCABULARY, CoreMLManifest, read_manifest
from latentsmith.exporters.coreml.mil.package import link_or_copy
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.mil.reader import read_package
from latentsmith.exporters.coreml.runner import is_recent_mac
from latentsmith.exporters.coreml.verification import check_packages, skipped
from latentsmith.exporters.settings import CompileSettings
from latentsmith.files.atomic import atomic, writing
from latentsmith.files.ownership import OccupiedError, files_in
from latentsmith.files.paths import local_path
from latentsmith.files.seals import file_digest
from latentsmith.settings import command

COMPILED_WEIGHTS = "weights/weight.bin"


@command(CompileSettings, "export")
def compile(settings: CompileSettings) -> dict[str, Any]:
    """On a Mac, compile the packages of a Core ML export into its Resources folder, and run what was compiled."""
    folder = local_path(settings.export, "The export")
    check_compiler(folder, read_manifest(folder).options["layout"])
    coremltools()
    with writing(folder):
        manifest = read_manifest(folder)  # An export may have replaced it while this waited.
        if damage := find_damage(folder, manifest):
            raise LatentsmithError(f"{folder} cannot be compiled. {damage}")
        verdict = compile_and_check(folder, manifest, not settings.no_verify)
    if hasattr(verdict, "remedy") and not settings.no_verify:
        note(f"The compiled models were not run, because {folder} was exported with --no-verify.")
    return {"out": str(folder)} | verdict.model_dump()


def check_compiler(folder: Path, layout: str) -> None:
    if layout != "apple":
        raise LatentsmithError("ComfyUI-CoreMLSuite loads packages, so only --layout apple is compiled.")
    if not is_recent_mac():
        raise LatentsmithError(
            "Compiling needs macOS 13 or later, with Xcode. Export without --compile, copy the folder to the Mac, "
            f"and there run: latentsmith compile {shlex.quote(folder.name)}\n"
            "That runs `xcrun coremlcompiler compile` on each package, and names the results as Swift expects."
        )
    if _xcrun("--find", "coremlcompiler").returncode:
        raise LatentsmithError(
            "Compiling needs the whole of Xcode, and not only its command line tools. Install it, and run: "
            "sudo xcode-select --switch /Applications/Xcode.app"
        )


def compile_and_check(folder: Path, manifest: CoreMLManifest, verify: bool, device: str | None = None) -> Verdict:
    """Compiled models take their name, and the place of earlier ones, only once they have passed their check."""
    names = {variant.folder: Path(variant.folder, RESOURCES).as_posix() for variant in manifest.variants}
    _refuse_to_lose(folder, manifest, names.values())
    with ExitStack() as unfinished:
        made = {size_folder: unfinished.enter_context(atomic(folder / name)) for size_folder, name in names.items()}
        first = made[manifest.variants[0].folder]
        for variant in manifest.variants:
            size_folder, scratch = folder / variant.folder, made[variant.folder]
            scratch.mkdir()
            for model in manifest.models_at(variant.size):
                for package, name in zip(model.packages, model.compiled, strict=True):
                    _compile_package(size_folder / package, scratch / name)
                    if scratch != first:
                        _share_weights(scratch / name / COMPILED_WEIGHTS, first / name / COMPILED_WEIGHTS)
            _show_to_mochi(scratch)
            for name in (name for name in VOCABULARY if (size_folder / name).is_file()):
                shutil.copyfile(size_folder / name, scratch / name)
        verdict = check_packages(folder, manifest, device, made) if verify else skipped(manifest)
        if verdict.faults:
            raise LatentsmithError(f"The compiled models failed their check, and were not kept. {verdict.faults[0]}")
        _refuse_to_lose(folder, manifest, names.values())
        digests = defaultdict(list)
        for within, name in names.items():
            for place in [folder / name] * (folder / name).is_dir() + [made[within]]:
                for file in files_in(place):
                    digests[f"{name}/{file}"].append(file_digest(place / file, is_new=place == made[within]))
        manifest.compiled_files = {file: sorted(set(each)) for file, each in digests.items()}
        manifest.write(folder)
    return verdict.model_copy(update={"resources": list(names.values())})


def _refuse_to_lose(folder: Path, manifest: CoreMLManifest, replaced: Iterable[str]) -> None:
    inside = tuple(f"{name}/" for name in replaced)
    if changed := [name for name in changes(folder, manifest) if f"{name}/".startswith(inside)]:
        raise OccupiedError(
            f"Compiling replaces {RESOURCES}, and would remove {some(changed, 3)}, which you added or changed. "
            "Move that out first."
        )


def _compile_package(package: Path, target: Path) -> None:
    check_stop()
    note(f"Compiling {target.name}")
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        done = _xcrun("coremlcompiler", "compile", str(package), scratch)
        results = list(Path(scratch).glob("*.mlmodelc"))
        if done.returncode or len(results) != 1:
            raise LatentsmithError(f"Xcode could not compile {package.name}: {(done.stderr or done.stdout).strip()}")
        results[0].rename(target)
    try:
        [described] = json.loads((target / "metadata.json").read_bytes())
        found = {each["name"]: tuple(json.loads(each["shape"])) for each in described["inputSchema"]}
    except (OSError, ValueError, LookupError, TypeError):
        found = None
    if found != {var.name: var.shape for var in read_package(package).inputs}:
        raise LatentsmithError(
            f"Xcode compiled {package.name} without a metadata.json that lists its inputs, which Mochi Diffusion and "
            "Apple's Python pipeline read. Try a newer Xcode."
        )


def _show_to_mochi(resources: Path) -> None:
    """Mochi Diffusion knows a UNet for ControlNets only by the whole one's metadata. Swift then loads the chunks."""
    if (chunk := resources / "ControlledUnetChunk1.mlmodelc").is_dir():
        (whole := resources / "ControlledUnet.mlmodelc").mkdir()
        shutil.copyfile(chunk / "metadata.json", whole / "metadata.json")


def _share_weights(path: Path, earlier: Path) -> None:
    if path.is_file() and earlier.is_file() and filecmp.cmp(path, earlier, shallow=False):
        path.unlink()
        link_or_copy(earlier, path)


def _xcrun(*arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(["xcrun", *arguments], capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        return subprocess.CompletedProcess(arguments, 1, "", str(error))
