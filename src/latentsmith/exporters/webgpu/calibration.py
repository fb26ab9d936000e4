"""The inputs that a network's rounding is fitted to, the others that it is measured on, and the measure."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from latentsmith.diffusion.schedule import Schedule
from latentsmith.encoders.base import TEXT_MASK
from latentsmith.exporters.common.capture import Stage, Tensors, require_finite
from latentsmith.families.base import Family

# Prompts are cut to CLIP's length, and images to a small square, so that a large model takes minutes on a CPU.
TOKENS, SIDE = 77, 256
LARGE_PARAMETERS, BATCH = 10**9, 4  # A denoiser that is larger takes one image at each level of noise, and not a batch.
FITTING_LEVELS, HELD_OUT_LEVELS = (0.0, 0.3, 0.6, 0.9), (0.1, 0.45, 0.8)  # As shares of the model's own steps.


class CalibrationBatch(NamedTuple):
    """Inputs, and what the network gives for them before it is rounded."""

    inputs: Tensors
    outputs: Tensors

    def at(self, rows: slice) -> "CalibrationBatch":
        return CalibrationBatch(*({name: each[rows] for name, each in tensors.items()} for tensors in self))


@dataclass
class Calibration(ABC):
    stage: Stage

    passes = 1  # Of the network, in `fitting`.

    @abstractmethod
    def fitting(self) -> CalibrationBatch: ...

    @abstractmethod
    def held_out(self) -> CalibrationBatch: ...

    @abstractmethod
    def parts(self, inputs: Tensors, outputs: Tensors) -> list[torch.Tensor]:
        """What is scored by itself, each as (rows, features)."""

    def errors(self, batch: CalibrationBatch, outputs: Tensors) -> list[torch.Tensor]:
        pairs = zip(self.parts(batch.inputs, outputs), self.parts(*batch), strict=True)
        return [relative_errors(found, exact.to(found.device)) for found, exact in pairs if len(exact)]

    def decibels(self, batch: CalibrationBatch) -> float:
        """Of the network as it now computes, in the part where it is worst."""
        return min(map(decibels, self.errors(batch, self._run(batch.inputs).outputs)))

    def _run(self, inputs: Tensors) -> CalibrationBatch:
        return CalibrationBatch(inputs, require_finite(self.stage.name, self.stage.run(inputs)))


@dataclass
class TextCalibration(Calibration):
    fitting_prompts: Sequence[str]
    held_out_prompts: Sequence[str]
    length: int = TOKENS

    def fitting(self) -> CalibrationBatch:
        return self._run(self._tokens(self.fitting_prompts))

    def held_out(self) -> CalibrationBatch:
        return self._run(self._tokens(self.held_out_prompts))

    def parts(self, inputs: Tensors, outputs: Tensors) -> list[torch.Tensor]:
        """A prompt's own tokens are apart from the padding and the template's opening, which every prompt has."""
        is_own = inputs["ids"] != self._tokens([""])["ids"]
        is_read = outputs[TEXT_MASK].cpu().bool() if TEXT_MASK in outputs else torch.ones_like(is_own)
        parts = [outputs["pooled"]] if "pooled" in outputs else []
        return parts + [outputs["hidden"][rows & is_read] for rows in (is_own, ~is_own) if "hidden" in outputs]

    def _tokens(self, prompts: Sequence[str]) -> Tensors:
        encoder: Any = self.stage.module
        kept = slice(-self.length, None) if encoder.tokenizer.padding_side == "left" else slice(self.length)
        return {name: each[:, kept] for name, each in encoder.tokenize(prompts).items()}


@dataclass
class DenoiserCalibration(Calibration):
    """The texts are the encoders' results, with a row for each prompt."""

    family: Family
    fitting_text: Tensors
    held_out_text: Tensors

    passes = len(FITTING_LEVELS)

    def fitting(self) -> CalibrationBatch:
        return self._draw(self.fitting_text, FITTING_LEVELS, seed=1)

    def held_out(self) -> CalibrationBatch:
        return self._draw(self.held_out_text, HELD_OUT_LEVELS, seed=2)

    def parts(self, inputs: Tensors, outputs: Tensors) -> list[torch.Tensor]:
        return [outputs["prediction"].flatten(2).flatten(0, 1)]

    def _draw(self, text: Tensors, levels: Sequence[float], seed: int) -> CalibrationBatch:
        """The model draws its own latents: each level noises its last estimate afresh, and takes the next prompts.

        That estimate is also any reference. The first level has none, and takes noise.
        """
        example, generator = self.stage.inputs, torch.Generator().manual_seed(seed)
        count = 1 if sum(each.numel() for each in self.stage.module.parameters()) > LARGE_PARAMETERS else BATCH
        sides = (min(side, SIDE // self.family.autoencoder.reduction) for side in example["latents"].shape[2:])
        clean, steps = torch.zeros(count, example["latents"].shape[1], *sides), self._schedule().steps
        settings, batches = {name: each[[0] * count] for name, each in example.items()}, []
        for number, level in enumerate(levels):
            step, prompts = steps[int(level * len(steps))], torch.arange(count) + number * count
            latents = step.level.alpha * clean + step.level.sigma * torch.randn(clean.shape, generator=generator)
            inputs = settings | {name: each[prompts % len(each)] for name, each in text.items()}
            inputs |= {name: clean if number else latents for name in example if name.startswith("reference_")}
            told = {"time": step.time, **step.inputs}
            inputs |= {name: torch.full((count,), float(each)) for name, each in told.items()}
            inputs["latents"] = latents * step.input_scale
            batches.append(self._run(inputs))
            clean = step.estimate[0] * latents + step.estimate[1] * batches[-1].outputs["prediction"]
        return CalibrationBatch(*(joined(each, 0) for each in zip(*batches, strict=True)))

    def _schedule(self) -> Schedule:
        defaults, cells = self.family.defaults, math.prod(self.stage.inputs["latents"].shape[2:])
        return self.family.process.schedule(defaults.sampler, defaults.steps, cells)


def joined(parts: Sequence[Tensors], axis: int) -> Tensors:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part], axis) for name in names}


def relative_errors(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Of (rows, features), scaled so that their squares sum to the mean of the rows' ratios of error to signal.

    Language models have a few tokens, and a few features, that are thousands of times the rest and easy to keep. So
    each row counts alike, and no feature counts for more than the median one.
    """
    rows = exact.norm(dim=1, keepdim=True).clamp(min=1e-12)
    features = (exact / rows).norm(dim=0)
    features = features.clamp(min=features.median().clamp(min=1e-12))
    rows = (exact / features).norm(dim=1, keepdim=True).clamp(min=1e-12)
    errors: torch.Tensor = (found - exact) / (features * rows * len(exact) ** 0.5)
    return errors


def decibels(errors: torch.Tensor) -> float:
    """Of `relative_errors`. A row cannot be more than wholly lost, or one faint row of T5's padding would decide."""
    return -10 * math.log10(max(float(errors.square().sum(1).clamp(max=1 / len(errors)).sum()), 1e-20))
