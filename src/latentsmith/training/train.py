"""`train`: fill the store, then fine-tune from it with only the denoiser in memory."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from latentsmith.compute.devices import Placement, explain_out_of_memory, is_out_of_memory, release_memory, start_on
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import listening, note
from latentsmith.events.log import EventLog
from latentsmith.families.base import Denoiser, Family
from latentsmith.files.paths import local_path
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_scores import RunScores, read_scores
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import open_named
from latentsmith.precompute.captions import Captions, LiveCaptions
from latentsmith.precompute.job import CacheSummary
from latentsmith.settings import command
from latentsmith.store.entries import DamagedEntryError
from latentsmith.training import resume
from latentsmith.training.base_predictions import BasePredictions
from latentsmith.training.batches import Batches, SampleOrder
from latentsmith.training.config.defaults import resolve
from latentsmith.training.config.earlier_runs import gather_run_settings
from latentsmith.training.config.settings import RunSettings, TrainKeywords
from latentsmith.training.distributed import DistributedContext, distributed_context
from latentsmith.training.loop import Loop
from latentsmith.training.metrics import append_metrics
from latentsmith.training.networks import load_trainable
from latentsmith.training.objective import DenoisingLoss
from latentsmith.training.optimizers import check_optimizer
from latentsmith.training.outputs import Outputs
from latentsmith.training.preservation import Preservation, measure_drift
from latentsmith.training.preview_model import PreviewModel
from latentsmith.training.previews import Previews
from latentsmith.training.reporting import reporting
from latentsmith.training.run_tags import RunTags
from latentsmith.training.setup import RunSetup, open_datasets, prepare
from latentsmith.training.targets import Targets
from latentsmith.training.text_encoders import captions_for, trained_networks
from latentsmith.training.trackers import tracking
from latentsmith.training.trainer import Trainer
from latentsmith.training.training_adapter import FrozenLora
from latentsmith.training.variants import keep_run_variants
from latentsmith.weights.compilation import is_compiled

REBUILDS = 2  # A store that is damaged again and again has a failing disk.
LEANER = 0.85  # Of the memory of a plan that ran out.
FREEING = "Close other programs and repeat the command, or start a run with a lower --resolution, or --quantize."
OUT_OF_MEMORY = "Give --memory fewer gigabytes than were planned for, or lower --batch-size or --resolution."


class TrainSummary(RunScores):
    out: str
    weights: str
    report: str
    steps: int
    resumed_from: int
    loss: float | None
    validation_loss: float | None
    cache: CacheSummary
    memory: dict[str, Any]


@command(TrainKeywords, "source", "model", "out", read=dict)
def train(keywords: dict[str, Any]) -> TrainSummary:
    """Train a LoRA, or with `full=True` a whole denoiser. The same call resumes.

    Keywords override the file `config`. Under torchrun or `accelerate launch`, every process makes the same call.
    """
    config, log = keywords.pop("config", None), EventLog()
    with listening(log):
        given = gather_run_settings(keywords, config)
    assert given.model and given.out
    open_datasets(given)  # A mistyped folder is found before the Hub is asked about the model.
    folder = RunFolder(local_path(given.out, "--out"))
    with (
        distributed_context(given.device) as dist,
        ExitStack() as held,
        listening(log) if dist.is_main else ExitStack(),
    ):
        family = open_named(given, resumed=resume.recorded_config(folder))
        placement = family.placement(str(dist.device), given.dtype or resume.recorded_dtype(folder))
        start_on(placement)
        settings = resolve(given, family, placement, dist.size)
        check_optimizer(settings.optimizer, placement.device)
        keep_run_variants(folder, settings, family, placement, dist)
        dist.on_main(lambda: held.enter_context(resume.claim(folder)))
        start_log = partial(log.start, folder.events)
        if not folder.config.exists():  # A run that exists may yet refuse these settings.
            start_log()
        with explain_out_of_memory("training", OUT_OF_MEMORY):
            return _train_with_retries(folder, settings, family, placement, dist, start_log)


def _train_with_retries(
    folder: RunFolder,
    given: RunSettings,
    family: Family,
    placement: Placement,
    dist: DistributedContext,
    start_log: Callable[[], None],
) -> TrainSummary:
    """A damaged entry or a lack of memory ends an attempt, which saves first. The next resumes as any run does."""
    rebuilds, too_much = 0, math.inf
    at_first: Any = {}
    while True:
        setup = dist.on_main(partial(prepare, folder, given, family, placement, dist, LEANER * too_much))
        start_log()
        if setup.plan.needed >= too_much:
            raise LatentsmithError(f"Out of memory while training, and these settings leave no leaner way. {FREEING}")
        setup.plan.refuse_hopeless()
        resumed = setup.checkpoint.step if setup.checkpoint else 0
        at_first = at_first or {"resumed_from": resumed, "cache": setup.cached}
        try:
            summary = _attempt(folder, setup, family, placement, dist)
            summary.update(at_first)
            return summary
        except DamagedEntryError as error:
            if (rebuilds := rebuilds + 1) > REBUILDS:
                raise
            note(f"{error} Encoding what is damaged again.")
            at_first = {}
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or dist.size > 1:  # The others are waiting in the middle of the step.
                raise
            if placement.device.type == "cuda" and (isinstance(error, MemoryError) or "CPUAllocator" in str(error)):
                # A leaner plan would only offload more.
                raise LatentsmithError(f"Out of CPU memory while training. {FREEING}") from error
            too_much = setup.plan.needed
            note("Out of memory. Making a leaner plan, and repeating the step.")
        # What a failed backward pass left in autograd's queue holds the network, until another pass drains that.
        torch.ones(1, requires_grad=True).square().backward()
        release_memory()


def _attempt(
    folder: RunFolder, setup: RunSetup, family: Family, placement: Placement, dist: DistributedContext
) -> TrainSummary:
    dist.on_all(lambda: None if dist.is_main else setup.check_shared(folder))
    note(str(setup.plan))
    if setup.preview_plan:
        note(str(setup.preview_plan))
    if setup.plan.compiling.obstacle:
        note(str(setup.plan.compiling))
    with ExitStack() as listeners:
        dist.on_main(lambda: listeners.enter_context(reporting(folder, setup, family)))
        loop = _build_loop(folder, setup, family, placement, dist)
        trainer, resumed = loop.trainer, loop.trainer.step
        what, config = setup.targets.description, setup.settings.flat.model_dump(exclude_none=True)

        def listen() -> None:
            listeners.enter_context(listening(partial(append_metrics, folder.metrics)))
            for name in dict.fromkeys(setup.settings.output.log_with or ()):
                listeners.enter_context(tracking(name, folder, config, resumed, setup.inputs))

        dist.on_main(listen)
        _announce(setup.settings, what, trainer, loop.batches.order, dist)
        try:
            loop.run()
        except DamagedEntryError:
            dist.on_main(setup.set_damage_aside)
            raise
    return TrainSummary(
        **dist.on_main(partial(read_scores, folder)),
        out=str(folder.path),
        weights=str(loop.outputs.weights),
        report=str(folder.report),
        steps=trainer.step,
        resumed_from=resumed,
        loss=loop.latest.get("loss"),
        validation_loss=loop.latest.get("validation_loss"),
        cache=setup.cached,
        memory=setup.plan.summary() | {"compiled": is_compiled(trainer.networks[DENOISER])},
    )


def _build_loop(
    folder: RunFolder, setup: RunSetup, family: Family, placement: Placement, dist: DistributedContext
) -> Loop:
    settings, plan = setup.settings, setup.plan.on(dist.device)
    data, every = settings.data, settings.previews.preview_every
    text: Captions | None = LiveCaptions(dist.on_all(partial(family.text.load, plan.text))) if plan.text else setup.text
    assert text is not None
    frozen = FrozenLora(dist.on_all(lambda: setup.adapter.read(family) if setup.adapter else {}), plan.denoiser)

    def load(targets: Targets) -> Denoiser:
        denoiser = load_trainable(family, settings.adapter, plan, targets, settings.seed, dist)
        frozen.attach(denoiser.network)
        return denoiser

    base, trajectories = BasePredictions(folder.path, family, text, setup.empty, dist), [*setup.preserved, *setup.drift]
    if settings.adapter.init_lora:  # Only a new adapter leaves the model as its base is.
        base.record(trajectories, partial(load, Targets(setup.targets.kind, {}, {})))
        release_memory()
    denoiser = dist.on_all(partial(load, setup.targets))
    loss = DenoisingLoss(denoiser, family.process, settings.loss)
    text = base.captions = captions_for(denoiser, text)
    networks, groups = trained_networks(denoiser, settings.optimizer)
    trainer = Trainer(networks, loss, settings.optimizer, placement, dist, plan.parallel, groups)
    base.record(trajectories, lambda: denoiser)
    if setup.checkpoint:
        setup.checkpoint.restore(trainer)
    order = SampleOrder(setup.manifest, data, settings.seed, dist.size)
    kind = None if settings.adapter.full else setup.targets.kind
    batches = Batches(order, setup.latents, text, setup.empty, family, data, settings.loss.guidance, dist)
    batches.noise_offset = settings.loss.noise_offset
    if setup.preserved:
        weight = settings.preservation.preserve_weight
        batches.preserved = Preservation(base, setup.preserved, weight, order, data.accumulate).for_step
    tags, text_kinds = RunTags(settings, order), {role: each.kind for role, each in setup.targets.text.items()}
    other = PreviewModel(setup.preview_plan, denoiser, setup.targets.kind) if setup.preview_plan else None
    drawing = denoiser, text, family, placement, settings.memory, dist, frozen, other
    return Loop(
        settings.optimizer.steps,
        plan,
        dist,
        batches,
        trainer,
        Outputs(folder, family, settings.output, kind, data.triggers, setup.inputs, trainer, dist, text_kinds, tags),
        Previews(folder.previews, setup.previews, every, *drawing),
        {key: value for row in setup.metrics if row["step"] == trainer.step for key, value in row.items()},
        partial(measure_drift, base, setup.drift, trainer.validate) if setup.drift else None,
    )


def _announce(settings: RunSettings, what: str, trainer: Trainer, order: SampleOrder, dist: DistributedContext) -> None:
    steps = settings.optimizer.steps
    if trainer.step == steps:
        note(f"This run is finished: it has taken its {steps:,} steps. To go on, give more --steps or --epochs.")
        return
    count = sum(p.numel() for p in trainer.parameters.values() if p.requires_grad)
    held = order.held_out
    samples, repeated = len(order.manifest) - len(held), order.repeats.sum() - order.repeats[held].sum()
    sides = sorted({side for each in settings.data.all_datasets for side in each.resolution or ()})
    where = f"{dist.size} {dist.device.type} processes with {settings.memory.parallel}"
    if settings.optimizer.text_encoder_lr:
        what += f" of the denoiser and the {' and '.join(role for role in trainer.networks if role != DENOISER)}"
    note(
        f"Training {what} ({count:,} parameters) on {samples:,} samples"
        + (f" ({repeated:,} with their repeats)" if repeated > samples else "")
        + f" at {' and '.join(map(str, sides))} px, on {where if dist.size > 1 else dist.device}"
        + f" in {settings.memory.dtype}."
        + (f" {len(held):,} more {'are' if len(held) > 1 else 'is'} held out." if len(held) else "")
        + (f" Resuming at step {trainer.step} of {steps}." if trainer.step else "")
    )
    if order.mean_batch < order.batch_size / 2:
        note(
            f"Batches hold {order.mean_batch:.1f} of {order.batch_size} images on average, since only images of "
            "one shape share one. For fuller ones, use --square, references of one size, or more --repeats."
        )
