"""A causal language model, read at some of its layers. Nothing above the last of them is loaded."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from latentsmith.encoders.base import Conditioning, TextEncoder
from latentsmith.errors import LatentsmithError
from latentsmith.quiet import quietly

# Cosmos's ways to combine layers, by how many are averaged before joining. Each layer is standardised first.
POOLINGS = {"full_concat": 1, "mean_pooling": 10**6, "pool_every_n_layers_and_concat": 5}
WRAPPERS = r"(language_model\.model\.|model\.language_model\.|language_model\.|model\.)?"
NOT_TEXT = r"(model\.|language_model\.)?(lm_head|visual|vision_tower|multi_modal_projector)\."


def whole_config(config: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    with quietly():
        return AutoConfig.for_model(**deepcopy(config))  # It may keep, and change, the dicts inside.


def text_config(config: dict[str, Any]) -> Any:
    """The language model's own settings, where the checkpoint also has a vision encoder."""
    return whole_config(config).get_text_config()


@dataclass(frozen=True)
class PromptConfig:
    """How a model reads a prompt. Layer k is the output of the first k layers; only the very last is normed."""

    template: str
    length: int
    layers: tuple[int, ...]
    padding: Literal["left", "right"] = "right"
    masked: bool = True
    pooling: str | None = None
    removes: str = ""  # Text that is taken out of prompts.

    def render(self, caption: str) -> str:
        return self.template.format(prompt=caption.replace(self.removes, ""))

    @property
    def adds_special_tokens(self) -> bool:
        return self.template == "{prompt}"  # A chat template spells out its own.

    @property
    def groups(self) -> list[tuple[int, ...]]:
        """The layers that are averaged into each slice of the result's features."""
        size = POOLINGS[self.pooling] if self.pooling else 1
        return [self.layers[start : start + size] for start in range(0, len(self.layers), size)]

    @property
    def depth(self) -> int:
        return max(*self.layers, 1)

    def cut_config(self, config: dict[str, Any], spare: int = 0) -> Any:
        """The whole checkpoint's settings, with its language model no deeper than is read, plus `spare` layers."""
        whole = whole_config(config)
        settings = whole.get_text_config()
        if self.depth > settings.num_hidden_layers:
            raise ValueError(f"layer {self.depth} is read, but there are {settings.num_hidden_layers} layers")
        settings.num_hidden_layers = min(self.depth + spare, settings.num_hidden_layers)
        if vars(settings).get("layer_types"):
            settings.layer_types = settings.layer_types[: settings.num_hidden_layers]
        return whole

    def build_network(self, config: dict[str, Any]) -> nn.Module:
        from transformers import AutoModel

        # The values of masked rows depend on the attention backend, so it is pinned.
        network: nn.Module = AutoModel.from_config(
            self.cut_config(config).get_text_config(), attn_implementation="sdpa"
        )
        if not self._reads_top(config):
            network.norm = nn.Identity()  # It would otherwise fall on what has become the last layer.
        return network

    def _reads_top(self, config: dict[str, Any]) -> bool:
        return bool(max(self.layers) == config.get("text_config", config).get("num_hidden_layers"))

    def rename(self, key: str, config: dict[str, Any]) -> str | None:
        name = re.sub(f"^{WRAPPERS}", "", key)
        layer = re.match(r"layers\.(\d+)\.", name)
        is_above = int(layer[1]) >= self.depth if layer else name == "norm.weight" and not self._reads_top(config)
        return None if is_above or re.match(NOT_TEXT, key) else name

    def combine(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        def read(layer: int) -> torch.Tensor:
            state = states[layer]
            if not self.pooling:
                return state
            return (state - state.mean(-1, keepdim=True)) / (state.std(-1, keepdim=True) + 1e-8)  # Unbiased, as Cosmos.

        return torch.cat([read(g[0]) if len(g) == 1 else torch.stack([*map(read, g)]).mean(0) for g in self.groups], -1)


def opening_tokens(tokenizer: Any, prompt_config: PromptConfig) -> list[int]:
    return list(tokenizer(prompt_config.template.partition("{prompt}")[0], add_special_tokens=False)["input_ids"])


class LanguageModelEncoder(TextEncoder):
    def __init__(self, network: nn.Module, tokenizer: Any, prompt_config: PromptConfig) -> None:
        super().__init__(network, tokenizer, prompt_config.length)
        self.prompt_config, tokenizer.padding_side = prompt_config, prompt_config.padding
        if (opening := len(opening_tokens(tokenizer, prompt_config))) >= prompt_config.length:
            raise LatentsmithError(
                f"A length of {prompt_config.length} leaves no room after the template's {opening} tokens."
            )

    def tokenize(self, captions: Sequence[str]) -> dict[str, torch.Tensor]:
        texts = [self.prompt_config.render(caption) for caption in captions]
        tokens = self._padded(texts, add_special_tokens=self.prompt_config.adds_special_tokens)
        return {"ids": tokens["input_ids"]} | ({"mask": tokens["attention_mask"]} if self.prompt_config.masked else {})

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> Conditioning:
        output = self.network(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        return {"hidden": self.prompt_config.combine(output.hidden_states)}
