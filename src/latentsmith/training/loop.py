"""The training loop: step, and at intervals save, score and preview. Whoever keeps records listens to its events."""

import math
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from latentsmith.compute.allocator import reusing_memory
from latentsmith.compute.devices import is_out_of_memory, memory_held
from latentsmith.compute.threads import map_ahead
from latentsmith.events.jobs import emit, note, progress_bar, stage
from latentsmith.events.types import MetricEvent, ScoreEvent
from latentsmith.files.run_scores import read_scores
from latentsmith.store.entries import DamagedEntryError
from latentsmith.training.batches import AnyBatch, Batches, split
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.interrupts import StopReason, deferred_interrupts
from latentsmith.training.memory.plan import MemoryPlan
from latentsmith.training.outputs import Outputs
from latentsmith.training.previews import Previews
from latentsmith.training.scoring.features import DEFAULT_MODEL
from latentsmith.training.scoring.image_losses import measure_images, record_images
from latentsmith.training.scoring.likeness import LikenessScorer
from latentsmith.training.trainer import Trainer


@dataclass
class Loop:
    """`latest` has the metrics of the trainer's step."""

    steps: int
    plan: MemoryPlan
    dist: DistributedContext
    batches: Batches
    trainer: Trainer
    outputs: Outputs
    previews: Previews
    latest: dict[str, Any]
    drift: Callable[[], float] | None = None

    def __post_init__(self) -> None:
        settings = self.outputs.settings
        model = settings.score_model or (DEFAULT_MODEL if settings.score else None)
        self._likeness = LikenessScorer(model, self.batches, self.previews) if model else None

    def run(self) -> None:
        """If any process is asked to stop, all save and then raise."""
        with deferred_interrupts() as should_stop:
            try:
                self._rank_images(should_stop)
                self._evaluate(should_stop, is_saved=self.trainer.step > 0)
                self._take_steps(should_stop)
            except DamagedEntryError:  # Raised between steps, so the weights are sound.
                self.outputs.checkpoint()
                raise
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error) and self.dist.size == 1 and self.trainer.is_whole:
                    traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
                    self.outputs.checkpoint()
                raise
            self.outputs.checkpoint()
            if self.trainer.step:
                self.outputs.result()
            if reason := next(filter(None, self.dist.gather(should_stop())), None):
                note(f"Saved at step {self.trainer.step}. The same command goes on from there.")
                raise reason

    def _upcoming(self) -> Generator[list[AnyBatch], None, None]:
        steps = range(self.trainer.step, self.steps)
        if self.plan.text:  # The text encoder and the denoiser take turns with the device's memory.
            return (self.batches.for_step(step) for step in steps)
        return map_ahead(self.batches.for_step, steps, workers=1)

    def _take_steps(self, should_stop: StopReason) -> None:
        trainer = self.trainer
        with closing(self._upcoming()) as upcoming, progress_bar("Training", self.steps, trainer.step) as bar:
            while trainer.step < self.steps and not any(self.dist.gather(should_stop())):
                started = time.monotonic()
                with reusing_memory(self.dist.device, self.plan.is_roomy):
                    batches = self.dist.on_all(partial(next, upcoming))
                    if self.plan.splits_batches:
                        batches = [sample for batch in batches for sample in split(batch)]
                    values = trainer.train_step(batches)
                self.latest = {}
                self._log(**values, seconds=round(time.monotonic() - started, 4), memory=memory_held(self.dist.device))
                bar.advance(detail=f"loss {values['loss']:.4f}")
                if is_saved := self._is_due(self.outputs.settings.save_every):
                    self.outputs.checkpoint()  # First, in case a preview brings the machine down.
                self._evaluate(should_stop, is_saved)

    def _log(self, **values: float | None) -> None:
        self.latest |= values
        self.dist.on_all(partial(emit, MetricEvent(self.trainer.step, values)))  # The main process's disk may be full.

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.trainer.step % every == 0 or self.trainer.step == self.steps)

    def _evaluate(self, should_stop: StopReason, is_saved: bool) -> None:
        """Do what is due at this step and not yet done, so that a resumed run fills any gap."""
        step, validate_every = self.trainer.step, self.outputs.settings.validate_every
        if (validate_every and is_saved) or self._is_due(validate_every):
            self._measure("validation_loss", "Validating", lambda: self.trainer.validate(self.batches.for_validation()))
        if self.drift and is_saved:
            self._measure("drift", "Measuring drift", self.drift)
        if (self.previews.every and is_saved) or self._is_due(self.previews.every):
            with stage("Previewing"), self.trainer.averaged():
                self.dist.on_all(lambda: self.previews.render(step, should_stop))
        wants_likeness = (is_saved or not step) and "likeness" not in self.latest
        if (likeness := self._likeness) and wants_likeness and not any(self.dist.gather(should_stop())):
            with stage("Scoring"):
                scores = self.dist.on_main(lambda: likeness.scores(step))
            if scores:
                self._log(**scores)
        if is_saved:
            self.dist.on_main(self._recommend)

    def _measure(self, name: str, doing: str, measure: Callable[[], float]) -> None:
        if self.latest.get(name) is None:
            with stage(doing), self.trainer.averaged():
                value = self.dist.on_all(measure)
            if not math.isfinite(value):
                what = name.replace("_", " ")
                note(f"The {what} at step {self.trainer.step} is not finite. Training may have diverged.")
            self._log(**{name: value if math.isfinite(value) else None})

    def _recommend(self) -> None:
        self.outputs.prune(self.trainer.step)  # What was spared as the best may no longer be.
        scores = read_scores(self.outputs.folder)
        emit(ScoreEvent(self.trainer.step, scores["best"], scores["reason"]))

    def _rank_images(self, should_stop: StopReason) -> None:
        """Once, before the first step. A run that goes on without a ranking gets one where it is."""
        step, folder = self.trainer.step, self.outputs.folder
        is_done = step > 0 and self.dist.on_main(folder.image_losses.exists)
        if is_done or step == self.steps or not self.outputs.settings.validate_every:
            return
        with self.trainer.averaged():
            losses = measure_images(self.batches, self.trainer.validate, step, self.steps, should_stop)
        if losses:
            self.dist.on_main(partial(record_images, folder, losses))
