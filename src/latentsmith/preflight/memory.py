"""The most memory that each stage of `train` would take, and settings under which all of them fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psutil
import torch
from torch import nn

from latentsmith.compute.devices import DTYPES, Placement, dtype_name
from latentsmith.encoders.autoencoder import DECODING, ENCODING, VaeDecoder, VaeEncoder
from latentsmith.families.base import Family
from latentsmith.precompute.job import CacheJob
from latentsmith.preflight.summary import MemoryForecast
from latentsmith.sampling.generation import FALLBACK_TILE
from latentsmith.training.config.settings import RunSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.memory.activations import forward_peak
from latentsmith.training.memory.plan import BatchShape, MemoryPlan, plan_memory
from latentsmith.training.preview_model import PreviewPlan, pass_pixels
from latentsmith.training.targets import Targets
from latentsmith.weights.memory_plan import EXACT, USABLE, MemoryOptions, ParameterCounts, fit, measure_budget

HEAP_GROWTH = 1.5  # Of activations on a CPU, when freed memory is kept for reuse.
RESOLUTIONS = (1024, 768, 512, 384, 256)


@dataclass(frozen=True)
class MemoryEstimator:
    """The memory of a run under some settings. `previews` are sizes, and `encodes` the kinds of entry to encode."""

    family: Family
    job: CacheJob
    settings: RunSettings
    dist: DistributedContext
    targets: Targets
    batch: BatchShape
    previews: Sequence[tuple[int, int]]
    encodes: frozenset[str]
    preview_model: Family | None = None

    @property
    def placement(self) -> Placement:
        return Placement(self.dist.device, DTYPES[self.settings.memory.dtype or "float32"])

    @cached_property
    def plan(self) -> MemoryPlan:
        memory, optimizer = self.settings.memory, self.settings.optimizer
        return plan_memory(self.family, memory, optimizer, self.placement, self.targets, self.batch, self.dist)

    @cached_property
    def text(self) -> tuple[Placement, float, float]:
        """How the text encoder is held while it fills the store, and its bytes on the device and on the host."""
        settings, counts = self.settings.memory, ParameterCounts.of(self.family.text.meta_models().values())
        options = MemoryOptions(settings.quantize_text, settings.offload_text, settings.memory)
        work = replace(self.job.captions, dtype=self.placement.dtype).quantized_to_fit(options, self.dist.device)
        budget = measure_budget(self.dist.device, settings.memory).less(work.working_bytes)
        chosen = fit(counts, self.placement, work.memory_options, budget, EXACT)
        device, host = counts.needs(chosen)
        return chosen, device + work.working_bytes, host

    @cached_property
    def stages(self) -> dict[str, float]:
        plan, reduction, stages = self.plan, self.family.autoencoder.reduction, {}
        if "latents" in self.encodes:
            _, height, width = max(self.batch.shapes, key=math.prod)
            stages["pictures"] = self._vae("encoder", (width * reduction, height * reduction))
        if "text" in self.encodes:
            stages["captions"] = self.text[1]
        growth = HEAP_GROWTH if plan.is_roomy and self.dist.device.type == "cpu" else 1
        stages["training"] = plan.held + growth * (plan.needed - plan.held)
        if self.previews:
            stages["previews"] = plan.held + self._vae("decoder", max(self.previews, key=math.prod))
        if self.previews and (other := self.preview_model):
            drawing = PreviewPlan.of(other, plan, pass_pixels(other, self.previews, self.batch.shapes))
            stages["previews"] = max(stages["previews"], plan.held + drawing.needed)
        return stages

    @property
    def fits(self) -> bool:
        host = measure_budget(self.dist.device).host
        return max(self.stages.values()) <= self.plan.room and self._offloaded <= host

    @property
    def _offloaded(self) -> float:
        return max(self.plan.on_host, self.text[2] if "text" in self.encodes else 0)

    def _vae(self, half: str, size: tuple[int, int]) -> float:
        """For one image. A batch of several is halved until it fits."""
        vae, dtype = self.family.autoencoder, self.placement.dtype
        kind, other = (VaeEncoder, DECODING) if half == "encoder" else (VaeDecoder, ENCODING)
        network = kind(nn.Module.to(vae.empty(without=other), "meta", dtype), vae)
        width, height = (min(side, self.settings.memory.vae_tile or side) for side in size)
        latents = (vae.channels, height // vae.reduction, width // vae.reduction)
        shape = (3 + vae.has_alpha, height, width) if half == "encoder" else latents
        weights = sum(parameter.nbytes for parameter in network.parameters())
        return weights + forward_peak(lambda: network(torch.empty(1, *shape, device="meta", dtype=dtype)))

    def summary(self) -> MemoryForecast:
        """The planner leaves a share to fragmentation and work space, and measures its budget with Python in memory."""
        own = psutil.Process().memory_info().rss if self.dist.device.type != "cuda" else 0
        stages = {name: round(own + size / USABLE) for name, size in self.stages.items()}
        text = self.plan.text or (self.text[0] if "text" in self.encodes else None)
        settings = {"dtype": dtype_name(self.placement.dtype)} | self.plan.summary()
        del settings["predicted_bytes"]
        return MemoryForecast(
            device=str(self.dist.device),
            peak=max(stages.values()),
            room=round(own + self.plan.room / USABLE),
            fits=self.fits,
            stages=stages,
            offloaded=round(self._offloaded),
            settings=settings | ({"quantize_text": text.quantize, "offload_text": text.offload} if text else {}),
            suggested={} if self.fits else self._suggest(),
        )

    def _suggest(self) -> dict[str, Any]:
        """Add savings until it fits, and then take back each that turns out not to be needed."""
        changes: list[dict[str, Any]] = []
        for change in self._savings():
            changes = [each for each in changes if each.keys() != change.keys()] + [change]
            if self._changed(changes).fits:
                break
        else:
            return {}
        for change in changes[-2::-1]:
            if self._changed(fewer := [each for each in changes if each is not change]).fits:
                changes = fewer
        chosen = self._changed(changes)
        freed = {"gradient_checkpointing": True} | chosen.plan.summary()
        freed |= {"quantize_text": chosen.text[0].quantize, "offload_text": chosen.text[0].offload}
        return {key: freed[key] if value is None else value for each in changes for key, value in each.items()}

    def _savings(self) -> Iterator[dict[str, Any]]:
        """Those that cost the result least come first. None hands a setting back to the planner."""
        settings = self.settings.flat
        if settings.gradient_checkpointing is False:
            yield {"gradient_checkpointing": None}
        if self.batch.samples > 1:
            yield {"batch_size": 1, "accumulate": settings.accumulate * settings.batch_size}
        if not settings.vae_tile:
            yield {"vae_tile": FALLBACK_TILE}
        if settings.dtype == "float32":
            yield {"dtype": "bfloat16"}
        for name in ("offload", "offload_text", "quantize", "quantize_text"):
            if getattr(settings, name) is not None:
                yield {name: None}
        if settings.no_text:
            yield {"no_text": False}
        if settings.full and settings.ema:
            yield {"ema": 0}
        if settings.full and settings.optimizer != "adamw8bit" and self.dist.device.type != "mps":
            yield {"optimizer": "adamw8bit"}
        yield from ({"resolution": side} for side in RESOLUTIONS if side < self.job.images.resolution)

    def _changed(self, changes: Sequence[Mapping[str, Any]]) -> "MemoryEstimator":
        update = {key: value for each in changes for key, value in each.items()}
        scale = update.pop("resolution", self.job.images.resolution) / self.job.images.resolution
        settings, cell = self.settings.updated(**update), self.family.packing
        channels, *sides = self.batch.shapes[0]
        target = (channels, *(max(round(side * scale / cell), 1) * cell for side in sides))
        samples = min(self.batch.samples, settings.data.batch_size)
        shapes = [target, *self.batch.shapes[1:]]
        batch = self.batch._replace(samples=samples, shapes=shapes, accumulate=settings.data.accumulate)
        shrink = 1 if any(table.size for table in settings.previews.previews) else scale
        previews = [(round(width * shrink), round(height * shrink)) for width, height in self.previews]
        # Most changes make what the store holds of no use.
        encodes = frozenset({"latents"} if settings.memory.no_text else {"latents", "text"})
        return replace(self, settings=settings, batch=batch, previews=previews, encodes=encodes)
