"""Rectified flow (Liu et al. 2023): a straight line from the clean latents to noise, predicting its direction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch

from latentsmith.diffusion.process import Noised, Process
from latentsmith.diffusion.schedule import TARGET_TIME, Level, Schedule, Step, Update, ancestral, first_order, multistep


class Flow(Process):
    """Time is the noise level sigma, from 0 to 1. A token is `packing` latent cells on a side.

    `sampling_mu` gives the log shift for some tokens and steps, where that is not the config's straight line, and
    `training_mu` that of training. `sigmas` gives the levels of some steps before the shift, where they are not even.
    """

    timestep_samplings = ("shifted", "logit-normal", "uniform", "shifted-uniform")
    marks = ("shift", "use_flow_sigmas")
    assumed: ClassVar = {
        "num_train_timesteps": (1000,),
        "invert_sigmas": (False,),
        "flow_shift": (1,),
        "prediction_type": ("flow_prediction",),
    }
    unplaced: ClassVar = {"dpmpp-2m": ("shift_terminal",)}

    def __init__(
        self,
        config: dict[str, Any],
        sampling_mu: Callable[[int, int], float] | None = None,
        packing: int = 1,
        training_mu: Callable[[int], float] | None = None,
        sigmas: Callable[[int], Sequence[float] | None] | None = None,
    ) -> None:
        super().__init__(config)
        self._sampling_mu, self._packing, self._sigmas = sampling_mu, packing, sigmas
        self._training_mu = training_mu or self._linear_mu

    def _linear_mu(self, tokens: int) -> float:
        """For FLUX, 0.5 at 256 tokens and 1.15 at 4096, unclamped."""
        low, high = self.config.get("base_shift", 0.5), self.config.get("max_shift", 1.15)
        few, many = self.config.get("base_image_seq_len", 256), self.config.get("max_image_seq_len", 4096)
        return float(low + (high - low) * (tokens - few) / (many - few))

    def add_noise(
        self, clean: torch.Tensor, noise: torch.Tensor, quantile: torch.Tensor, timestep_sampling: str | None = None
    ) -> Noised:
        """Logit-normal (Esser et al. 2024) or uniform times. Shifted ones are noisier for larger images."""
        timestep_sampling, quantile = timestep_sampling or self.timestep_samplings[0], quantile.cpu().float()
        logit = quantile.logit() if "uniform" in timestep_sampling else torch.special.ndtri(quantile)
        if "shifted" in timestep_sampling:
            logit = logit + self._training_mu(math.prod(clean.shape[2:]) // self._packing**2)
        time = logit.sigmoid().to(clean.device)
        sigma = time.view(-1, 1, 1, 1)
        return Noised((1 - sigma) * clean + sigma * noise, time, noise - clean)

    def min_snr_weight(self, time: torch.Tensor, cap: float) -> torch.Tensor:
        return torch.minimum((1 - time) ** 2, cap * time**2)

    def time_after(self, share: float) -> float:
        return 1 - share

    def _schedule(self, sampler: str, steps: int, cells: int) -> Schedule:
        tokens = cells // self._packing**2
        mu = self._sampling_mu(tokens, steps) if self._sampling_mu else self._linear_mu(tokens)
        if sampler == "dpmpp-2m":
            shift = math.exp(mu) if self.config.get("use_dynamic_shifting") else self.config.get("shift", 1.0)
            scheduler = self._dpm_scheduler(use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift)
            scheduler.set_timesteps(steps)
        else:
            unstretched = {"shift_terminal": None} if steps == 1 else {}  # Its one level is 1, and would become 0/0.
            scheduler = self._scheduler("FlowMatchEulerDiscreteScheduler", **unstretched)
            given = self._sigmas(steps) if self._sigmas else None
            scheduler.set_timesteps(sigmas=given or np.linspace(1, 1 / steps, steps), mu=mu)
        levels = [Level(1 - sigma, sigma) for sigma in scheduler.sigmas.tolist()]
        if sampler == "dpmpp-2m":
            updates = multistep(levels)
        elif sampler == "euler-a":  # As ComfyUI takes it on a flow.
            beyond = [then.sigma**2 / now.sigma for now, then in pairwise(levels)]
            updates = list(map(ancestral, levels, levels[1:], (Level(1 - sigma, sigma) for sigma in beyond)))
        elif sampler == "lcm":
            updates = [Update(0, then.alpha, noise=then.sigma) for then in levels[1:]]
        else:  # On a straight line, DDIM and Euler are the same step.
            updates = list(map(first_order, levels, levels[1:]))
        times = (scheduler.timesteps / scheduler.config.num_train_timesteps).tolist()
        return Schedule(list(map(Step, times, [(1.0, -level.sigma) for level in levels], updates, levels)))

    def _last_steps(self, sampler: str, steps: int, cells: int, strength: float, takes_all: bool) -> Schedule:
        """FLUX's pipelines round the number of steps up, and the UNets' round it down."""
        return self._schedule(sampler, steps, cells).after(int(steps - steps * strength))


class FlowMap(Flow):
    """A flow whose denoiser predicts the mean direction from its time to a target time (Boffi et al. 2024)."""

    def _schedule(self, sampler: str, steps: int, cells: int) -> Schedule:
        """Euler's steps jump to the next level. The other samplers are written for the direction at one time."""
        own = super()._schedule(sampler, steps, cells).steps
        times = [step.time for step in own]
        targets = [0.0] * len(own) if sampler == "lcm" else [*times[1:], 0.0] if sampler in ("euler", "ddim") else times
        return Schedule([replace(step, inputs={TARGET_TIME: time}) for step, time in zip(own, targets, strict=True)])
