"""The optimizer step, and the state that it changes."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from latentsmith.compute.attention import best_kernels
from latentsmith.compute.devices import Placement, dtype_name
from latentsmith.compute.sharding import gathered, is_sharded, shard_like
from latentsmith.errors import DivergedError
from latentsmith.lora.keys import DENOISER
from latentsmith.training.batches import AnyBatch
from latentsmith.training.config.settings import OptimizerSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.optimizers import (
    ParameterGroup,
    is_schedule_free,
    learning_rate,
    make_optimizer,
    optimizer_state,
    rate_taken,
    restore_groups,
    restore_value,
)
from latentsmith.weights.quantized_linear import QuantizedLinear


def trained_parameters(role: str, network: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that a saved model gives them, so that a run can resume with other layers offloaded.

    The denoiser's have no prefix, and another network's begin with its role.
    """
    prefix = "" if role == DENOISER else f"{role}/"
    return {prefix + name.replace(".master", ".weight"): p for name, p in network.named_parameters() if p.requires_grad}


class Trainer:
    """Lowers `objective(batch, device)` by changing what is trainable in `networks`, which are named by role.

    By default each network is a parameter group, at the learning rate of `settings`.
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        objective: nn.Module,
        settings: OptimizerSettings,
        placement: Placement,
        dist: DistributedContext,
        parallel: str | None = None,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        assert settings.lr is not None
        self.step, self.networks, self._settings, self._placement, self._dist = 0, networks, settings, placement, dist
        self.is_whole = True  # False while only some of the weights have been changed, when they must not be saved.
        self._groups = groups or [ParameterGroup(trained_parameters(*each), settings.lr) for each in networks.items()]
        self.parameters = {name: p for group in self._groups for name, p in group.parameters.items()}
        self._average = {name: p.detach().clone() for name, p in self.parameters.items()} if settings.ema else {}
        self._packed = [m for network in networks.values() for m in network.modules() if isinstance(m, QuantizedLinear)]
        self._optimizer = make_optimizer(self._groups, settings)
        self._scaler = torch.amp.GradScaler(placement.device.type, enabled=placement.dtype == torch.float16)
        self._objective, self._is_ddp = objective, parallel == "ddp"
        self._in_step: Any = objective
        if self._is_ddp:
            skips = any(getattr(module, "skips_layers", False) for module in objective.modules())
            self._in_step = DistributedDataParallel(
                objective, init_sync=False, gradient_as_bucket_view=True, find_unused_parameters=skips
            )

    def _loss(self, objective: nn.Module, batch: AnyBatch) -> torch.Tensor:
        loss: torch.Tensor = objective(batch, self._placement.device)
        return loss

    def train_step(self, batches: Sequence[AnyBatch]) -> dict[str, float | None]:
        total = torch.zeros((), device=self._placement.device)
        for batch in batches:
            may_wait = batch is not batches[-1] and self._is_ddp
            with self._in_step.no_sync() if may_wait else nullcontext(), best_kernels(self._placement.device):
                loss = self._loss(self._in_step, batch)
                self._scaler.scale(loss * self._dist.size).backward()  # Processes average their gradients.
            total += loss.detach()
        limit = self._settings.max_grad_norm or math.inf
        self._scaler.unscale_(self._optimizer)
        norm = gathered(nn.utils.clip_grad_norm_(self.parameters.values(), limit)).item()
        value = sum(self._dist.gather(total.item()))
        # The loss scaler finds its scale by overflowing, and skips those steps by itself.
        if not math.isfinite(value) or not (math.isfinite(norm) or self._scaler.is_enabled()):
            dtype = self._placement.dtype
            wider = "" if dtype == torch.float32 else f", or a --dtype wider than {dtype_name(dtype)}"
            raise DivergedError(
                f"The loss or its gradient is not finite at step {self.step + 1}, so training stopped before it "
                f"could spoil the saved weights. Start a new run with a lower --lr{wider}."
            )
        for table, group in zip(self._optimizer.param_groups, self._groups, strict=True):
            table["lr"] = learning_rate(group.lr, self._settings, self.step)
        if not math.isfinite(norm):  # Apple's fused AdamW would not heed the loss scaler's word to skip this step.
            self._optimizer.zero_grad()
        self.is_whole = False
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.step += 1
        self._repack()
        self._update_average()
        self.is_whole = True
        return {"loss": value, "lr": rate_taken(self._optimizer), "grad_norm": norm if math.isfinite(norm) else None}

    @torch.no_grad()
    def largest_weight(self) -> float:
        """Of those that are trained, and their average. NaN if any is."""
        weights = [*self.parameters.values(), *self._average.values()]
        slices = [each.to_local() if is_sharded(each) else each for each in cast(list[Any], weights)]
        # A process has an empty slice of a tensor with fewer rows than there are processes.
        largest = float(nn.utils.get_total_norm([each for each in slices if each.numel()], math.inf))
        return float(torch.tensor(self._dist.gather(largest)).max())

    def _repack(self) -> None:
        for layer in self._packed:
            layer.refresh()

    @torch.no_grad()
    def _update_average(self) -> None:
        if self._settings.ema:  # The decay starts low, so that a short run does not mostly save where it began.
            decay = min(self._settings.ema, self.step / (self.step + 9))
            torch._foreach_lerp_(list(self._average.values()), list(self.parameters.values()), 1 - decay)

    @torch.no_grad()
    def validate(self, batches: Iterable[AnyBatch]) -> float:
        with best_kernels(self._placement.device):
            return sum(self._loss(self._objective, batch).item() for batch in batches)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the networks have the weights that are saved: the moving average, or the optimizer's own."""
        other = self._average or self._optimizer_average()
        self._swap(other)
        try:
            yield
        finally:
            self._swap(other)

    @torch.no_grad()
    def _optimizer_average(self) -> dict[str, torch.Tensor]:
        """A schedule-free optimizer's `train` undoes its `eval` only up to rounding, so the weights are put back."""
        if not is_schedule_free(self._optimizer):
            return {}
        trained = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.is_whole = False
        self._optimizer.eval()
        average = {name: p.detach().clone() for name, p in self.parameters.items()}
        self._optimizer.train()
        for name, parameter in self.parameters.items():
            parameter.copy_(trained[name])
        return average

    @torch.no_grad()
    def _swap(self, other: dict[str, torch.Tensor]) -> None:
        self.is_whole = False
        for name, weight in other.items():
            other[name] = self.parameters[name].detach().clone()
            self.parameters[name].copy_(weight)
        if other:
            self._repack()
        self.is_whole = True

    def state(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Everything that the next step depends on. Noise and order are not state: they follow from the step."""
        tensors, numbers = optimizer_state(self._optimizer, self.parameters)
        tensors |= {f"weights/{name}": p for name, p in self.parameters.items()}
        tensors |= {f"average/{name}": average for name, average in self._average.items()}
        documents = {"step": self.step, "optimizer": numbers, "scaler": self._scaler.state_dict() or None}
        return tensors, {name: json.dumps(document) for name, document in documents.items()}

    @torch.no_grad()
    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]], metadata: dict[str, str]) -> None:
        numbers = json.loads(metadata["optimizer"])
        for key, value in chain(tensors, numbers["each"].items()):
            kind, _, name = key.partition("/")
            if kind in ("weights", "average"):
                place = self.parameters[name] if kind == "weights" else self._average[name]
                place.copy_(shard_like(value, place))
            else:
                restore_value(self._optimizer, self.parameters[name], kind, value)
        restore_groups(self._optimizer, numbers)
        if scaler := json.loads(metadata["scaler"]):
            self._scaler.load_state_dict(scaler)
        self.step = int(metadata["step"])
        self._repack()
