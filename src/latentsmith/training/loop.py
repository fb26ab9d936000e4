"""The training loop: step, and at intervals save, validate, preview and report."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.families.saving import save_model
from latentsmith.reports.run import RunReport
from latentsmith.runtime.devices import Placement
from latentsmith.runtime.files import atomic
from latentsmith.runtime.progress import note, progress_bar
from latentsmith.runtime.runs import RunFolder
from latentsmith.runtime.threads import map_ahead
from latentsmith.store.entries import DamagedEntryError
from latentsmith.training.batches import Batches
from latentsmith.training.checkpoints import save_checkpoint
from latentsmith.training.interrupts import deferred_interrupts
from latentsmith.training.metrics import Metrics
from latentsmith.training.outputs import save_lora
from latentsmith.training.previews import Previews
from latentsmith.training.settings import TrainSettings
from latentsmith.training.trainer import Trainer

REPORT_SECONDS = 30


@dataclass
class Loop:
    folder: RunFolder
    settings: TrainSettings
    family: Family
    placement: Placement
    inputs: dict[str, str]
    batches: Batches
    previews: Previews
    metrics: Metrics
    report: RunReport
    trainer: Trainer

    def __post_init__(self) -> None:
        self._saved_step, self._reported = self.trainer.step, -math.inf

    def run(self) -> None:
        """Raises `KeyboardInterrupt` if asked to stop, after saving."""
        state = "stopped"
        try:
            with deferred_interrupts() as should_stop:
                try:
                    self._observe(should_stop)
                    self._take_steps(should_stop)
                except DamagedEntryError:  # Raised between steps, so the weights are sound.
                    self._save()
                    raise
                self._save()
                if self.trainer.step:
                    self._write_result()
                if should_stop():
                    note(f"Saved at step {self.trainer.step}. The same command goes on from there.")
                    raise KeyboardInterrupt
            state = "finished"
        finally:
            self._write_report(state)

    def _take_steps(self, should_stop: Callable[[], bool]) -> None:
        trainer, steps = self.trainer, self.settings.steps
        upcoming = map_ahead(self.batches.for_step, range(trainer.step, steps), workers=1)
        with closing(upcoming), progress_bar("Training", steps, trainer.step) as bar:
            while trainer.step < steps and not should_stop():
                started = time.monotonic()
                values = trainer.train_step(next(upcoming))
                self.metrics.log(trainer.step, **values, seconds=round(time.monotonic() - started, 4))
                bar.advance(detail=f"loss {values['loss']:.4f}")
                if self._is_due(self.settings.save_every):  # First, in case a preview brings the machine down.
                    self._save()
                self._observe(should_stop)

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.trainer.step % every == 0 or self.trainer.step == self.settings.steps)

    def _observe(self, should_stop: Callable[[], bool]) -> None:
        """Do what is due at this step and not yet done, so that a resumed run fills any gap."""
        step = self.trainer.step
        if self._is_due(self.settings.validate_every) and step not in dict(self.metrics.series("validation_loss")):
            with self.trainer.averaged():
                loss = self.trainer.validate(self.batches.for_validation())
            self.metrics.log(step, validation_loss=loss if math.isfinite(loss) else None)
        if is_previewed := self._is_due(self.settings.preview_every):
            with self.trainer.averaged():
                self.previews.draw(self.trainer.denoiser, step, should_stop)
        if is_previewed or time.monotonic() - self._reported > REPORT_SECONDS:
            self._write_report("training")

    def _save(self) -> None:
        if self.trainer.step > self._saved_step:
            save_checkpoint(self.folder.checkpoints, self.trainer, self.inputs, self._add_lora)
            self._saved_step = self.trainer.step
            if not self.settings.full:  # A whole model is too large to write twice at every checkpoint.
                self._write_result()

    def _add_lora(self, checkpoint: Path) -> None:
        if not self.settings.full:
            self._write_weights(checkpoint / self.folder.lora.name)

    def _write_result(self) -> None:
        with atomic(self.folder.model if self.settings.full else self.folder.lora) as scratch:
            self._write_weights(scratch)

    def _write_weights(self, path: Path) -> None:
        with self.trainer.averaged():
            if self.settings.full:
                save_model(
                    path,
                    self.family,
                    {k: v.to(self.placement.dtype) for k, v in self.trainer.network.state_dict().items()},
                )
            else:
                save_lora(path, self.trainer.network, self.family, self.settings, self.trainer.step)

    def _write_report(self, state: str) -> None:
        previews = {step: self.previews.paths(step) for step in self.previews.steps()}
        try:
            self.report.write(state, self.trainer.step, self.metrics.series, previews)
        except LatentsmithError as error:
            note(f"The report was not refreshed. {error}")
        self._reported = time.monotonic()
