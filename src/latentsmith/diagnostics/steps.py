"""One LoRA step, as `train` takes it and as a plain diffusers and peft script does, from the same start."""

import math
import re
from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO
from typing import Any, NamedTuple

import torch

from latentsmith.compute.allocator import reusing_memory
from latentsmith.compute.devices import Placement
from latentsmith.compute.kernels import why_no_compile, why_no_w8a8
from latentsmith.diagnostics.worker import NotRunError
from latentsmith.errors import LatentsmithError
from latentsmith.extras import is_installed
from latentsmith.families.base import Family
from latentsmith.lora.keys import DENOISER
from latentsmith.lora.low_rank import LoraFactors
from latentsmith.training.batches import Batch
from latentsmith.training.config.defaults import resolve
from latentsmith.training.config.recipes import GENERAL
from latentsmith.training.config.settings import RunSettings, TrainSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.memory.plan import BatchShape, MemoryPlan, plan_memory
from latentsmith.training.networks import load_trainable
from latentsmith.training.objective import DenoisingLoss
from latentsmith.training.targets import Targets, choose_targets
from latentsmith.training.trainer import Trainer
from latentsmith.weights.compilation import is_compiled

Mode = Mapping[str, Any]  # Some of `train`'s settings.
EAGER: Mode = {"quantize": "none", "offload": 0.0, "compile": "off", "w8a8": "off"}
START_CHANGE = 0.1  # The LoRA's output beside its layer's. A new LoRA has none, and half of its gradients are zero.
MOST_OVERFLOWS = 20  # float16's loss scale starts at 2^16, and is halved by each.


def require(mode: Mode, placement: Placement) -> None:
    """Skip a mode that this machine cannot run."""
    device, form, reason = placement.device, mode.get("quantize"), None
    if form == "fp8" and device.type == "mps":
        reason = "Apple GPUs have no fp8."
    elif form == "nf4" and not is_installed("bitsandbytes"):
        reason = "nf4 needs bitsandbytes, which the quant extra has."
    elif mode.get("w8a8") in ("forward", "both"):
        reason = why_no_w8a8(device, str(form))
    if reason is None and mode.get("compile") == "on":
        reason = why_no_compile(device, placement.dtype, str(form)) or _why_no_compiler(device)
    if reason:
        raise NotRunError("skipped", reason)


def _why_no_compiler(device: torch.device) -> str | None:
    """A CPU compiles only if it is asked to, so nothing is wrong with one that cannot."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        if device.type == "cpu":
            get_cpp_compiler()
    except RuntimeError:
        return "Compiling for a CPU needs a C++ compiler."
    return None


class StepInputs(NamedTuple):
    """All that a step is given: a square image's worth of random latents and text, and a rank 16 LoRA."""

    family: Family
    placement: Placement
    settings: RunSettings
    targets: Targets
    batch: Batch

    @classmethod
    def of(cls, family: Family, placement: Placement, resolution: int, mode: Mode) -> "StepInputs":
        # The time is then 500 of 1000, which 16 bits hold exactly. To random weights, 502 is quite another input.
        given = TrainSettings.given(resolution=resolution, timesteps="uniform", **GENERAL.settings | dict(mode))
        settings = resolve(given, family, placement)
        generator = torch.Generator().manual_seed(0)

        def randn(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator)

        targets, network = choose_targets(family, settings.adapter), family.meta_denoiser()
        for path, rank in targets.ranks.items():
            rows, *columns = network.get_parameter(f"{path}.weight").shape
            down, up = randn(rank, *columns), randn(rows, rank, *(1 for _ in columns[1:]))
            targets.start[path] = LoraFactors(down / math.sqrt(math.prod(columns)), up * START_CHANGE / math.sqrt(rank))
        side = resolution // family.autoencoder.reduction
        settings_inputs = family.settings_conditioning((resolution, resolution), 1, False)
        clean, noise = randn(2, 1, family.autoencoder.channels, side, side)
        text = {name: randn(*shape).to(placement.dtype) for name, shape in family.text.shapes.items()}
        conditioning = {name: tensor[None] for name, tensor in (text | settings_inputs).items()}
        batch = Batch(clean, noise, torch.tensor([0.5]), torch.ones(1, 1, side, side), torch.ones(1), conditioning)
        return cls(family, placement, settings, targets, batch)

    def plan(self) -> MemoryPlan:
        family, placement, settings, targets, batch = self
        shape, dist = BatchShape(1, [tuple(batch.clean.shape[1:])]), DistributedContext(placement.device)
        return plan_memory(family, settings.memory, settings.optimizer, placement, targets, shape, dist)


class Stepped(NamedTuple):
    loss: float
    grad_norm: float | None  # None if float16 overflowed, and the weights were left as they were.


class OurStep:
    def __init__(self, inputs: StepInputs, plan: MemoryPlan) -> None:
        (family, placement, settings, targets, self._batch), self._plan = inputs, plan
        dist, self._chosen, self._notes = DistributedContext(placement.device), plan.summary(), StringIO()
        for name, key in (("quantize", "quantize"), ("offload", "offload"), ("w8a8", "w8a8"), ("compile", "compiled")):
            asked = getattr(settings.memory, name)
            if asked not in (None, "auto") and _is_on(asked) != _is_on(self._chosen[key]):
                raise LatentsmithError(f"--{name} {asked} was asked for, and the plan has {self._chosen[key]}.")
        with redirect_stderr(self._notes):
            denoiser = load_trainable(family, settings.adapter, plan, targets, settings.seed, dist)
        loss = DenoisingLoss(denoiser, family.process, settings.loss)
        self._trainer = Trainer({DENOISER: denoiser.network}, loss, settings.optimizer, placement, dist)
        self.parameters = self._trainer.parameters

    def __call__(self) -> Stepped:
        with reusing_memory(self._plan.denoiser.device, self._plan.is_roomy), redirect_stderr(self._notes):
            values: dict[str, Any] = self._trainer.train_step([self._batch])
        if self._chosen["compiled"] and not is_compiled(self._trainer.networks[DENOISER]):
            raise LatentsmithError(f"It did not run compiled. {self._notes.getvalue()}")
        return Stepped(values["loss"], values["grad_norm"])


def _is_on(value: object) -> bool:
    return value not in (None, False, "none", "off")


class PlainStep:
    """Stock modules and kernels, under autocast with a float32 LoRA. Ours are the inputs' layout and `replaces`."""

    def __init__(self, inputs: StepInputs) -> None:
        family, placement, _, targets, _ = self._inputs = inputs
        settings = self._settings = inputs.settings.flat
        self._denoiser = family.load_denoiser(placement)
        import peft  # Only now that a network has been built, which settles whether it may import bitsandbytes.

        network, names = self._denoiser.network, "|".join(map(re.escape, targets.ranks))
        network.add_adapter(peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=names))
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        for name, parameter in self.parameters.items():
            path, ending = name.replace(".default", "").split(".lora_")
            parameter.data = targets.start[path].state_dict("A and B")[f"lora_{ending}"].to(placement.device, copy=True)
        if settings.gradient_checkpointing:
            network.enable_gradient_checkpointing()
        if settings.compile == "on":
            network.compile_repeated_blocks(fullgraph=True)  # A graph break would flatter us.
        assert settings.lr is not None
        self._optimizer = torch.optim.AdamW(self.parameters.values(), settings.lr, weight_decay=settings.weight_decay)
        self._scaler = torch.amp.GradScaler(placement.device.type, enabled=placement.dtype == torch.float16)

    def __call__(self) -> Stepped:
        (family, placement, _, _, batch), settings = self._inputs, self._settings
        device, dtype = placement.device, placement.dtype
        clean, noise = batch.clean.to(device), batch.noise.to(device)
        noised = family.process.add_noise(clean, noise, batch.quantile, settings.timesteps)
        conditioning = {name: tensor.to(device) for name, tensor in batch.conditioning.items()}
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else torch.enable_grad():
            prediction = self._denoiser(noised.latents, noised.time, conditioning)
        loss = (prediction - noised.target).square().mean()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), settings.max_grad_norm).item()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return Stepped(loss.item(), norm if math.isfinite(norm) else None)


def first_update(step: OurStep | PlainStep) -> Stepped:
    """Take steps until one changes the weights."""
    for _ in range(MOST_OVERFLOWS):
        if (stepped := step()).grad_norm is not None:
            return stepped
    raise LatentsmithError(f"The gradient was not finite in any of {MOST_OVERFLOWS} steps.")
