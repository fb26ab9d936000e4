"""What a family tells this package about its LoRA files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from torch import nn

from latentsmith.lora.adapter import BIAS, changeable

DENOISER = "denoiser"  # Its role. A text encoder's is its folder.
Sizes = Mapping[str, tuple[int, int]]  # The outputs and inputs of each module that a file adapts, by the file's names.
Suggest = Callable[[Sizes, Mapping[str, str]], str]


class OriginalName(NamedTuple):
    """Other programs' name for a module. Modules that share one are stacked there in `order`."""

    name: str
    order: int = 0
    swaps_halves: bool = False  # Of its outputs.


class Layer(NamedTuple):
    """One of other programs' layers, as the modules that make it up."""

    paths: tuple[str, ...]
    swaps_halves: bool = False


class LoraFormat(NamedTuple):
    """How a LoRA file names its tensors. `prefixes` are by role.

    kohya's style is underscores and an alpha, and the others are dotted, with no alpha.
    """

    prefixes: Mapping[str, str]
    style: Literal["kohya", "down and up", "A and B"]
    has_original_names: bool  # For the denoiser's modules, in place of diffusers'.


class LoraFormats(NamedTuple):
    """A family's formats. `portable` is one that ComfyUI and diffusers both load. The others may be missing.

    `fused` is for a layer that cannot be taken apart, where `comfy` would not do.
    """

    portable: LoraFormat
    comfy: LoraFormat | None = None
    kohya: LoraFormat | None = None
    fused: LoraFormat | None = None


@dataclass(frozen=True)
class KeyMap:
    """A model's modules, and their names in LoRA files.

    `builders` make each whole network without weights, by role, with the layers that are never loaded.
    `name_modules` gives other programs' names for all the denoiser's modules. `suggest` is a sentence on what a file
    that does not fit was made for, from its denoiser's part and its metadata.
    """

    prefix: str  # The denoiser's folder in diffusers.
    lora_formats: LoraFormats
    builders: Mapping[str, Callable[[], nn.Module]]
    name_modules: Callable[[list[str]], dict[str, OriginalName]]
    suggest: Suggest | None = None
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Layers that some files have in place of several.
    _shapes: dict[str, dict[str, tuple[int, ...]]] = field(default_factory=dict, init=False)

    def shapes(self, role: str) -> dict[str, tuple[int, ...]]:
        """Of the weight of each module that can be adapted, and of its bias."""
        if role not in self._shapes:
            self._shapes[role] = changeable(self.builders[role]()) if role in self.builders else {}
        return self._shapes[role]

    @cached_property
    def original(self) -> dict[str, OriginalName]:
        """Some norms' weights are called `scale` there, which is no part of the module's name."""
        shapes = self.shapes(DENOISER)
        named = self.name_modules([path for path in shapes if not path.endswith(BIAS)])
        return {
            path + ending: original._replace(name=original.name.removesuffix(".scale") + ending)
            for path, original in named.items()
            for ending in ("", BIAS)
            if path + ending in shapes
        }

    def original_name(self, path: str) -> str | None:
        """Other programs' name for a module of the denoiser."""
        return self.original[path].name if path in self.original else None

    @cached_property
    def stacks(self) -> dict[str, list[str]]:
        """The denoiser's modules that make up each of other programs', in order."""
        stacks: dict[str, list[str]] = {}
        for path in sorted(self.original, key=lambda path: self.original[path].order):
            stacks.setdefault(self.original[path].name, []).append(path)
        return stacks

    def layers(self, role: str, paths: Iterable[str]) -> list[Layer]:
        """Other programs' layers that hold these modules, each once."""

        def layer(path: str) -> Layer:
            original = self.original.get(path) if role == DENOISER else None
            return Layer(tuple(self.stacks[original.name]), original.swaps_halves) if original else Layer((path,))

        return list(dict.fromkeys(map(layer, paths)))
