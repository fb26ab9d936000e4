"""`train`: fill the store, then fine-tune from it with only the denoiser in memory."""

import os
from typing import Any, TypedDict

from latentsmith.data.buckets import Buckets
from latentsmith.data.dataset import Dataset, open_dataset
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.families.registry import open_model
from latentsmith.precompute.executors import LocalExecutor
from latentsmith.precompute.job import CacheJob, CacheSummary
from latentsmith.precompute.manifest import Manifest
from latentsmith.reports.gallery import gather_gallery
from latentsmith.reports.run import RunReport
from latentsmith.runtime.devices import Placement, dtype_name, explain_out_of_memory, release_memory
from latentsmith.runtime.files import PathLike, absolute, local_path
from latentsmith.runtime.progress import note
from latentsmith.runtime.runs import RunFolder
from latentsmith.store.entries import DamagedEntryError, content_key
from latentsmith.store.shelf import Store
from latentsmith.store.uses import User
from latentsmith.training import resuming
from latentsmith.training.batches import Batches
from latentsmith.training.checkpoints import latest_checkpoint
from latentsmith.training.config_files import gather_settings
from latentsmith.training.loop import Loop
from latentsmith.training.metrics import Metrics
from latentsmith.training.previews import Previews
from latentsmith.training.settings import TrainSettings
from latentsmith.training.trainer import Trainer

REBUILDS = 2  # A store that is damaged again and again has a failing disk.
DEFAULT_PREVIEWS = 2
OUT_OF_MEMORY = "Try --gradient-checkpointing, --dtype bfloat16, or a lower --batch-size or --resolution."


class TrainSummary(TypedDict):
    out: str
    weights: str
    report: str
    steps: int
    resumed_from: int
    loss: float | None
    validation_loss: float | None
    cache: CacheSummary


def train(
    source: PathLike | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    **settings: Any,
) -> TrainSummary:
    """Train a LoRA, or with `full=True` a whole denoiser. The same call resumes.

    The other keywords are the fields of `TrainSettings`, and override those of the TOML file `config`.
    """
    given = gather_settings({"source": source, "model": model, "out": out} | settings, config)
    assert given.source and given.model and given.out
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise LatentsmithError("Training runs in one process. Start it without torchrun or a multi-process launcher.")
    dataset = open_dataset(given.source, trigger=given.trigger)
    family = open_model(given.model, given.vae)
    if family.located.loras:
        raise LatentsmithError(
            f"{given.model} is a LoRA run, not a base model. To go on with it, repeat its command with more --steps."
        )
    if given.convolutions and family.convolution_targets is None:
        raise LatentsmithError(f"{family.name} has no convolutions to adapt. Leave out --convolutions.")
    if family.spec.trains_better_as:
        note(
            f"This model is distilled, and training wears its few-step sampling away. Train on "
            f"{family.spec.trains_better_as} instead: that LoRA also applies to this model."
        )
    placement, folder = family.placement(given.device, given.dtype), RunFolder(local_path(given.out, "--out"))
    resolved = _resolve(given, family, placement)
    assert resolved.resolution is not None
    buckets = Buckets(resolved.resolution[0], family.size_multiple, resolved.square)
    with resuming.claim(folder):
        for _ in range(REBUILDS):
            try:
                return _attempt(folder, resolved, dataset, family, placement, buckets)
            except DamagedEntryError as error:
                note(f"{error} Encoding what is damaged again.")
            release_memory()
        return _attempt(folder, resolved, dataset, family, placement, buckets)


def _resolve(given: TrainSettings, family: Family, placement: Placement) -> TrainSettings:
    """Fill in the defaults, and spell locations so that the run's config.toml works from any folder."""
    assert given.source is not None
    defaults = {
        "resolution": [family.spec.resolution],
        "alpha": float(given.rank),
        "ema": 0.999 if given.full else 0.0,
        "lr": 1e-5 if given.full else 1e-4,
        "dtype": dtype_name(placement.dtype),
    }
    places = {
        "source": absolute(given.source),
        "model": family.located.repository.name,
        "vae": None if family.located.has_own_vae else family.located.vae.repository.name,
        "store": given.store and absolute(given.store),
    }
    return given.model_copy(update={k: v for k, v in defaults.items() if getattr(given, k) is None} | places)


def _attempt(
    folder: RunFolder, settings: TrainSettings, dataset: Dataset, family: Family, placement: Placement, buckets: Buckets
) -> TrainSummary:
    # Until its first checkpoint a run has nothing to lose, so settings that did not fit the machine may be changed.
    checkpoint = latest_checkpoint(folder.checkpoints)
    if checkpoint:
        resuming.check_settings(folder, settings)
    else:
        resuming.refuse_to_overwrite(folder)
    with CacheJob(
        dataset, family, buckets, Store(settings.store), LocalExecutor([placement.device], placement.dtype)
    ) as job:
        job.refuse_damage()
        inputs = {
            "denoiser": content_key(family.denoiser_files.identity()),
            "scheduler": content_key(family.process.config),
            "vae": job.latents.shelf.name,
            "text encoder": job.text.shelf.name,
        }
        if checkpoint:
            resuming.check_model(folder, checkpoint, inputs)
        cached = job.run(settings.preview_prompt or (), User("run", str(folder.path)))
        job.refuse_damage()
        manifest = job.manifest()
        batches = Batches(manifest, job.latents.shelf, job.caption_reader(), job.prompt(""), settings)
        if checkpoint:
            resuming.check_dataset(folder, checkpoint, batches.fingerprint, manifest)
        previews = Previews(
            folder.previews, settings.preview_prompt or _captions(manifest, batches), job, placement, settings
        )
        gallery = gather_gallery(dataset, buckets, manifest.table, cached["skipped"])

    resumed = checkpoint.step if checkpoint else None
    with explain_out_of_memory("training", OUT_OF_MEMORY):
        trainer = Trainer(family, placement, settings)
        if checkpoint:
            checkpoint.restore(trainer)
        resuming.record(folder, settings, manifest)
        previews.forget_after(resumed)
        metrics = Metrics(folder.metrics, resumed)
        report = RunReport(folder.report, settings.model_dump(exclude_none=True), previews.prompts, gallery)
        _announce(settings, trainer, placement, manifest)
        inputs["dataset"] = batches.fingerprint
        try:
            Loop(folder, settings, family, placement, inputs, batches, previews, metrics, report, trainer).run()
        except DamagedEntryError:
            batches.check_entries()
            raise

    last = {name: dict(metrics.series(name)).get(trainer.step) for name in ("loss", "validation_loss")}
    return TrainSummary(
        out=str(folder.path),
        weights=str(folder.model if settings.full else folder.lora),
        report=str(folder.report),
        steps=trainer.step,
        resumed_from=resumed or 0,
        loss=last["loss"],
        validation_loss=last["validation_loss"],
        cache=cached,
    )


def _captions(manifest: Manifest, batches: Batches) -> list[str]:
    """Some of the dataset's own captions, which are in the store already."""
    return list(dict.fromkeys(manifest[index].caption for index in batches.order[:100]))[:DEFAULT_PREVIEWS]


def _announce(settings: TrainSettings, trainer: Trainer, placement: Placement, manifest: Manifest) -> None:
    what = "the whole denoiser" if settings.full else f"a rank {settings.rank} LoRA"
    count = sum(parameter.numel() for parameter in trainer.parameters.values())
    repeated = int(manifest.table["repeats"].to_numpy().sum())
    repeats = f" ({repeated:,} with the repeats that their folders' names ask for)" if repeated > len(manifest) else ""
    note(
        f"Training {what} ({count:,} parameters) on {len(manifest):,} pictures{repeats} "
        f"at {settings.resolution} px, on {placement.device} in {settings.dtype}"
        + (", with gradient checkpointing." if trainer.recomputes else ".")
        + (f" Resuming at step {trainer.step} of {settings.steps}." if trainer.step else "")
    )
