"""A sampler as data, and the one loop that runs any of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

TARGET_TIME = "target_time"  # An input of a flow map: the time that its step ends at.


class Level(NamedTuple):
    """A noise level: `latents = alpha * clean + sigma * noise`."""

    alpha: float
    sigma: float

    @property
    def log_snr(self) -> float:
        """The λ of DPM-Solver: log(alpha / sigma)."""
        return math.inf if not self.sigma else -math.inf if not self.alpha else math.log(self.alpha / self.sigma)


class Update(NamedTuple):
    """The weights of the next latents' four terms. `previous` is the last step's estimate."""

    latents: float
    estimate: float
    previous: float = 0.0
    noise: float = 0.0


@dataclass(frozen=True)
class Step:
    """Predict at `time` from `input_scale * latents`; estimate the clean latents; update.

    `estimate` holds the weights of the latents and of the prediction in that estimate. `level` is the latents' own.
    `inputs` are what the denoiser is told of this step besides its time, by their names in the conditioning.
    """

    time: float
    estimate: tuple[float, float]
    update: Update
    level: Level
    input_scale: float = 1.0
    inputs: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    noise_scale: float = 1.0

    def split(self, time: float) -> tuple["Schedule", "Schedule"]:
        """The steps at `time` or above, and the rest for another model, which starts with no history."""
        count = sum(step.time >= time for step in self.steps)
        return Schedule(self.steps[:count], self.noise_scale), self.after(count)

    def after(self, count: int) -> "Schedule":
        """All but the first `count` steps. They start from latents that are noised already, and with no history."""
        tail = list(self.steps[count:])
        for first in tail[:1]:
            update = first.update
            tail[0] = replace(first, update=update._replace(estimate=update.estimate + update.previous, previous=0.0))
        return Schedule(tail)


def first_order(now: Level, then: Level) -> Update:
    """Keep the implied noise and change its weight: Euler, DDIM (Song et al. 2021) and DPM-Solver++ 1 alike."""
    kept = then.sigma / now.sigma
    return Update(kept, then.alpha - kept * now.alpha)


def ancestral(now: Level, then: Level, beyond: Level) -> Update:
    """Euler ancestral: step past `then` to the cleaner level `beyond`, and come back by adding fresh noise."""
    update, scale = first_order(now, beyond), then.alpha / beyond.alpha
    fresh = math.sqrt(max(then.sigma**2 - (scale * beyond.sigma) ** 2, 0))
    return Update(scale * update.latents, scale * update.estimate, noise=fresh)


def second_order(before: Level, now: Level, then: Level) -> Update:
    """DPM-Solver++ 2M (Lu et al. 2022, algorithm 2): extrapolate the estimate through the previous one."""
    update = first_order(now, then)
    last_stride, stride = now.log_snr - before.log_snr, then.log_snr - now.log_snr
    if not last_stride or math.isinf(stride):
        return update
    lean = stride / last_stride / 2
    return Update(update.latents, update.estimate * (1 + lean), -update.estimate * lean)


def multistep(levels: Sequence[Level]) -> list[Update]:
    """Second-order updates between levels, after a first step that has no history."""
    return [first_order(*levels[:2]), *map(second_order, levels, levels[1:], levels[2:])]


def denoise(
    schedule: Schedule,
    predict: Callable[..., torch.Tensor],
    noise: torch.Tensor,
    fresh_noise: Callable[[], torch.Tensor],
) -> Iterator[torch.Tensor]:
    """Yield the latents after each step. `predict` takes latents, a time, and the step's `inputs` as keywords."""
    latents, previous = noise * schedule.noise_scale, torch.zeros_like(noise)
    for step in schedule.steps:
        prediction = predict(latents * step.input_scale, step.time, **step.inputs)
        estimate = step.estimate[0] * latents + step.estimate[1] * prediction
        latents = step.update.latents * latents + step.update.estimate * estimate + step.update.previous * previous
        if step.update.noise:
            latents = latents + step.update.noise * fresh_noise()
        previous = estimate
        yield latents
