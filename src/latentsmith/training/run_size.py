"""How much a run will write, from its settings and the shapes of its networks."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from latentsmith.compute.devices import DTYPES
from latentsmith.families.base import Family
from latentsmith.lora.formats import to_state_dict
from latentsmith.lora.keys import DENOISER
from latentsmith.models.writer import documents, networks
from latentsmith.precompute.manifest import Manifest
from latentsmith.reports.gallery import MAX_IMAGES, THUMBNAIL_SIDE, uri_bytes
from latentsmith.reports.run import MAX_PREVIEW_STEPS, PREVIEW_SIDE
from latentsmith.training.checkpoints import kept_states
from latentsmith.training.config.settings import OptimizerSettings, RunSettings
from latentsmith.training.optimizers import ParameterGroup, make_optimizer
from latentsmith.training.targets import Targets

HEADER_BYTES = 70  # For each tensor of a safetensors file, besides its name.
PNG_BYTES = 1.7  # For each pixel of a photograph.
METRICS_BYTES = 324  # For each step, in metrics.jsonl and events.jsonl.
MANIFEST_BYTES = 130  # For each row, compressed.
FIXED_BYTES = 34_000  # The settings, other events, the manifest's footer, and the report's text and charts.
PROBE_VALUES, PROBE_ROWS = 2**18, 16


class RunSize(NamedTuple):
    """Bytes in the finished folder, and the `spare` for a new file while it stands beside the one it replaces."""

    final: int
    spare: int


class _Trained(NamedTuple):
    name: str
    values: int
    starts_at_zero: bool = False


def predict_run(
    family: Family, settings: RunSettings, targets: Targets, manifest: Manifest, previews: Sequence[tuple[int, int]]
) -> RunSize:
    """`previews` are the sizes of one round of them."""
    output, width = settings.output, DTYPES[settings.output.save_dtype or "float32"].itemsize
    network, saves = family.meta_denoiser(), math.ceil(settings.optimizer.steps / output.save_every)
    best = bool(output.validate_every or output.score)  # The recommended checkpoint is spared.
    states = min(saves, kept_states(output, settings.adapter.full) + best)
    if settings.adapter.full:
        trained = [_Trained(name, parameter.numel()) for name, parameter in network.named_parameters()]
        weights = _model_bytes(family, width, trained)
    else:
        sizes = [_adapter_size(family, width, *each) for each in {DENOISER: targets, **targets.text}.items()]
        trained, one = [each for own, _ in sizes for each in own], sum(size for _, size in sizes)
        weights = one * (1 + min(saves, (output.keep_loras or saves) + best))
    state = sum(_state_bytes(settings.optimizer, trained))
    final = weights + state * states + _small_files(settings, manifest, previews)
    third = state * (saves > states)  # It is gone before a whole model is written.
    return RunSize(round(final), round(max(third - weights, 0) if settings.adapter.full else third + one))


def _adapter_size(family: Family, width: int, role: str, targets: Targets) -> tuple[list[_Trained], float]:
    """A file may stack several layers' factors with zeros between, so one is laid out, at rank 1, and scaled."""
    network = family.meta_denoiser() if role == DENOISER else family.text.clips[role].meta_model()
    shapes, keys = targets.shapes(network), family.lora_keys
    least = {path: min(rank, 1) for path, rank in targets.ranks.items()}  # A LoKr of whole matrices has none.
    narrow = targets._replace(ranks=least).initial(network, torch.Generator())
    tensors = [tensor for each in narrow.values() for tensor in each.state_dict("").values()]
    trained = [_Trained(name, shapes[name].numel(), not each.any()) for name, each in zip(shapes, tensors, strict=True)]
    growth = sum(each.values for each in trained) / sum(map(torch.numel, tensors))
    file = to_state_dict({role: narrow}, keys.lora_formats.portable, keys)
    return trained, sum(
        HEADER_BYTES + len(name) + t.numel() * (growth * width if t.ndim else 4) for name, t in file.items()
    )


def _model_bytes(family: Family, width: int, trained: Sequence[_Trained]) -> float:
    parts = networks(family)
    copied = sum(part.size() for folder, part in parts.items() if folder != family.denoiser_folder)
    small = sum(map(len, documents(family, parts, None, with_fallback=True).values()))
    return copied + small + sum(HEADER_BYTES + len(each.name) + each.values * width for each in trained)


def _state_bytes(settings: OptimizerSettings, trained: Sequence[_Trained]) -> list[float]:
    """Each optimizer has rules of its own for what it keeps, so it takes one step on a small parameter."""

    @cache
    def probe(count: int, starts_at_zero: bool) -> dict[str, int]:
        rows = math.gcd(count, PROBE_ROWS)  # A matrix, for which Adafactor keeps far less than for a vector.
        parameter = nn.Parameter(torch.full((rows, count // rows), float(not starts_at_zero)))
        parameter.grad = torch.ones_like(parameter)
        optimizer = make_optimizer([ParameterGroup({"": parameter}, 1)], settings)
        optimizer.step()
        kept = {"weights": parameter} | ({"average": parameter} if settings.ema else {}) | optimizer.state[parameter]
        return {kind: value.nbytes for kind, value in kept.items() if isinstance(value, torch.Tensor)}

    return [
        HEADER_BYTES + len(f"{kind}/{name}") + size * max(count / PROBE_VALUES, 1)
        for name, count, starts_at_zero in trained
        for kind, size in probe(min(count, PROBE_VALUES), starts_at_zero).items()
    ]


def _small_files(settings: RunSettings, manifest: Manifest, previews: Sequence[tuple[int, int]]) -> float:
    steps, every, saved = settings.optimizer.steps, settings.previews.preview_every, settings.output.save_every
    between = (steps - 1) // every + (steps - 1) // saved - (steps - 1) // math.lcm(every, saved) if every else 0
    rounds = 2 + between if every else 0  # With the first step and the last.
    images = sum(
        rounds * PNG_BYTES * math.prod(size) + min(rounds, MAX_PREVIEW_STEPS) * uri_bytes(size, PREVIEW_SIDE)
        for size in previews
    )
    shown = {
        row.name: (row.width, row.height) for row in map(manifest.__getitem__, range(min(len(manifest), MAX_IMAGES)))
    }
    cards = sum(uri_bytes(size, THUMBNAIL_SIDE) for size in shown.values())
    return FIXED_BYTES + images + cards + METRICS_BYTES * steps + MANIFEST_BYTES * len(manifest)
