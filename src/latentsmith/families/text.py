"""A model's text side, described without weights: one tower for each of its text encoders."""

import math
import re
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

from latentsmith.encoders import t5
from latentsmith.encoders.base import JoinedEncoder, TextEncoder
from latentsmith.encoders.clip import ClipEncoder, ClipReading
from latentsmith.encoders.language_model import WRAPPERS, LanguageModelEncoder, Reading, opening_tokens
from latentsmith.encoders.left_padded import LeftPaddedEncoder, real_tokens
from latentsmith.runtime.devices import Placement
from latentsmith.weights.component import Component, tokenizer_folder
from latentsmith.weights.loading import build_empty, fill, load_tokenizer

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Tower(ABC):
    files: Component
    can_be_compact: ClassVar[bool] = True  # Whether it can be quantized or offloaded as it loads.

    @property
    def tokenizer_files(self) -> Component:
        return self.files.tokenizer or Component(self.files.repository, tokenizer_folder(self.files.folder))

    @property
    @abstractmethod
    def shapes(self) -> Shapes:
        """Of one caption's conditioning."""

    @abstractmethod
    def _build(self) -> nn.Module: ...

    @abstractmethod
    def rename(self, key: str) -> str | None: ...

    @abstractmethod
    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder: ...

    def recipe(self) -> dict[str, Any]:
        return {
            "encoder": self.files.identity(lambda key: self.rename(key) is not None),
            "tokenizer": self.tokenizer_files.tokenizer_identity(),
            "shapes": self.shapes,
        }

    def module_of(self, path: str) -> str:
        """The whole network's path for a module on disk."""
        return path

    def whole(self) -> nn.Module:
        """Without weights, and with the layers that are never loaded, which a LoRA may adapt all the same."""
        return self.empty()

    def empty(self) -> nn.Module:
        return build_empty(self.files, self._build)

    def around(self, network: nn.Module) -> TextEncoder:
        """The encoder of a network that got its weights some other way, or has none and only tokenizes."""
        return self._wrap(network, load_tokenizer(self.tokenizer_files))

    def load(self, placement: Placement) -> TextEncoder:
        tokenizer = load_tokenizer(self.tokenizer_files)
        return self._wrap(fill(self.empty(), self.files, placement, self.rename), tokenizer)

    def stored_values(self, captions: Sequence[str]) -> float:
        """How many numbers the store keeps for a caption like these."""
        return sum(map(math.prod, self.shapes.values()))


@dataclass(frozen=True)
class ClipTower(Tower):
    reading: ClipReading

    @property
    def length(self) -> int:
        return int(self.files.config.get("max_position_embeddings", 77))

    @property
    def shapes(self) -> Shapes:
        width = self.files.config.get("hidden_size", 512)
        pooled = self.files.config.get("projection_dim", 512) if self.reading.pooled == "projected" else width
        shapes: Shapes = {"hidden": (self.length, width), "pooled": (pooled,)}
        return {name: shape for name, shape in shapes.items() if getattr(self.reading, name)}

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | asdict(self.reading)

    def _build(self) -> nn.Module:
        return self.reading.build_network(self.files.config)

    def rename(self, key: str) -> str | None:
        return self.reading.rename(key, self.files.config)

    def module_of(self, path: str) -> str:
        return path if self.reading.pooled == "projected" else path.removeprefix("text_model.")

    def whole(self) -> nn.Module:
        return replace(self, reading=replace(self.reading, hidden="last")).empty()

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        return ClipEncoder(network, tokenizer, self.length, self.reading)


@dataclass(frozen=True)
class T5Tower(Tower):
    length: int

    @property
    def shapes(self) -> Shapes:
        return {"hidden": (self.length, self.files.config["d_model"])}

    def _build(self) -> nn.Module:
        return t5.build_network(self.files.config)

    def rename(self, key: str) -> str | None:
        return t5.rename(key)

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        return t5.T5Encoder(network, tokenizer, self.length)


@dataclass(frozen=True)
class LanguageTower(Tower):
    reading: Reading

    @property
    def width(self) -> int:
        return int(self.files.config.get("text_config", self.files.config)["hidden_size"])

    @property
    def shapes(self) -> Shapes:
        return {"hidden": (self.reading.length, self.width * len(self.reading.groups))}

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | asdict(self.reading)

    def stored_values(self, captions: Sequence[str]) -> float:
        if self.reading.padding == "right" or not captions:
            return super().stored_values(captions)
        tokenizer = load_tokenizer(self.tokenizer_files)
        rows = statistics.mean(map(len, real_tokens(tokenizer, self.reading, captions)))
        return (rows - len(opening_tokens(tokenizer, self.reading))) * self.shapes["hidden"][1]

    def _build(self) -> nn.Module:
        return self.reading.build_network(self.files.config)

    def rename(self, key: str) -> str | None:
        return self.reading.rename(key, self.files.config)

    def module_of(self, path: str) -> str:
        return re.sub(f"^{WRAPPERS}", "", path)

    def whole(self) -> nn.Module:
        depth = self.files.config.get("text_config", self.files.config)["num_hidden_layers"]
        return replace(self, reading=replace(self.reading, layers=(depth,))).empty()

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        kind = LeftPaddedEncoder if self.reading.padding == "left" else LanguageModelEncoder
        return kind(network, tokenizer, self.reading)


@dataclass(frozen=True)
class TextModel:
    towers: Sequence[Tower]
    half_dtype: torch.dtype  # The default on a GPU, for the whole model.

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for name, shape in (item for tower in self.towers for item in tower.shapes.items()):
            shapes[name] = (*shape[:-1], shape[-1] + shapes.get(name, (0,))[-1])
        return shapes

    @property
    def shares_rows(self) -> bool:
        return any(isinstance(tower, LanguageTower) and tower.reading.padding == "left" for tower in self.towers)

    def recipe(self) -> dict[str, Any]:
        """All that decides a caption's conditioning, but for the dtype."""
        return {"towers": [tower.recipe() for tower in self.towers]}

    def stored_values(self, captions: Sequence[str]) -> float:
        return sum(tower.stored_values(captions) for tower in self.towers)

    def empty_networks(self) -> dict[str, nn.Module]:
        return {tower.files.folder: tower.empty() for tower in self.towers}

    def load(self, placement: Placement) -> JoinedEncoder:
        return JoinedEncoder({tower.files.folder or "text_encoder": tower.load(placement) for tower in self.towers})
