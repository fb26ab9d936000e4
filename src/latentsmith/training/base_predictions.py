"""What the base model predicts at each step as it generates some prompts.

It is recorded once, before the first training step or the checkpoint is applied. So no adapter has to be switched off,
and a whole model needs no second copy.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import default_collate

from latentsmith.encoders.base import Conditioning, stack
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import progress_bar
from latentsmith.families.base import Family
from latentsmith.files.ownership import FileOutput, leaving_alone
from latentsmith.files.tensor_files import open_tensors, write_tensors
from latentsmith.precompute.captions import Captions
from latentsmith.precompute.manifest import Caption
from latentsmith.sampling.generation import generate
from latentsmith.sampling.request import Request
from latentsmith.store.entries import content_key
from latentsmith.training.batches import BaseBatch
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.previews import both_sides

FOLDER = "base-predictions"
PREDICTIONS = FileOutput("record of the base model", "", "predictions")


class Trajectory(NamedTuple):
    """The steps to one image."""

    prompt: Caption
    request: Request

    @property
    def steps(self) -> int:
        return len(self.request.schedule.steps)

    def path(self, run: Path) -> Path:
        key = content_key(self.prompt.text, self.request.seed, self.request.size, self.request.guidance, self.steps)
        return run / FOLDER / f"{key}.safetensors"


class _Recorder(nn.Module):
    """Under guidance, the last row of a pass is the prompt's."""

    def __init__(self, denoiser: nn.Module) -> None:
        super().__init__()
        self.denoiser, self.passes = denoiser, list[dict[str, torch.Tensor]]()

    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        prediction: torch.Tensor = self.denoiser(latents, time, conditioning)
        self.passes.append({"latents": latents[-1].cpu(), "time": time[-1].cpu(), "target": prediction[-1].cpu()})
        return prediction


def forget_predictions(run: Path) -> None:
    """For a run that starts from nothing, perhaps with another model than last time."""
    for path in (run / FOLDER).glob("*.safetensors"):
        if re.fullmatch(r"[0-9a-f]{32}", path.stem):
            with leaving_alone():
                PREDICTIONS.discard(path)


@dataclass
class BasePredictions:
    """A file for each trajectory, in the run folder."""

    run: Path
    family: Family
    captions: Captions
    empty: Caption
    dist: DistributedContext

    def record(self, trajectories: Sequence[Trajectory], load: Callable[[], nn.Module]) -> None:
        """Those that the run lacks. Every process takes each pass, as FSDP needs, so all stop at the same one."""
        if missing := self.dist.on_main(lambda: [each for each in trajectories if not self._has(each)]):
            denoiser = self.dist.on_all(load)
            with progress_bar("Recording the base model", len(missing)) as bar:
                for each in missing:
                    tensors = self.dist.on_all(partial(self._generate, each, denoiser))
                    self.dist.on_main(partial(self._write, each, tensors))
                    self.dist.on_all(bar.advance)

    def _has(self, trajectory: Trajectory) -> bool:
        if PREDICTIONS.objection(path := trajectory.path(self.run)):
            raise LatentsmithError(f"{path} is damaged, or has been changed. Remove it, and it is made again.")
        return path.exists() and path.stat().st_size > 0

    def _generate(self, trajectory: Trajectory, denoiser: nn.Module) -> dict[str, torch.Tensor]:
        prompt, negative = both_sides(self.family, self.captions, trajectory.prompt, self.empty)
        recorder = _Recorder(denoiser)
        list(generate(self.family, recorder, trajectory.request, prompt, negative))
        tensors: dict[str, torch.Tensor] = default_collate(recorder.passes)
        return tensors

    def _write(self, trajectory: Trajectory, tensors: dict[str, torch.Tensor]) -> None:
        with explain_os_errors(f"write to {self.run / FOLDER}"):
            (self.run / FOLDER).mkdir(exist_ok=True)
        with PREDICTIONS.replacing(trajectory.path(self.run)) as scratch:
            write_tensors(scratch, tensors, PREDICTIONS.tag)

    def batch(self, passes: Sequence[tuple[Trajectory, int]], weight: float) -> BaseBatch:
        """Of some steps of some trajectories, which are all of one size."""
        *columns, conditionings = zip(*(self._sample(*each, weight) for each in passes), strict=True)
        return BaseBatch._make([*map(torch.stack, columns), stack(conditionings)])

    def _sample(self, trajectory: Trajectory, step: int, weight: float) -> BaseBatch:
        prompt, request = trajectory
        with open_tensors(trajectory.path(self.run)) as file:
            latents, time, target = (file.get_tensor(name)[step] for name in ("latents", "time", "target"))
        settings = self.family.settings_conditioning(request.size, request.guidance, False)
        settings |= {name: torch.tensor(value) for name, value in request.schedule.steps[step].inputs.items()}
        return BaseBatch(latents, time, target, torch.tensor(weight), self.captions.conditioning(prompt) | settings)
