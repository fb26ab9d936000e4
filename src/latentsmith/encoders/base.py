"""What every text encoder offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

Conditioning = dict[str, torch.Tensor]


class TextEncoder(nn.Module, ABC):
    """`forward` takes what `tokenize` gives. Pad positions reach the denoiser, so they are part of the result."""

    def __init__(self, network: nn.Module, tokenizer: Any, length: int) -> None:
        super().__init__()
        self.network, self.tokenizer, self.length = network, tokenizer, length

    @abstractmethod
    def tokenize(self, captions: Sequence[str]) -> dict[str, torch.Tensor]: ...

    def _padded(self, texts: Sequence[str]) -> Any:
        """Pad and cut on the right, whatever the tokenizer's own files say."""
        self.tokenizer.padding_side = self.tokenizer.truncation_side = "right"
        return self.tokenizer(
            list(texts), padding="max_length", truncation=True, max_length=self.length, return_tensors="pt"
        )

    @torch.no_grad()
    def encode(self, captions: Sequence[str]) -> Conditioning:
        device = next(self.parameters()).device
        conditioning: Conditioning = self(**{name: ids.to(device) for name, ids in self.tokenize(captions).items()})
        return conditioning
