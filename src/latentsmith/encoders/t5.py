"""T5's encoder, unmasked as FLUX.1 runs it. It is bidirectional, so the padded length changes every row."""

from typing import Any

import torch
from torch import nn

from latentsmith.encoders.base import Conditioning, TextEncoder


def build_network(config: dict[str, Any]) -> nn.Module:
    from transformers import T5Config, T5EncoderModel

    network: nn.Module = T5EncoderModel(T5Config(**config))
    del network.shared  # Another name for the encoder's embeddings.
    return network


def rename(key: str) -> str | None:
    if key.startswith(("decoder.", "lm_head.")):
        return None
    return "encoder.embed_tokens.weight" if key == "shared.weight" else key


class T5Encoder(TextEncoder):
    def forward(self, ids: torch.Tensor) -> Conditioning:
        return {"hidden": self.network(input_ids=ids).last_hidden_state}
