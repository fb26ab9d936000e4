"""Taking `train`'s own steps up to where it would load a network, to learn what it needs and what would stop it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from latentsmith.compute.devices import Placement
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.families.base import Family
from latentsmith.files.paths import is_url
from latentsmith.files.run_folder import RunFolder
from latentsmith.preflight.dataset_audit import DatasetAudit
from latentsmith.preflight.disk import DiskWrite, predict_disk, prediction_bytes, run_bytes, shortfalls
from latentsmith.preflight.dry_job import DryJob
from latentsmith.preflight.memory import MemoryEstimator
from latentsmith.preflight.summary import DiskForecast, MemoryForecast, Needs
from latentsmith.training import resume
from latentsmith.training.batches import SampleOrder
from latentsmith.training.branches import borrow
from latentsmith.training.checkpoints import Checkpoint
from latentsmith.training.config.recipes import fit_to_dataset
from latentsmith.training.config.settings import RunSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.memory.plan import BatchShape
from latentsmith.training.preservation import other_trajectories, with_other_prompts
from latentsmith.training.preview_model import open_preview_model
from latentsmith.training.previews import PreviewRequests
from latentsmith.training.run_size import predict_run
from latentsmith.training.scoring.features import DEFAULT_MODEL
from latentsmith.training.setup import (
    PREVIEW_CANDIDATES,
    cache_job,
    check_samples,
    counted_in_steps,
    starting_point,
)
from latentsmith.training.targets import Targets, choose_targets
from latentsmith.training.text_targets import with_text_targets
from latentsmith.training.training_adapter import TrainingAdapter, choose_adapter
from latentsmith.weights.component import Component
from latentsmith.weights.locator import Locator
from latentsmith.weights.repository import Download


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """List an error that would stop training, and go on, so that one does not hide the next."""
    try:
        yield
    except LatentsmithError as error:
        problems += [str(error)] * (str(error) not in problems)


@dataclass
class DryRun:
    """The steps of `train` that load no network."""

    audit: DatasetAudit
    family: Family
    settings: RunSettings
    placement: Placement
    run: RunFolder | None
    problems: list[str]
    order: SampleOrder | None = None  # Once `needs` has got that far.
    _writes: list[DiskWrite] = field(default_factory=list)
    _downloads: list[Download] = field(default_factory=list)

    def needs(self) -> Needs:
        needs, has_valid_weights, checkpoint = Needs(download=None, disk=None, memory=None), False, None
        dist = DistributedContext(self.placement.device)
        with collecting(self.problems):
            self.family.check_weights()
            has_valid_weights = True
            self.family.check_configs()
        with collecting(self.problems):
            self._downloads += [*self.family.downloads().values(), *self._scorer_downloads()]
            needs["download"] = 0
        with collecting(self.problems):
            if self.run:
                resume.refuse_other_files(self.run)
                checkpoint, self.settings = starting_point(self.run, self.settings, self.family, self.placement, dist)
            else:
                checkpoint, self.settings = borrow(self.settings, self.family)
        if len(self.audit.plan.subset_sizes()) == len(self.audit.subsets):
            with collecting(self.problems):
                needs["disk"], needs["memory"] = self._forecast(has_valid_weights, checkpoint)
        if needs["download"] is not None:
            needs["download"] = sum(each.bytes for each in self._downloads)
        advice = "HF_HOME chooses where downloads go."
        fetched = [DiskWrite("a download", each.folder, each.bytes, advice) for each in self._downloads if each.folder]
        self.problems += shortfalls(fetched + self._writes)
        return needs

    def _forecast(self, has_valid_weights: bool, checkpoint: Checkpoint | None) -> tuple[DiskForecast, MemoryForecast]:
        family, settings, dist = self.family, self.settings, DistributedContext(self.placement.device)
        targets, subsets = choose_targets(family, settings.adapter, checkpoint), list(self.audit.subsets)
        targets = with_text_targets(targets, family, settings, is_resumed=bool(checkpoint))
        if settings.adapter.init_lora and targets.rank:
            settings = self.settings = settings.updated(rank=targets.rank, alpha=targets.alpha(settings.adapter))
        other, adapter = self._beside(targets, checkpoint)
        targets = targets._replace(frozen=adapter.values if adapter else 0)
        wanted = PreviewRequests(family, settings.previews, settings.data, settings.seed, other)
        job = cache_job(subsets, family, settings.data.store, settings.memory, self.placement, dist, wanted.prompts)
        job = with_other_prompts(job, settings, self.run if checkpoint else None)
        with DryJob(job, self.audit.plan, has_valid_weights) as dry:
            manifest = dry.manifest()
            order = self.order = SampleOrder(manifest, settings.data, settings.seed, processes=1)
            settings = fit_to_dataset(settings, family, order, checkpoint)
            with collecting(self.problems):
                if self.run and checkpoint:
                    check_samples(self.run, settings, checkpoint, order)
                settings = self.settings = counted_in_steps(self.run, settings, order, checkpoint)
            candidates = [manifest[int(row)] for row in order.subject[:PREVIEW_CANDIDATES]]
            previews = wanted.sizes(candidates) if settings.previews.preview_every else []
            size = predict_run(family, settings, targets, manifest, previews)
            preserved, drift = other_trajectories(dry, settings, order)
            recorded = prediction_bytes(family, [*preserved, *drift])
            disk = predict_disk(dry, max(size.final + recorded - (run_bytes(self.run) if self.run else 0), 0))
            encodes = frozenset(kind for kind, new in (("latents", disk["latents"]), ("text", disk["text"])) if new)
            batch = BatchShape.heaviest(order, settings.data)
            estimator = MemoryEstimator(family, dry, settings, dist, targets, batch, previews, encodes, other)
            memory = estimator.summary()
        with collecting(self.problems):
            estimator.plan.refuse_hopeless()
        if self.run:
            advice = "Choose another --out, or fewer --keep-loras."
            self._writes.append(DiskWrite("the run", self.run.path, disk["run"] + size.spare, advice))
        if encodes and not is_url(dry.store.location):
            advice = "Choose another --store, or keep no text in it with --no-text."
            self._writes.append(DiskWrite("the store", Path(dry.store.location), disk["store"], advice))
        return disk, memory

    def _beside(self, targets: Targets, checkpoint: Checkpoint | None) -> tuple[Family | None, TrainingAdapter | None]:
        """The preview model and the training adapter, each if the run has one that can be found."""
        other, adapter = None, None
        with collecting(self.problems):
            if other := open_preview_model(self.family, self.settings.flat, targets):
                self._downloads += other.denoiser_files.downloads().values()
        with collecting(self.problems):
            if adapter := choose_adapter(self.family, self.settings.flat, is_resumed=bool(checkpoint)):
                self._downloads.append(adapter.download)
                if not adapter.download.bytes:
                    adapter.read(self.family)
        return other, adapter

    def _scorer_downloads(self) -> list[Download]:
        """A model that cannot be found costs only the score, as in `train`."""
        output = self.settings.output
        if not ((output.score or output.score_model) and self.settings.previews.preview_every):
            return []
        try:
            return list(Component(Locator({}).open(output.score_model or DEFAULT_MODEL), "").downloads().values())
        except LatentsmithError as error:
            note(f"Training would go on without --score. {error}")
            return []
