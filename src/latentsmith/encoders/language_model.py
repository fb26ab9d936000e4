"""A causal language model, read at some of its layers. Nothing above the last of them is loaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from latentsmith.encoders.base import Conditioning, TextEncoder


@dataclass(frozen=True)
class Reading:
    """How a model reads a prompt. Layer k is the output of the first k layers, before any final norm."""

    template: str
    length: int
    layers: tuple[int, ...]

    def build_network(self, config: dict[str, Any]) -> nn.Module:
        from transformers import AutoConfig, AutoModel

        depth = max(self.layers)
        if depth >= config["num_hidden_layers"]:
            raise ValueError(f"layer {depth} is read, but the model has {config['num_hidden_layers']} layers")
        cut = config | {"num_hidden_layers": depth}
        if cut.get("layer_types"):
            cut["layer_types"] = cut["layer_types"][:depth]
        # The values of masked rows depend on the attention backend, so it is pinned.
        network: nn.Module = AutoModel.from_config(AutoConfig.for_model(**cut), attn_implementation="sdpa")
        network.norm = nn.Identity()  # It would otherwise fall on what has become the last layer.
        return network

    def rename(self, key: str) -> str | None:
        name = key.removeprefix("model.")
        layer = re.match(r"layers\.(\d+)\.", name)
        unused = name.startswith(("lm_head.", "norm.")) or (layer and int(layer[1]) >= max(self.layers))
        return None if unused else name


class LanguageModelEncoder(TextEncoder):
    def __init__(self, network: nn.Module, tokenizer: Any, reading: Reading) -> None:
        super().__init__(network, tokenizer, reading.length)
        self.reading = reading

    def tokenize(self, captions: Sequence[str]) -> dict[str, torch.Tensor]:
        tokens = self._padded([self.reading.template.format(prompt=caption) for caption in captions])
        return {"ids": tokens["input_ids"], "mask": tokens["attention_mask"]}

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Conditioning:
        states = self.network(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        return {"hidden": torch.cat([states.hidden_states[layer] for layer in self.reading.layers], dim=-1)}
