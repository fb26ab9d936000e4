"""Taking a checkpoint elsewhere: as a file, into ComfyUI, as a web page, or to the Hub."""

from pathlib import Path
from typing import Any, NamedTuple

from starlette.responses import FileResponse, Response

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.targets import TARGETS, ExportSettings
from latentsmith.files.paths import file_stem
from latentsmith.files.run_choice import ScoredCheckpoint
from latentsmith.sharing.settings import PublishSettings
from latentsmith.ui.access import UNFRAMED
from latentsmith.ui.forms import checked, fields_of, read_form
from latentsmith.ui.pages import hub_tokens
from latentsmith.ui.routing import BUSY_POLL, Asked, Reply, action, page
from latentsmith.ui.run_history import history_of
from latentsmith.ui.run_status import RunStatus, status_of
from latentsmith.ui.screens.compare import with_checkpoints
from latentsmith.ui.studio import Studio

WEB = ("title", "bits", "size")
FILES = ("to", "rank", "dtype", "no_training_metadata")
PUBLISHING = ("to", "public", "license", "no_previews", "dry_run")
LORA_FORMATS = ("comfy", "kohya", "peft")
COMPILED = ("webgpu", "coreml")  # These load the whole model, so they wait for the device.


class Shipment(NamedTuple):
    status: RunStatus
    checkpoint: ScoredCheckpoint

    @property
    def model(self) -> str:
        """As a command names it."""
        return f"{self.status.path}@{self.checkpoint['step']}"

    @property
    def stem(self) -> str:
        return file_stem(self.status.path.name, self.checkpoint["step"])


def _shipment(studio: Studio, run: str, step: str | None) -> Shipment:
    """By default the recommended checkpoint."""
    scores = history_of((status := status_of(studio, run)).run).scores
    if found := next(
        (each for each in scores["checkpoints"] if str(each["step"]) == (step or str(scores["best"]))), None
    ):
        return Shipment(status, found)
    raise LatentsmithError(f"{status.path.name} has no checkpoint {f'at step {step}' if step else 'yet'}.")


def _posted(studio: Studio, asked: Asked) -> Shipment:
    """The form names the step that was shown, since the recommended one may change."""
    return _shipment(studio, asked.form.get("run", ""), asked.form.get("step"))


def ship(studio: Studio, asked: Asked) -> Response:
    runs = with_checkpoints(studio)
    if not (run := asked.query.get("run") or next((str(each.path) for each in runs), None)):
        return asked.show("ship.html", shipment=None)
    shipment = _shipment(studio, run, asked.query.get("step"))
    jobs = [job for job in studio.jobs.all(subject=shipment.status.path) if job.spec.task in ("export", "publish")]
    own = [job for job in jobs if shipment.model in (job.spec.keywords.get("model"), job.spec.keywords.get("run"))]
    unoffered = ("webgpu", *LORA_FORMATS * bool(shipment.status.settings.get("full")))
    return asked.show(
        "ship.html",
        poll=BUSY_POLL * any(job.is_live for job in own),
        runs=runs,
        shipment=shipment,
        scores=history_of(shipment.status.run).scores,
        size=Path(shipment.checkpoint["file"]).stat().st_size,
        comfy=studio.machine()["comfy"],
        latest={job.spec.stamp: job for job in own},
        exporting=fields_of(ExportSettings),
        formats=[name for name in TARGETS if name not in unoffered],
        publishing=fields_of(PublishSettings),
        is_signed_in=bool(hub_tokens()),
    )


def download(studio: Studio, asked: Asked) -> Response:
    """A checkpoint's LoRA, or the file that an export wrote."""
    if "job" in asked.query:
        path = _exported(studio, asked.query["job"])
        name = path.name
    else:
        shipment = _shipment(studio, asked.query.get("run", ""), asked.query.get("step"))
        path, name = studio.workspace.admit(shipment.checkpoint["file"]), f"{shipment.stem}.safetensors"
    if not path.is_file() or path.suffix != ".safetensors":
        raise LatentsmithError(f"{path} is no longer there.")
    return FileResponse(path, filename=name, media_type="application/octet-stream")


def _exported(studio: Studio, name: str) -> Path:
    if (job := studio.jobs.named(name)).spec.task != "export" or not job.result:
        raise LatentsmithError("That job has exported nothing.")
    return studio.workspace.admit(job.result["out"])


def site(studio: Studio, asked: Asked) -> Response:
    """Only an export that was made from here is served, since its scripts run with this page's rights."""
    folder = _exported(studio, asked.request.path_params["job"])
    path = studio.workspace.admit(str(folder / (asked.request.path_params["name"] or "index.html")))
    if not folder.is_dir():
        raise LatentsmithError(f"{folder} is no longer there. Export the page again.")
    if not (path.is_relative_to(folder) and path.is_file()):
        return Response(status_code=404)
    return FileResponse(path, headers={"Content-Security-Policy": UNFRAMED})


def _export(studio: Studio, shipment: Shipment, purpose: str, title: str, given: dict[str, Any], out: str) -> Reply:
    """`out` is not the page's to choose."""
    keywords = checked(ExportSettings, given | {"model": shipment.model}, studio.workspace.admit_setting)
    is_queued = keywords["to"] in COMPILED
    studio.start("export", title, shipment.status.path, keywords | {"out": out}, is_queued, purpose)
    return {}


def to_comfy(studio: Studio, asked: Asked) -> Reply:
    if not (loras := studio.machine()["comfy"]["loras"]):
        raise LatentsmithError("Start latentsmith ui with --models-dir and ComfyUI's folder.")
    return _export(studio, _posted(studio, asked), "comfy", "Copying to ComfyUI", {"to": "comfy"}, f"{loras}/")


def to_web(studio: Studio, asked: Asked) -> Reply:
    shipment, given = _posted(studio, asked), read_form(ExportSettings, asked.form, WEB) | {"to": "webgpu"}
    out = studio.workspace.admit(f"exports/{shipment.stem}-webgpu")
    return _export(studio, shipment, "web", "Exporting the web page", given, str(out))


def to_file(studio: Studio, asked: Asked) -> Reply:
    shipment, given = _posted(studio, asked), read_form(ExportSettings, asked.form, FILES)
    if (to := given.get("to")) not in TARGETS:
        raise LatentsmithError(f"Choose one of {', '.join(TARGETS)}.")
    folder = studio.workspace.admit(f"exports/{shipment.stem}-{to}")
    return _export(studio, shipment, "file", f"Exporting to {to}", given, f"{folder}/")


def publish(studio: Studio, asked: Asked) -> Reply:
    shipment, given = _posted(studio, asked), read_form(PublishSettings, asked.form, PUBLISHING)
    if not (to := given.get("to", "").strip()):
        raise LatentsmithError("Name the repository, as USER/NAME.")
    keywords = checked(PublishSettings, given | {"to": to, "run": shipment.model}, studio.workspace.admit)
    studio.start("publish", "Publishing", shipment.status.path, keywords, is_queued=False, stamp="hub")
    return {}


ROUTES = [
    page("/ship", ship),
    page("/ship/download", download),
    page("/site/{job}/{name:path}", site),
    action("/ship/comfy", to_comfy),
    action("/ship/web", to_web),
    action("/ship/file", to_file),
    action("/ship/publish", publish),
]
