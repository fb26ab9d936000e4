"""All that the main process does before the first step: check the run folder, fill the store, and plan the memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from latentsmith.compute.devices import Placement, release_memory
from latentsmith.data.dataset import Dataset
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.families.base import Family
from latentsmith.files.run_folder import RunFolder
from latentsmith.precompute.captions import CaptionReader
from latentsmith.precompute.executors import LocalExecutor
from latentsmith.precompute.job import CacheJob, CacheSummary, Subset
from latentsmith.precompute.manifest import Caption, Manifest, check_epoch
from latentsmith.reports.gallery import Gallery, gather_gallery
from latentsmith.store.entries import content_key
from latentsmith.store.namespace import Namespace, Store
from latentsmith.store.pins import Owner
from latentsmith.training import branches, resume
from latentsmith.training.base_predictions import Trajectory, forget_predictions
from latentsmith.training.batches import SampleOrder
from latentsmith.training.branches import READING
from latentsmith.training.checkpoints import Checkpoint, latest_checkpoint
from latentsmith.training.config.defaults import check_together
from latentsmith.training.config.recipes import fit_to_dataset
from latentsmith.training.config.settings import DataSettings, MemorySettings, RunSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.memory.plan import BatchShape, MemoryPlan, plan_memory
from latentsmith.training.metrics import forget_after
from latentsmith.training.preservation import other_trajectories, with_other_prompts
from latentsmith.training.preview_model import PreviewPlan, open_preview_model, pass_pixels
from latentsmith.training.previews import Preview, PreviewRequests, forget_previews_after
from latentsmith.training.targets import Targets, choose_targets
from latentsmith.training.text_targets import with_text_targets
from latentsmith.training.training_adapter import TrainingAdapter, choose_adapter
from latentsmith.weights.loader import read_weights
from latentsmith.weights.memory_plan import MemoryOptions, measure_budget

PREVIEW_CANDIDATES = 100


@dataclass(frozen=True)
class RunSetup:
    """It is sent to every process. `settings` now say how the weights are quantized."""

    settings: RunSettings
    inputs: dict[str, str]
    checkpoint: Checkpoint | None
    targets: Targets
    plan: MemoryPlan
    manifest: Manifest
    latents: Namespace
    text: CaptionReader | None
    empty: Caption
    previews: list[Preview]
    preserved: list[Trajectory]
    drift: list[Trajectory]
    metrics: list[dict[str, Any]]
    gallery: Gallery
    cached: CacheSummary
    adapter: TrainingAdapter | None
    preview_plan: PreviewPlan | None

    def check_shared(self, run: RunFolder) -> None:
        """For a process on another machine than the main process."""
        if not (run.config.exists() and self.latents.store.list(f"{self.latents.store.root}/uses")):
            raise LatentsmithError(
                f"{run.path} and the store {self.latents.store.location} must be shared by every machine. "
                "Put --out and --store on a disk that all of them mount."
            )

    def set_damage_aside(self) -> None:
        """Find every damaged entry of this run, so that one cache job can rebuild them all."""
        for row in map(self.manifest.__getitem__, range(len(self.manifest))):
            entries = [(self.latents, e) for v in row.views for e in (v.latents, *v.references, v.mask) if e]
            captions = [*row.captions, *(each for view in row.views for each in view.captions)]
            entries += [(self.text.namespace, each.entry) for each in captions if self.text and each.entry]
            for namespace, entry in entries:
                if not namespace.is_intact(entry):
                    namespace.set_aside([entry])


def open_datasets(settings: DataSettings, inputs: Mapping[str, str] | None = None) -> list[Dataset]:
    """`inputs` are those of the checkpoint that a run resumes from."""
    tables = settings.all_datasets
    sources = [table.source or "" for table in tables]
    as_first_read = bool(inputs and not READING.keys() <= inputs.keys())
    return [Dataset(source, table, sources, as_first_read) for source, table in zip(sources, tables, strict=True)]


def check_samples(folder: RunFolder, settings: RunSettings, checkpoint: Checkpoint, order: SampleOrder) -> None:
    """A run of the first release reads its dataset as that did, but for what that read wrongly."""
    try:
        resume.check_dataset(folder, checkpoint, order.fingerprint, order.manifest)
    except LatentsmithError as error:
        if READING.keys() <= checkpoint.inputs.keys():
            raise
        start = f"--model {folder.path}" if settings.adapter.full else f"--init-lora {folder.path}"
        raise LatentsmithError(
            f"{error} If you changed nothing, the earlier version that began this run misread the dataset, as by "
            "cutting off the trigger, ignoring references or a metadata file, or taking reg/ for the subject. "
            f"To go on from what the run has learned, give {start} with the new --out."
        ) from error


def starting_point(
    folder: RunFolder, settings: RunSettings, family: Family, placement: Placement, dist: DistributedContext
) -> tuple[Checkpoint | None, RunSettings]:
    """Until its first checkpoint a run has nothing to lose, so settings that did not fit the machine may be changed."""
    if (checkpoint := latest_checkpoint(folder.checkpoints)) is None:
        resume.refuse_to_overwrite(folder)
        return branches.borrow(settings, family)
    flat = resume.check_settings(folder, settings.flat, checkpoint, settings.data.batch_size * dist.size)
    check_together(flat, family, placement)  # Again, with the quantization that the run chose.
    return checkpoint, RunSettings.of(flat)


def counted_in_steps(
    folder: RunFolder | None, settings: RunSettings, order: SampleOrder, checkpoint: Checkpoint | None
) -> RunSettings:
    """The length of an epoch is known only now, so what was given in epochs has still to be checked."""
    settings = settings.in_steps(order.steps_per_epoch)
    if folder and checkpoint:
        resume.check_settings(folder, settings.flat, checkpoint, order.batch_size)
    if (warmup := settings.optimizer.warmup) > (steps := settings.optimizer.steps):
        note(f"--warmup {warmup} is longer than the run's {steps} steps, so --lr is never reached.")
    return settings


def prepare(
    folder: RunFolder,
    settings: RunSettings,
    family: Family,
    placement: Placement,
    dist: DistributedContext,
    within: float = math.inf,
) -> RunSetup:
    checkpoint, settings = starting_point(folder, settings, family, placement, dist)
    family.check_weights()  # Now, and not after hours of caching.
    family.check_configs()
    targets = choose_targets(family, settings.adapter, checkpoint)
    targets = with_text_targets(targets, family, settings, is_resumed=bool(checkpoint))
    if settings.adapter.init_lora and targets.rank:
        settings = settings.updated(rank=targets.rank, alpha=targets.alpha(settings.adapter))
    other = open_preview_model(family, settings.flat, targets)
    if adapter := choose_adapter(family, settings.flat, is_resumed=bool(checkpoint)):
        adapter.read(family)
        targets, settings = targets._replace(frozen=adapter.values), settings.updated(training_adapter=adapter.name)
    settings = settings.updated(preview_model=other.model_files.named["model"] if other else None)
    datasets = open_datasets(settings.data, checkpoint.inputs if checkpoint else None)
    subsets = [Subset.of(dataset, family) for dataset in datasets]
    wanted = PreviewRequests(family, settings.previews, settings.data, settings.seed, other)
    job = cache_job(subsets, family, settings.data.store, settings.memory, placement, dist, wanted.prompts)
    with with_other_prompts(job, settings, folder if checkpoint else None):
        job.refuse_damage()
        asked = [table.repeats for table in settings.data.all_datasets]
        check_epoch(sum((asked[number] or each.repeats) * len(each.sizes) for number, each in job.plan.samples()))
        inputs = {
            "denoiser": content_key(family.denoiser_files.identity()),
            "scheduler": content_key(family.process.config),
            "vae": job.latents.namespace.name,
            "text encoder": content_key(family.text.recipe()),
        }
        inputs |= {"training adapter": adapter.digest()} if adapter else {}
        if checkpoint:
            resume.check_model(folder, checkpoint, inputs)
        if job.images.working_bytes > measure_budget(placement.device, settings.memory.memory).spent:
            # Encoding would strain the machine, so a run that cannot take even one such image is refused first.
            shapes = (job.images.tensors(image).get("mean") for *_, image in job.plan.missing("latents"))
            if largest := max((tuple(each[0]) for each in shapes if each), key=math.prod, default=None):
                one = BatchShape(1, [largest])
                least = plan_memory(family, settings.memory, settings.optimizer, placement, targets, one, dist)
                least.refuse_hopeless()
        cached = job.run(Owner("run", str(folder.path)), "--no-text encodes captions during training instead.")
        job.refuse_damage()
        manifest = job.manifest()
        order = SampleOrder(manifest, settings.data, settings.seed, dist.size)
        if checkpoint:
            check_samples(folder, settings, checkpoint, order)
        settings = counted_in_steps(folder, fit_to_dataset(settings, family, order, checkpoint), order, checkpoint)
        previews = wanted.resolve(job, placement, [manifest[int(row)] for row in order.subject[:PREVIEW_CANDIDATES]])
        latents, text, empty = job.latents.namespace, job.caption_reader() if job.with_text else None, job.caption("")
        preserved, drift = other_trajectories(job, settings, order)
    assert job.limit
    gallery = gather_gallery(subsets, manifest.table, order.repeats, cached, job.limit.lost, order.held_out)
    release_memory()
    heaviest = BatchShape.heaviest(order, settings.data)
    plan = plan_memory(family, settings.memory, settings.optimizer, placement, targets, heaviest, dist, within)
    preview_plan = None
    if other:
        read_weights(other.denoiser_files)  # A download that fails would otherwise cost only a note at each preview.
        pixels = pass_pixels(other, [each.request.size for each in previews], heaviest.shapes)
        preview_plan = PreviewPlan.of(other, plan, pixels, dist.local_size)
    quantize_text = (plan.text or job.captions.memory_options).quantize
    settings = settings.updated(quantize=plan.denoiser.quantize, w8a8=plan.denoiser.w8a8, quantize_text=quantize_text)
    resumed = checkpoint.step if checkpoint else None
    inputs |= {"dataset": order.fingerprint, "batch size": str(order.batch_size)}
    inputs |= {} if datasets[0].as_first_read else READING
    checkpoint = branches.record(folder, settings, manifest, checkpoint, inputs)
    forget_previews_after(folder.previews, resumed)
    if not checkpoint:
        forget_predictions(folder.path)
    metrics = forget_after(folder.metrics, resumed)
    return RunSetup(
        *(settings, inputs, checkpoint, targets, plan, manifest, latents, text, empty),
        *(previews, preserved, drift, metrics, gallery, cached, adapter, preview_plan),
    )


def cache_job(
    subsets: list[Subset],
    family: Family,
    store: str | None,
    settings: MemorySettings,
    placement: Placement,
    dist: DistributedContext,
    prompts: list[str],
) -> CacheJob:
    """The other processes only wait meanwhile, so it uses their GPUs too."""
    is_shared = dist.size > 1 and placement.device.type == "cuda"
    devices = [torch.device("cuda", index) for index in range(dist.local_size)] if is_shared else [placement.device]
    return CacheJob(
        subsets,
        family,
        Store(store),
        LocalExecutor(devices, placement.dtype),
        with_text=not settings.no_text,
        prompts=prompts,
        text_options=MemoryOptions(settings.quantize_text, settings.offload_text, settings.memory),
        vae_tile=settings.vae_tile,
    )
