"""The commands that write an export, and those that run one."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import sleep
from typing import Annotated, Any

from cyclopts import Parameter

import latentsmith
from latentsmith.cli.flags import Json, flags, show
from latentsmith.errors import LatentsmithError, UnfinishedError, some
from latentsmith.events.jobs import note
from latentsmith.exporters.settings import CompileSettings, VerifySettings
from latentsmith.exporters.targets import ExportSettings
from latentsmith.files.paths import absolute

Several = Annotated[list[str] | None, Parameter(consume_multiple=True)]


@flags(ExportSettings)
def export(model: str, /, *, components: Several = None, json: Json = False, **given: Any) -> None:
    """Write a model or its LoRAs for another program, then load the result and compare it with PyTorch."""
    summary = latentsmith.export(model, components=components or (), **given)
    out = _as_typed(summary["out"], given.get("out", ""))
    if reason := summary.get("reason"):
        remedy = summary.get("remedy", f"`latentsmith verify {shlex.quote(out)}` does it later.")
        note(f"The export is not verified: {reason}. {remedy}")
    checked = "and checked it against PyTorch" if summary["verified"] else "not verified"
    next_step = f" To try it: latentsmith serve {shlex.quote(out)}" if summary["to"] == "webgpu" else ""
    resized = f"{_resize_line(summary['resize'])}\n" if "resize" in summary else ""
    show(summary, f"{resized}Wrote {out}, {checked}.{next_step}", json)


def _as_typed(path: str, given: str) -> str:
    return given if absolute(given) == path else os.path.join(given, os.path.basename(path))


def _resize_line(resize: Mapping[str, Any]) -> str:
    if not resize["resized"]:
        return f"No layer has a rank above {resize['rank']}, so nothing was resized."
    return (
        f"Resized {resize['resized']:,} of {resize['layers']:,} layers to rank {resize['rank']}. "
        f"That loses {resize['loss']:.1%} of the change to the weights, by its norm. "
        f"The worst layer, {resize['worst_layer']}, loses {resize['worst_loss']:.1%}."
    )


@flags(CompileSettings)
def compile(export: str, /, *, json: Json = False, **given: Any) -> None:
    """On a Mac with Xcode, compile a Core ML export into the Resources folder that Swift and Mochi Diffusion load."""
    summary = latentsmith.compile(export, **given)
    show(summary, f"Wrote {', '.join(summary['resources'])} in {export}.", json)


@flags(VerifySettings)
def verify(export: str, /, *, json: Json = False, **given: Any) -> None:
    """Run an export on this machine, and compare each of its stages with PyTorch."""
    try:
        summary = latentsmith.verify(export, **given)
    except UnfinishedError as error:
        if json:
            show(error.summary, "", as_json=True)
        raise
    show(summary, "\n".join([*map(_stage_line, summary["stages"]), f"{export} is verified."]), json)


def _stage_line(stage: Mapping[str, Any]) -> str:
    match = "exact" if stage["decibels"] is None else f"{stage['decibels']:.0f} dB"
    form = " ".join(filter(None, (stage.get("precision"), stage.get("variant"))))
    return f"{stage['name']:<40}{form:<24}{match:>7}{stage['milliseconds']:>10.0f} ms"


def serve(export: str, /, *, port: int | None = None, json: Json = False) -> None:
    """Serve a WebGPU export to this machine's browser, until Ctrl-C.

    Args:
        export: A folder that `export --to webgpu` wrote.
        port: By default 8000, or any free one if that is taken.
    """
    serve_until_stopped(export, port, lambda url: show({"url": url}, f"Open {url} in a browser. Ctrl-C stops.", json))


def serve_until_stopped(export: str, port: int | None, announce: Callable[[str], None]) -> None:
    from latentsmith.exporters.webgpu.folder import edited, incompleteness
    from latentsmith.exporters.webgpu.manifest import WEIGHTS, read_manifest
    from latentsmith.exporters.webgpu.server import USUAL_PORTS, serving
    from latentsmith.files.paths import local_path

    folder = local_path(export, "The export")
    manifest = read_manifest(folder)
    if fault := incompleteness(folder, manifest):
        raise LatentsmithError(f"{folder} is not a whole export. {fault}")
    if changed := edited(folder, manifest):
        note(f"Changed since the export: {some(changed)}.")
    if manifest.weights_url != f"{WEIGHTS}/":
        note(f"The page takes its weights from {manifest.weights_url}, so they must have been uploaded there.")
    with serving(folder, USUAL_PORTS if port is None else [port]) as url, suppress(KeyboardInterrupt):
        announce(url)
        sys.stdout.flush()
        while True:
            sleep(60)  # Unlike a wait on a lock, this can be interrupted on Windows.
