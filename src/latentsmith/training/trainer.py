"""The optimizer step, and the state that it changes."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.lora.trainable import add_trainable
from latentsmith.runtime.devices import Placement, dtype_name
from latentsmith.training.batches import Batch
from latentsmith.training.settings import TrainSettings

MIXED_PRECISION = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}
# Parameters × pixels in a batch, above which activations are recomputed: SD1.5 at 512 px is below with one picture,
# and above with two; klein is above from about 300 px.
CHECKPOINTING_LOAD = 3e14


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For the step that follows `step` finished ones. No step has a rate of zero."""
    assert settings.lr is not None
    if step < settings.warmup:
        return settings.lr * (step + 1) / settings.warmup
    done = (step - settings.warmup) / (settings.steps - settings.warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * shares[settings.lr_schedule]


def _accelerator(placement: Placement) -> Any:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # It is global, and would keep an earlier run's precision.
    on_cpu = placement.device.type == "cpu"
    accelerator = Accelerator(mixed_precision=MIXED_PRECISION[placement.dtype], cpu=on_cpu, device_placement=False)
    if on_cpu and placement.dtype == torch.float16:  # accelerate scales float16 losses only on GPUs.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    return accelerator


class Trainer:
    """`settings` must have had its defaults resolved. The network stays in eval mode: none of ours needs dropout."""

    def __init__(self, family: Family, placement: Placement, settings: TrainSettings) -> None:
        assert settings.alpha is not None and settings.resolution is not None and family.lora_targets is not None
        self._process, self._placement, self._settings = family.process, placement, settings
        self.step = 0
        denoiser = family.load_denoiser(placement.in_float32() if settings.full else placement)
        self.network = denoiser.network
        if settings.full:
            self.network.requires_grad_(True)
        else:
            targets = family.lora_targets + (f"|{family.convolution_targets}" if settings.convolutions else "")
            add_trainable(self.network, targets, settings.rank, settings.alpha, settings.seed)
        load = sum(p.numel() for p in self.network.parameters()) * settings.resolution[0] ** 2 * settings.batch_size
        wanted = settings.gradient_checkpointing
        self.recomputes = load > CHECKPOINTING_LOAD if wanted is None else wanted
        if self.recomputes:
            self.network.enable_gradient_checkpointing()
        self.parameters = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        self._average = {name: p.detach().clone() for name, p in self.parameters.items()} if settings.ema else {}
        optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=settings.weight_decay, fused=placement.device.type != "mps"
        )
        self._accelerator = _accelerator(placement)
        self.denoiser, self._optimizer = self._accelerator.prepare(denoiser, optimizer)

    def loss(self, batch: Batch) -> torch.Tensor:
        device = self._placement.device
        noised = self._process.add_noise(batch.clean.to(device), batch.noise.to(device), batch.quantile)
        conditioning = {name: tensor.to(device) for name, tensor in batch.conditioning.items()}
        return functional.mse_loss(self.denoiser(noised.latents, noised.time, conditioning), noised.target)

    def train_step(self, batches: Sequence[Batch]) -> dict[str, float | None]:
        """Every sample weighs the same, whichever of the step's batches it is in."""
        total, count = torch.zeros((), device=self._placement.device), sum(len(batch.clean) for batch in batches)
        for batch in batches:
            loss = self.loss(batch) * (len(batch.clean) / count)
            self._accelerator.backward(loss)
            total += loss.detach()
        limit = self._settings.max_grad_norm or math.inf
        norm = self._accelerator.clip_grad_norm_(list(self.parameters.values()), limit).item()
        # The loss scaler finds its scale by overflowing, and skips those steps by itself.
        if not math.isfinite(total.item()) or not (math.isfinite(norm) or self._accelerator.scaler):
            wider = (
                ""
                if self._placement.dtype == torch.float32
                else f", or a --dtype wider than {dtype_name(self._placement.dtype)}"
            )
            raise LatentsmithError(
                f"The loss or its gradient is not finite at step {self.step + 1}, so training stopped before it "
                f"could spoil the saved weights. Start a new run with a lower --lr{wider}."
            )
        rate = learning_rate(self._settings, self.step)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step += 1
        self._update_average()
        return {"loss": total.item(), "lr": rate, "grad_norm": norm if math.isfinite(norm) else None}

    @torch.no_grad()
    def _update_average(self) -> None:
        if self._settings.ema:  # The decay starts low, so that a short run does not mostly save where it began.
            decay = min(self._settings.ema, self.step / (self.step + 9))
            torch._foreach_lerp_(list(self._average.values()), list(self.parameters.values()), 1 - decay)

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> float:
        return torch.stack([self.loss(batch) for batch in batches]).mean().item()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the network has the weights that are saved: the moving average, if there is one."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def _swap_average(self) -> None:
        for name, average in self._average.items():
            self._average[name], self.parameters[name].data = self.parameters[name].data, average

    def state(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Everything that the next step depends on. Noise and order are not state: they follow from the step."""
        tensors: dict[str, torch.Tensor] = {f"weights/{name}": p for name, p in self.parameters.items()}
        tensors |= {f"average/{name}": average for name, average in self._average.items()}
        for name, parameter in self.parameters.items():
            tensors |= {f"{key}/{name}": value for key, value in self._optimizer.state.get(parameter, {}).items()}
        scaler = self._accelerator.scaler
        return tensors, {"step": str(self.step), "scaler": json.dumps(scaler.state_dict() if scaler else None)}

    @torch.no_grad()
    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]], metadata: dict[str, str]) -> None:
        places = {name: index for index, name in enumerate(self.parameters)}
        moments: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors:
            kind, _, name = key.partition("/")
            if kind in ("weights", "average"):
                (self.parameters[name] if kind == "weights" else self._average[name]).copy_(tensor)
            else:
                moments.setdefault(places[name], {})[kind] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        if self._accelerator.scaler and (scaler := json.loads(metadata["scaler"])):
            self._accelerator.scaler.load_state_dict(scaler)
        self.step = int(metadata["step"])
