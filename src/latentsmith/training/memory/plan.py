"""Fitting a run to its device: which blocks to checkpoint, and whether to quantize or offload."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from pyarrow import compute
from rich.filesize import decimal
from torch import nn

from latentsmith.compute.attention import attention_for
from latentsmith.compute.devices import Placement
from latentsmith.encoders.base import Conditioning, TextEncoder
from latentsmith.encoders.clip import ClipEncoder
from latentsmith.families.base import Denoiser, Family, with_references
from latentsmith.lora.low_rank import LoraFactors
from latentsmith.store.entries import content_key
from latentsmith.training.batches import SampleOrder
from latentsmith.training.config.settings import DataSettings, MemorySettings, OptimizerSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.memory.activations import Activations, count_activations
from latentsmith.training.optimizers import STATE_BYTES
from latentsmith.training.targets import Targets
from latentsmith.training.text_encoders import IDS, WithTextEncoders
from latentsmith.weights.compilation import CompilePlan, plan_compile
from latentsmith.weights.loader import LOADING
from latentsmith.weights.memory_plan import (
    EXACT,
    FAST,
    MemoryOptions,
    ParameterCounts,
    describe,
    fit,
    measure_budget,
    refuse_hopeless,
)

FLOAT = torch.float32.itemsize
AUTOCAST_GROWTH = 1.26  # CUDA's autocast keeps the tensors around norms in float32. SDXL's grow the most.
# Compiling saves moving about 8 bytes for each that a step's blocks keep, and takes about a minute. On a card that
# moves 500 GB a second, it is repaid once the steps have kept this many: 250 steps of klein-4B at 1024 px.
COMPILING_REPAID = 60 * 500e9 / 8
LONGEST_CAPTIONS = 64  # By their bytes. The one of the most tokens is sought among these.
_COUNTED: dict[str, Activations] = {}


class BatchShape(NamedTuple):
    """A batch: how many samples, and the latent shapes of the target and then of each reference."""

    samples: int
    shapes: list[tuple[int, ...]]
    accumulate: int = 1  # Such batches in a step.
    captions: tuple[str, ...] = ()  # The dataset's longest, for a model whose text varies in length.

    @classmethod
    def heaviest(cls, order: SampleOrder, settings: DataSettings) -> "BatchShape":
        """Only samples of one shape share a batch, so a small dataset may fill none."""
        manifest = order.manifest
        _, first, group = np.unique(manifest.column("shapes"), return_index=True, return_inverse=True)
        samples = np.minimum(np.bincount(group, order.repeats), settings.batch_size)
        if any(each.is_regularisation for each in settings.all_datasets):  # The fewer are repeated to match.
            samples[:] = settings.batch_size
        chosen = (samples * manifest.column("pixels")[first]).argmax()
        view = manifest[int(first[chosen])].views[0]
        texts = compute.struct_field(compute.list_flatten(manifest.table["captions"]), "text")
        longest = texts.take(compute.top_k_unstable(compute.binary_length(texts), LONGEST_CAPTIONS))
        return cls(
            int(samples[chosen]),
            [tuple(e.parts[0].shape) for e in (view.latents, *view.references)],
            settings.accumulate,
            tuple(longest.to_pylist()),
        )


@dataclass(frozen=True)
class MemoryPlan:
    """`text` is set if the text encoder stays loaded.

    `needed` and `room` are bytes on the device, and `held` is the part that is still needed between steps.
    """

    denoiser: Placement
    text: Placement | None
    checkpointed: list[str]
    blocks: int
    needed: float
    held: float
    on_host: float  # Offloaded, if the device has memory of its own.
    room: float
    is_roomy: bool  # Whether there is memory to waste.
    parallel: str | None = None
    autocasts: bool = False
    compiles_inference: bool = False  # Previews and validation seldom repay code of their own.
    compiling: CompilePlan = CompilePlan()  # noqa: RUF009
    splits_batches: bool = False  # Into passes of one sample each, which gives the same gradients.
    quantizes_badly: bool = False

    def on(self, device: torch.device) -> "MemoryPlan":
        return replace(
            self, denoiser=replace(self.denoiser, device=device), text=self.text and replace(self.text, device=device)
        )

    def refuse_hopeless(self) -> None:
        advice = "Lower --batch-size or --resolution, or leave checkpointing and quantization to latentsmith."
        refuse_hopeless("The leanest way to train with these settings", self.needed, self.room, advice)

    def summary(self) -> dict[str, Any]:
        return {
            "predicted_bytes": round(self.needed),
            "checkpointed_blocks": len(self.checkpointed),
            "blocks": self.blocks,
            "quantize": self.denoiser.quantize,
            "offload": self.denoiser.offload,
            "w8a8": self.denoiser.w8a8,
            "compiled": self.compiling.is_on,
        }

    def __str__(self) -> str:
        choices = [f"gradient checkpointing of {len(self.checkpointed)} of {self.blocks} blocks"] * bool(
            self.checkpointed
        )
        held = {"denoiser": self.denoiser, "text encoder": self.text}
        choices += [f"the {name} {words}" for name, each in held.items() if each and (words := describe(each))]
        choices += ["one sample in each pass"] * self.splits_batches
        verdict = "" if self.needed <= self.room else " That may not fit: try a lower --batch-size or --resolution."
        if self.quantizes_badly and self.denoiser.quantize != "none":
            verdict += " Others report that quantization harms this model."
        return (
            f"Memory: about {decimal(round(self.needed))} of {decimal(round(self.room))}, with "
            f"{'; '.join(choices) or 'no checkpointing, quantization or offloading'}.{verdict}"
        )


def plan_memory(
    family: Family,
    settings: MemorySettings,
    optimizer: OptimizerSettings,
    placement: Placement,
    targets: Targets,
    load: BatchShape,
    dist: DistributedContext,
    within: float = math.inf,
) -> MemoryPlan:
    """Gradient checkpointing costs only time, so it is used to the full before anything is quantized or offloaded.

    `within` is fewer bytes than a plan that ran out of memory. If nothing else meets it, batches are split.
    """
    # Only whole float32 weights need autocast. Adapters and FSDP cast for themselves, and keep norms in 16 bits.
    autocasts = (is_full := not targets.ranks) and settings.parallel != "fsdp" and placement.dtype != torch.float32
    network, whole = family.meta_denoiser(), measure_budget(placement.device, settings.memory, dist.local_size)
    whole = whole._replace(device=min(whole.device, within), spent=min(whole.spent, within))
    counts, activations = ParameterCounts.of([network]), _activations(family, placement, targets, load)
    repays = sum(activations.kept.values()) * load.accumulate * optimizer.steps > COMPILING_REPAID
    if autocasts and placement.device.type == "cuda":
        activations = activations.scaled(AUTOCAST_GROWTH)
    memory_options = MemoryOptions(settings.quantize, settings.offload, w8a8=settings.w8a8)
    if memory_options.has_w8a8 and not plan_compile(settings.compile, placement, repays).is_on:
        # Eager 8-bit sums pass through int32 and float32.
        activations = activations._replace(outside=activations.outside + max(activations.kept.values()))
    trained_bytes = FLOAT * (2 + bool(optimizer.ema)) + STATE_BYTES[optimizer.optimizer]  # With gradients and moments.
    adapters = sum(shape.numel() for shape in targets.shapes(network).values())
    clips = {role: spec.meta_model() for role, spec in family.text.clips.items() if targets.text}
    adapters += sum(shape.numel() for role, own in targets.text.items() for shape in own.shapes(clips[role]).values())
    clip_counts = ParameterCounts.of(clips.values())
    if settings.parallel == "fsdp":
        counts, adapters = counts.sharded(dist.size), adapters // dist.size
        clip_counts = clip_counts.sharded(dist.size) if clips else clip_counts
    each_weight = trained_bytes if is_full else 0
    most = [] if settings.gradient_checkpointing is False else list(activations.kept)

    frozen = targets.frozen * placement.dtype.itemsize
    left, text = whole.less(adapters * trained_bytes + frozen).less(*clip_counts.needs(placement)), None
    if settings.parallel == "fsdp" or (is_full and dist.size > 1):
        memory_options = MemoryOptions("none", 0)
    elif is_full:  # Its weights would be in float32 all the same.
        memory_options = replace(memory_options, quantize=memory_options.form or "none")
    order = EXACT if family.quantizes_badly else FAST
    if settings.no_text:  # It gets what is left by the denoiser, as that would be held alone.
        alone = fit(counts, placement, memory_options, left.less(activations.peak(most)), order, each_weight)
        spare = left.less(*counts.needs(alone, each_weight)).less(activations.peak(most))
        encoders = ParameterCounts.of(family.text.meta_models().values())
        text = fit(encoders, placement, MemoryOptions(settings.quantize_text, settings.offload_text), spare, EXACT)
        left = left.less(*encoders.needs(text))
    denoiser = fit(counts, placement, memory_options, left.less(activations.peak(most)), order, each_weight)
    left = left.less(*counts.needs(denoiser, each_weight))
    checkpointed = activations.to_checkpoint(left.spent) if settings.gradient_checkpointing is None else most
    held = whole.device - left.device
    needed = held + activations.peak(checkpointed)
    if needed > within and load.samples > 1:
        singly = load._replace(samples=1, accumulate=load.accumulate * load.samples)
        plan = plan_memory(family, settings, optimizer, placement, targets, singly, dist, within)
        return replace(plan, splits_batches=True)
    return MemoryPlan(
        replace(denoiser, trained=is_full),
        text,
        checkpointed,
        len(activations.kept),
        needed,
        held,
        whole.host - left.host,
        whole.device,
        needed < whole.spent / 2,
        settings.parallel,
        autocasts,
        settings.compile == "on",
        plan_compile(settings.compile, denoiser, repays),
        quantizes_badly=family.quantizes_badly,
    )


def _activations(family: Family, placement: Placement, targets: Targets, load: BatchShape) -> Activations:
    """Counting takes seconds, and `check` asks about many settings that come to the same pass."""
    dtype, attention = placement.dtype, attention_for(placement.device, placement.dtype)
    is_full = not targets.ranks
    adapted = [*targets.ranks] if targets.kind is LoraFactors else targets.shapes(family.meta_denoiser())
    clips = [(family.text.clips[role].meta_model(), own) for role, own in targets.text.items()]
    text_shapes = family.text.shapes_for(load.captions)
    model = family.name, family.denoiser_files.config, text_shapes, repr([own.shapes(m) for m, own in clips])
    key = content_key(*model, is_full, str(dtype), placement.device.type, repr(attention), repr(adapted), load[:2])
    if key in _COUNTED:
        return _COUNTED[key]
    network = _as_adapted(nn.Module.to(family.empty_denoiser(), "meta", dtype).requires_grad_(is_full), targets)
    family.speed_up_training(network)
    latents, *references = (torch.empty(shape, device="meta") for shape in load.shapes)
    height, width = (side * family.autoencoder.reduction for side in latents.shape[1:])
    text = {name: torch.empty(shape, device="meta") for name, shape in text_shapes.items()}
    denoiser, ids = _with_clips(family.denoiser_class(network), family, targets, load.samples)
    sample = with_references(text | family.settings_conditioning((width, height), 1.0, False), references)

    def batched(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(load.samples, *tensor.shape, device="meta")

    conditioning = {name: batched(tensor) for name, tensor in sample.items()} | ids
    is_cuda = placement.device.type == "cuda"
    counted = count_activations(denoiser, batched(latents), conditioning, attention, is_cuda)
    return _COUNTED.setdefault(key, counted)


def _as_adapted(network: nn.Module, targets: Targets) -> nn.Module:
    if targets.ranks and targets.kind is not LoraFactors:  # Some keep tensors as large as a weight.
        with torch.device("meta"):
            start = targets.initial(network)
        with LOADING:
            targets.kind.inject(network, start, 1.0, torch.device("meta"))
    else:
        for path in targets.ranks:
            network.get_parameter(f"{path}.weight").requires_grad_()
    return network


def _with_clips(denoiser: Denoiser, family: Family, targets: Targets, samples: int) -> tuple[Denoiser, Conditioning]:
    """If any is adapted, and the ids that they take. They are never checkpointed, so count as outside all blocks."""
    encoders, ids = dict[str, TextEncoder](), {}
    for role, spec in family.text.clips.items() if targets.text else ():
        network = nn.Module.to(spec.empty(), "meta", denoiser.dtype).requires_grad_(False)
        network = _as_adapted(network, targets.text[role]) if role in targets.text else network
        encoders[role] = ClipEncoder(network, SimpleNamespace(), spec.length, spec.prompt_config, spec.chunks)
        ids[IDS + role] = torch.empty(samples, spec.chunks * spec.length, dtype=torch.long, device="meta")
    return WithTextEncoders(denoiser, encoders) if encoders else denoiser, ids
