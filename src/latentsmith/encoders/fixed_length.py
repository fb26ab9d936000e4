"""Text of varying length for a program of fixed shapes: always as many rows, and a mask of those that count."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from latentsmith.encoders.base import TEXT_MASK, Conditioning
from latentsmith.encoders.language_model import LanguageModelEncoder
from latentsmith.encoders.unpadded import PAD_POSITION, UnpaddedEncoder
from latentsmith.errors import LatentsmithError


def rounded_up(mask: torch.Tensor, multiple: int) -> torch.Tensor:
    """A mask of ones and then zeros, (batch, rows), with its ones run on to a multiple or to its end."""
    rows = mask.shape[1]
    whole = functional.pad(mask, (0, -rows % multiple)) if rows % multiple else mask
    return torch.unflatten(whole, 1, (-1, multiple))[..., :1].expand(-1, -1, multiple).flatten(1)[:, :rows]


class FixedLengthEncoder(LanguageModelEncoder):
    """Reads at most `length` tokens. `TEXT_MASK` is 1 for the rows that the unpadded encoder gives, and then 0."""

    def __init__(self, encoder: UnpaddedEncoder, length: int) -> None:
        prompt = encoder.prompt_config
        if prompt.dropped or prompt.keeps_ending or prompt.empty:
            raise LatentsmithError(
                "Text of a fixed length cannot drop rows, keep an ending or replace an empty prompt."
            )
        super().__init__(encoder.network, encoder.tokenizer, replace(prompt, length=length))
        self.multiple = prompt.multiple

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> Conditioning:
        """The rotary table is a constant, of which the mask chooses rows. Positions would have to be looked up."""
        assert mask is not None
        network: Any = self.network
        own = mask.float()

        def padded(_: Any, __: Any, rotation: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            return [own[..., None] * each + (1 - own[..., None]) * each[:, PAD_POSITION, None] for each in rotation]

        with network.rotary_emb.register_forward_hook(padded):
            return super().forward(ids, mask) | {TEXT_MASK: rounded_up(own, self.multiple)}
