"""Which layers a run adapts, at what ranks, and what they start from."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.families.base import Family
from latentsmith.lora.adapter import Adapter, Scales, Trainable, adaptable
from latentsmith.lora.decomposed import Decomposed
from latentsmith.lora.formats import read_lora
from latentsmith.lora.keys import DENOISER
from latentsmith.lora.low_rank import LoraFactors
from latentsmith.lora.registry import KINDS
from latentsmith.lora.storable import storable
from latentsmith.lora.trained_kinds import LoKrTraining
from latentsmith.models.lora_weights import weight_reader
from latentsmith.sampling.request import parse_loras, point_out_clip_skip
from latentsmith.training.checkpoints import Checkpoint
from latentsmith.training.config.settings import AdapterSettings
from latentsmith.training.continued import Continued, in_checkpoint
from latentsmith.weights.loader import LOADING


class Targets(NamedTuple):
    """The modules that a run adapts, with their ranks, and what some of them start from. With none, it trains all."""

    kind: Trainable
    ranks: dict[str, int]
    start: Adapter
    text: Mapping[str, Any] = {}  # The `Targets` of each CLIP encoder that is adapted, by its role.
    scale: Scales = 1.0
    role: str = DENOISER
    frozen: int = 0  # The values in the training adapter, which is held beside them.

    @classmethod
    def continuing(cls, start: Adapter) -> "Targets":
        return cls(Continued(), {path: each.size.rank for path, each in start.items()}, start)

    @property
    def is_continued(self) -> bool:
        """Whether it trains the tensors of a file as they are, in place of new adapters of its `kind`."""
        return isinstance(self.kind, Continued)

    @property
    def rank(self) -> int | None:
        """That of all its layers which have one. None if they differ, or if none has."""
        ranks = set(self.ranks.values()) - {0}
        return ranks.pop() if len(ranks) == 1 else None

    def alpha(self, settings: AdapterSettings) -> float | None:
        """The one that goes with `rank`. The settings give each layer's scale, whatever its rank."""
        scale = 1.0 if self.is_continued else (settings.alpha or settings.rank) / settings.rank
        return self.rank and self.rank * scale

    @property
    def description(self) -> str:
        """What is trained, such as "a rank 16 LoRA", "a LoRA of ranks 4 to 16" or "a LoKr"."""
        if not self.ranks:
            return "the whole denoiser"
        titles = {each.title for each in self.start.values()} if self.is_continued else {self.kind.title}
        title, ranks = " and a ".join(sorted(titles)), set(self.ranks.values()) - {0}
        if not ranks or (0 in self.ranks.values() and "diff" not in titles):
            return f"a {title}"
        return f"a rank {self.rank} {title}" if self.rank else f"a {title} of {_ranks(ranks)}"

    def initial(self, network: nn.Module, generator: torch.Generator | None = None) -> Adapter:
        """In the network's own order, which decides what each draws from the generator."""
        if self.is_continued:
            return self.start
        return {
            path: self.kind.initial(tuple(module.weight.shape), self.ranks[path], generator)
            for path, module in adaptable(network).items()
            if path in self.ranks
        }

    def inject(self, network: nn.Module, family: Family, generator: torch.Generator, device: torch.device) -> None:
        """Give the network its adapters. A new DoRA starts from the weights in the files, however they are held."""
        new = {path: each for path, each in self.initial(network, generator).items() if path not in self.start}
        read = weight_reader(family, self.role, [(new, 1.0)])
        new |= {path: each.starting_on(read(path)) for path, each in new.items() if isinstance(each, Decomposed)}
        with LOADING:  # While peft builds empty layers, every thread's new parameters go to the meta device.
            self.kind.inject(network, new | self.start, self.scale, device)

    def shapes(self, network: nn.Module) -> dict[str, torch.Size]:
        """Of the tensors that are trained."""
        with torch.device("meta"):
            adapter = self.initial(network)
        return {f"{path}.{end}": t.shape for path, each in adapter.items() for end, t in each.state_dict("").items()}


def _ranks(ranks: Iterable[int]) -> str:
    least, *_, most = sorted([*ranks] * 2)
    return f"rank {least}" if least == most else f"ranks {least} to {most}"


def _kind(settings: AdapterSettings) -> Trainable:
    kind: Trainable = KINDS[settings.adapter]
    if not settings.lokr_factor:
        return kind
    if not isinstance(kind, LoKrTraining):
        raise LatentsmithError("--lokr-factor is only for --adapter lokr. Give that too, or leave it out.")
    return replace(kind, factor=settings.lokr_factor)


def targets_for(
    family: Family, settings: AdapterSettings, role: str, paths: Iterable[str], kept: Mapping[str, int] | None = None
) -> Targets:
    """New adapters for those modules of one network. The modules in `kept` have that rank, whatever the settings."""
    kind, shapes = _kind(settings), family.lora_keys.shapes(role)
    scale = (settings.alpha or settings.rank) / settings.rank

    def has_kernel(path: str) -> bool:  # A 1×1 convolution counts as a linear layer, as it does for kohya.
        return math.prod(shapes[path][2:]) > 1

    ranks = {path: (has_kernel(path) and settings.conv_rank) or settings.rank for path in paths}
    if isinstance(kind, LoKrTraining):  # At a high rank it has whole matrices, and so none.
        with torch.device("meta"):
            ranks = {path: kind.initial(shapes[path], rank).size.rank for path, rank in ranks.items()}
    ranks |= kept or {}
    if not settings.conv_alpha:
        return Targets(kind, ranks, {}, scale=scale, role=role)
    own = {
        path: settings.conv_alpha / (settings.conv_rank or rank or 1)
        for path, rank in ranks.items()
        if has_kernel(path)
    }
    return Targets(kind, ranks, {}, scale=dict.fromkeys(ranks, scale) | own, role=role)


def choose_targets(family: Family, settings: AdapterSettings, checkpoint: Checkpoint | None = None) -> Targets:
    kind = _kind(settings)
    if settings.full:
        return Targets(kind, {}, {})
    if checkpoint:
        text = {role: _resumed(family, settings, checkpoint, role) for role in family.text.clips}
        text = {role: each for role, each in text.items() if each.ranks}
        return _resumed(family, settings, checkpoint, DENOISER)._replace(text=text)
    paths = _chosen_layers(family, settings)
    if not settings.init_lora:
        return targets_for(family, settings, DENOISER, paths)
    [(file, strength)] = parse_loras(settings.init_lora)
    text = {role: Targets.continuing(each) for role, each in _read_start(family, file, strength).items()}
    start = text.pop(DENOISER).start
    others = [each for each in start.values() if each.title != kind.title]
    if others and (kind is not LoraFactors or type(others[0]) in KINDS.values()):
        raise LatentsmithError(f"{file} is a {others[0].title}, and this run trains a {kind.title}. See --adapter.")
    if any(type(each) is not KINDS[settings.adapter] for each in start.values()):
        targets = Targets.continuing(start)._replace(text=text)
        note(
            f"The layers of {file} are trained further as {targets.description}. "
            "So --rank, --alpha, --convolutions, --only-layers and --skip-layers are not used."
        )
        return targets
    own = {path: each.size.rank for path, each in start.items()}
    _note_what_is_kept(file, own, paths, settings)
    return targets_for(family, settings, DENOISER, paths, own)._replace(start=start, text=text)


def _resumed(family: Family, settings: AdapterSettings, checkpoint: Checkpoint, role: str) -> Targets:
    names = {name: name.rpartition("/") for name in checkpoint.shapes}  # The denoiser's have no role before them.
    shapes = {own: checkpoint.shapes[name] for name, (whose, _, own) in names.items() if (whose or DENOISER) == role}
    if ranks := _kind(settings).ranks(shapes):
        return targets_for(family, settings, role, (), ranks)
    return Targets.continuing(in_checkpoint(shapes, family, role))


def _chosen_layers(family: Family, settings: AdapterSettings) -> list[str]:
    keys = family.lora_keys
    has_convolutions = settings.convolutions or settings.conv_rank or settings.conv_alpha
    if has_convolutions and not family.convolution_targets:
        raise LatentsmithError(f"{family.name} has no convolutions to adapt. Leave out --conv-rank and --conv-alpha.")
    pattern = family.lora_targets + (f"|{family.convolution_targets}" if has_convolutions else "")

    def is_named(path: str, words: list[str]) -> bool:
        return any(word in name for word in words for name in (f"{keys.prefix}.{path}", keys.original_name(path) or ""))

    usual = [path for path in adaptable(family.meta_denoiser()) if re.fullmatch(pattern, path)]
    paths = [
        p for p in usual if is_named(p, settings.only_layers or [""]) and not is_named(p, settings.skip_layers or [])
    ]
    if not paths:
        raise LatentsmithError(f"--only-layers and --skip-layers leave no layer to adapt. Names look like {usual[0]}.")
    return paths


def _read_start(family: Family, file: Path, strength: float) -> dict[str, Adapter]:
    """By role: the denoiser's part, and that of each CLIP encoder which the file changes."""
    adapters = read_lora(file, family.text.meta_models() | {DENOISER: family.meta_denoiser()}, family.lora_keys)
    point_out_clip_skip(family, file)
    roles, start = [DENOISER, *filter(adapters.get, family.text.clips)], {}
    if any(each for role, each in adapters.items() if role not in roles):
        note(f"{file} also changes a text encoder that is not CLIP. That is never trained, so that part is left out.")
    for role in roles:
        stacked = [(adapters[role], strength)]
        start[role] = storable(stacked, family.lora_keys, role, weight_reader(family, role, stacked), must_fuse=False)
    return start


def _note_what_is_kept(file: Path, own: dict[str, int], chosen: list[str], settings: AdapterSettings) -> None:
    if set(own.values()) - {settings.rank}:
        new, scale = len(set(chosen) - own.keys()), (settings.alpha or settings.rank) / settings.rank
        use = f"is only for the {new:,} layers that it lacks" if new else "is not used"
        scaled = "" if scale == 1 else f" Every layer is trained at the scale of --alpha over --rank, {scale:g}."
        note(f"{file} has {_ranks(own.values())}, which its layers keep. --rank {settings.rank} {use}.{scaled}")
    if (settings.only_layers or settings.skip_layers) and (outside := own.keys() - set(chosen)):
        note(f"{file} has {len(outside):,} layers that --only-layers or --skip-layers leave out. They are trained too.")
