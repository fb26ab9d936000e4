"""What a run writes from its weights: checkpoints, and its LoRA file or its diffusers folder."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from latentsmith import __version__
from latentsmith.compute.devices import DTYPES, dtype_name
from latentsmith.errors import DivergedError, LatentsmithError
from latentsmith.events.jobs import emit, note
from latentsmith.events.types import CheckpointEvent
from latentsmith.families.base import Family
from latentsmith.files.ownership import OccupiedError, leaving_alone
from latentsmith.files.paths import file_stem
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.tensor_files import LazyTensor
from latentsmith.lora.adapter import Trainable
from latentsmith.lora.comfy_dora import with_comfy_scales
from latentsmith.lora.formats import write_lora
from latentsmith.lora.keys import DENOISER
from latentsmith.lora.metadata import STEP, TRIGGER, last_part, title_tags
from latentsmith.models.lora_weights import weight_reader
from latentsmith.models.model_tags import model_tags
from latentsmith.models.writer import save_model
from latentsmith.training.checkpoints import STATE, STATE_FILE, kept_states, prune, save_checkpoint
from latentsmith.training.config.settings import OutputSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.run_files import MODEL, record_model, trained_lora
from latentsmith.training.run_tags import RunTags
from latentsmith.training.trainer import Trainer


@dataclass
class Outputs:
    """Every process calls these, and the main process writes."""

    folder: RunFolder
    family: Family
    settings: OutputSettings
    kind: Trainable | None  # None if the whole denoiser is trained.
    triggers: Sequence[str]
    inputs: dict[str, str]
    trainer: Trainer
    dist: DistributedContext
    text_kinds: Mapping[str, Trainable] = field(default_factory=dict)  # Of the adapted text encoders, by role.
    run_tags: RunTags | None = None

    def __post_init__(self) -> None:
        self._saved_step = self.trainer.step
        self._dtype = DTYPES[self.settings.save_dtype or "float32"]
        self._lora, self._told = trained_lora(self.folder, self.inputs), set[str]()
        self.weights = self.folder.lora if self.kind else self.folder.model  # Where the result is.

    def checkpoint(self) -> None:
        if self.trainer.step <= self._saved_step:
            return
        self._refuse_overflow(self.trainer.largest_weight(), torch.float32 if self.kind else self._dtype)
        # A whole model is too large to write twice at every checkpoint.
        write, name = self._lora_writer(self.kind) if self.kind else None, self.folder.lora.name
        tensors, metadata = self.trainer.state()

        def add_lora(folder: Path) -> None:
            if write:
                with leaving_alone(self._told):
                    write(folder / name)

        def save(whole: dict[str, LazyTensor]) -> None:
            recorded = metadata | {"inputs": json.dumps(self.inputs)}
            save_checkpoint(self.folder.checkpoints, whole, recorded, add_lora)
            if write:
                self._refresh_lora(write, is_final=False)
            self.prune(self.trainer.step)

        self.dist.write(tensors, save)
        self._saved_step = self.trainer.step
        emit(CheckpointEvent(self.trainer.step, str(self.folder.checkpoint(self.trainer.step))))

    def prune(self, step: int) -> None:
        """For the main process, once the checkpoint at `step` is saved, and again once it is scored."""
        path = self.folder.checkpoint(step)
        if (path / STATE).exists():
            prune(path / STATE, kept_states(self.settings, is_full=not self.kind), STATE_FILE, self._told)
        if self.settings.keep_loras and (lora := path / self.folder.lora.name).exists():
            try:
                prune(lora, self.settings.keep_loras, self._lora, self._told)
            except LatentsmithError as error:
                note(f"{error} It is kept until the next checkpoint.")

    def result(self) -> None:
        if self.kind:
            write = self._lora_writer(self.kind)
            self.dist.on_main(lambda: self._refresh_lora(write, is_final=True))
            return
        self._refuse_overflow(self.trainer.largest_weight(), self._dtype)

        def save(whole: dict[str, LazyTensor]) -> None:
            weights = {name: lazy._replace(dtype=self._dtype) for name, lazy in whole.items()}
            if reason := MODEL.objection(self.folder.model):
                self._write_elsewhere(MODEL.refusal(self.folder.model, reason))
            with MODEL.replacing(self.weights) as scratch:
                save_model(scratch, self.family, weights)
                record_model(scratch)

        with self.trainer.averaged():
            self.dist.write(self.trainer.parameters, save)

    def _refuse_overflow(self, largest: float, dtype: torch.dtype) -> None:
        if not largest <= torch.finfo(dtype).max:
            raise DivergedError(
                f"Training has diverged: at step {self.trainer.step} a weight is {largest:.3g}, which is not finite in "
                f"{dtype_name(dtype)}. This step was not saved. Start a new run with a lower --lr."
            )

    def _write_elsewhere(self, refusal: OccupiedError) -> None:
        self.weights = self.folder.checkpoint(self.trainer.step) / self.weights.name
        note(f"{refusal} The run's result is {self.weights}, so give that to other commands in place of the run.")

    def _refresh_lora(self, write: Callable[[Path], None], is_final: bool) -> None:
        """It is a copy of a checkpoint's, and not worth a run. On Windows, ComfyUI holds a file that it has loaded."""
        try:
            write(self.folder.lora)
        except OccupiedError as refusal:
            if not is_final:
                with leaving_alone(self._told):
                    raise
            else:
                self._write_elsewhere(refusal)
                write(self.weights)
        except LatentsmithError as error:
            saved = self.folder.checkpoint(self.trainer.step) / self.folder.lora.name
            if is_final and not (isinstance(error.__cause__, PermissionError) and saved.exists()):
                raise
            mending = "The same command" if is_final else "The next checkpoint"
            note(f"{error} It is out of date, and this step's LoRA is {saved}. {mending} tries again.")

    def _lora_writer(self, kind: Trainable) -> Callable[[Path], None]:
        kinds = {DENOISER: kind, **self.text_kinds}
        with self.trainer.averaged(), torch.no_grad():
            trained = {role: each.extract(self.trainer.networks[role]) for role, each in kinds.items()}
        tensors = [t for part in trained.values() for each in part.values() for t in each.state_dict("").values()]
        self._refuse_overflow(float(torch.nn.utils.get_total_norm(tensors, math.inf)), self._dtype)
        text = {role: {path: each.to(self._dtype) for path, each in part.items()} for role, part in trained.items()}
        for role, part in text.items():
            text[role] = with_comfy_scales(part, weight_reader(self.family, role, [(part, 1.0)]))
        adapter = text.pop(DENOISER)
        metadata = self._lora.tag | self._metadata()

        def write(path: Path) -> None:
            with self._lora.replacing(path) as scratch:
                write_lora(scratch, adapter, self.family.lora_keys, metadata, text)

        return write

    def _metadata(self) -> dict[str, str]:
        """It names no paths, since LoRA files get shared. Nor the run's folder, which may be moved and resumed."""
        step, base = self.trainer.step, last_part(self.family.model_files.repository.name)
        return (
            {"software": json.dumps({"name": "latentsmith", "version": __version__})}
            | {"latentsmith.family": self.family.name, "latentsmith.base": base, STEP: str(step)}
            | title_tags(file_stem(next(iter(self.triggers), "lora"), step))
            | {TRIGGER: ", ".join(self.triggers), "ss_sd_model_name": base}
            | model_tags(self.family)
            | (self.run_tags.at(step) if self.run_tags else {})
        )
