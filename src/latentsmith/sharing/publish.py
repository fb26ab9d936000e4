"""`publish`: a run's LoRA, its previews and a model card, on the Hugging Face Hub.

Nothing else of the run is read for uploading. Its report, its manifest and its config show the dataset.
"""

import filecmp
import json
import re
import tempfile
from pathlib import Path

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import note
from latentsmith.exporters.common.destination import export_tag
from latentsmith.exporters.webgpu.manifest import is_export
from latentsmith.files import seals, unsealed
from latentsmith.files.paths import file_stem, local_path
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_weights import run_of, saved_weights
from latentsmith.files.state_dict import open_state_dict
from latentsmith.lora.metadata import step_in
from latentsmith.sampling.references import was_trained_on_references
from latentsmith.settings import command
from latentsmith.sharing.card import CARD, write_card
from latentsmith.sharing.gallery import gather_previews
from latentsmith.sharing.headers import adapter_facts, stated_facts
from latentsmith.sharing.settings import PublishSettings, is_hub_id
from latentsmith.sharing.space import publish_space
from latentsmith.sharing.upload import README, PublishSummary, upload
from latentsmith.weights.locator import HUB_FILE
from latentsmith.weights.repository import Folder


@command(PublishSettings, "run")
def publish(settings: PublishSettings) -> PublishSummary:
    """Upload a run's LoRA and a model card to the Hub, or a WebGPU export as a Space. It is private unless `public`."""
    if is_export(site := local_path(settings.run, "The run")):
        return publish_space(site, settings)
    if settings.weights_to:
        raise LatentsmithError(f"--weights-to is for a WebGPU export, and {settings.run} is not one. Leave it out.")
    run, own, step = _find_lora(settings.run)
    lora = own if settings.lora is None else _check_export(local_path(settings.lora, "--lora"), run, own, step)
    tensors, metadata = open_state_dict(lora)
    facts = adapter_facts(lora, tensors, metadata) | stated_facts(metadata)
    if facts["tags"]:
        note(
            "The LoRA's header has the words of its captions, as `inspect` shows. To leave them out, give --lora an "
            "export that was made with --no-training-metadata."
        )
    resized = f"-rank{facts['rank']}" if "resize_loss" in facts else ""
    name = f"{file_stem(settings.to.partition('/')[2], step)}{resized}.safetensors"
    previews = [] if settings.no_previews else gather_previews(run, step)
    base = settings.base_model or _hub_id_of(str((run.read_config() or {})["model"]))
    card = write_card(settings.to, name, facts, previews, base, settings.license, bool(was_trained_on_references(run)))
    with tempfile.TemporaryDirectory(prefix="latentsmith-", ignore_cleanup_errors=True) as folder:
        files = {name: lora, README: Path(folder, README)} | {e.name: Path(folder, Path(e.name).name) for e in previews}
        with explain_os_errors(f"write to {folder}"):
            CARD.write(files[README], card)
            for each in previews:
                files[each.name].write_bytes(each.png)
        summary = PublishSummary(
            repo=settings.to,
            url=None,
            private=not settings.public,
            step=step,
            weights_repo=None,
            files={name: path.stat().st_size for name, path in files.items()},
            uploaded=[],
            commit=None,
            card=files[README].read_text("utf-8"),
        )
        if not settings.dry_run:
            done = upload(settings.to, files, f"Add {name}", settings.public, settings.force, Path(folder))
            summary.update({"url": done.url, "commit": done.commit, "uploaded": done.files})
    return summary


def _find_lora(name: str) -> tuple[RunFolder, Path, int]:
    """A checkpoint's file comes before the run's copy of it, which a run that is still training replaces."""
    if not (run := run_of(path := local_path(name, "The run"))):
        raise LatentsmithError(
            f"{name} is not a run. Give the folder that `train --out` made, RUN@400, RUN@best, or a WebGPU export."
        )
    if (run.read_config() or {}).get("full"):
        raise LatentsmithError(
            f"{name} is a full fine-tune, and `publish` uploads LoRAs. Use `export --to diffusers`, and `hf upload`."
        )
    lora = saved_weights(run, path)
    if (step := step_in(open_state_dict(lora).metadata)) is None or not _is_as_written(lora):
        raise LatentsmithError(
            f"{lora} is not as the run saved it, so it may hold anything. Name a checkpoint, as in {run.path}@best."
        )
    saved = run.checkpoint(step) / lora.name
    return run, saved if saved.is_file() and filecmp.cmp(saved, lora, shallow=False) else lora, step


def _is_as_written(lora: Path) -> bool:
    """The first release wrote no seals."""
    if found := seals.find_seal(lora):
        return seals.is_intact(lora, found)
    return unsealed.holds(lambda path: bool(unsealed.described_weights(path)), lora)


def _check_export(path: Path, run: RunFolder, own: Path, step: int) -> Path:
    """So that the previews and the card are of the file that they go with."""
    digest = Folder(own.parent).digest(own.name)
    metadata = open_state_dict(path).metadata
    is_ours = export_tag("lora").items() <= metadata.items() and _is_as_written(path)
    made_from = (
        [(each["sha256"], each["strength"]) for each in json.loads(metadata["latentsmith.loras"])] if is_ours else []
    )
    if made_from != [(digest, 1)]:
        raise LatentsmithError(
            f"{path} is not an export of step {step} of {run.path}, alone and at strength 1. "
            f"Make one with `latentsmith export {run.path}@{step} --to comfy`, or name the step that it was made from."
        )
    return path


def _hub_id_of(model: str) -> str | None:
    """A run records a model on this machine by its whole path."""
    repo = (match["model"] if (match := re.fullmatch(HUB_FILE, model)) else model).partition("@")[0]
    return repo if is_hub_id(repo) else None
