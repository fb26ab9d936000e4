"""CLIP's text model, unmasked, read after its final norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from latentsmith.encoders.base import Conditioning, TextEncoder


def build_network(config: dict[str, Any]) -> nn.Module:
    from transformers import CLIPTextConfig, CLIPTextModel

    network: nn.Module = CLIPTextModel(CLIPTextConfig(**config))
    return network


def rename(key: str) -> str | None:
    """Released files have a `text_model` level that the class has lost, and a buffer that it now computes."""
    return None if key.endswith("position_ids") else key.removeprefix("text_model.")


class ClipEncoder(TextEncoder):
    def tokenize(self, captions: Sequence[str]) -> dict[str, torch.Tensor]:
        return {"ids": self._padded(captions)["input_ids"]}

    def forward(self, ids: torch.Tensor) -> Conditioning:
        return {"hidden": self.network(input_ids=ids).last_hidden_state}
