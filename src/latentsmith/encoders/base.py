"""What every text encoder offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence

Conditioning = dict[str, torch.Tensor]
TEXT_MASK = "text_mask"  # Beside `hidden`, in a batch of captions of different lengths: true for a sample's own rows.
IMAGE_PLACES = "image_places"  # For each reference that the text encoder saw, the row of `hidden` that it came before.


class Illustrated(NamedTuple):
    """A caption with its references, for a text encoder that sees them. They have the size that the VAE is given."""

    text: str
    images: Sequence[Image.Image]


Prompt = str | Illustrated


class TextEncoder(nn.Module, ABC):
    """A network with its tokenizer. `forward` takes what `tokenize` gives, and keeps the rows of padding."""

    def __init__(self, network: nn.Module, tokenizer: Any, length: int) -> None:
        super().__init__()
        self.network, self.tokenizer, self.length = network, tokenizer, length
        tokenizer.padding_side = tokenizer.truncation_side = "right"  # Whatever the tokenizer's own files say.

    def tokenize(self, captions: Sequence[str]) -> dict[str, torch.Tensor]:
        return {"ids": self._padded(captions)["input_ids"]}

    @abstractmethod
    def forward(self, *arguments: Any, **tokens: Any) -> Conditioning: ...

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _padded(self, texts: Sequence[str], **options: Any) -> Any:
        return self.tokenizer(
            list(texts), padding="max_length", truncation=True, max_length=self.length, return_tensors="pt", **options
        )

    @torch.no_grad()
    def encode(self, captions: Sequence[str]) -> Conditioning:
        conditioning: Conditioning = self(**{name: t.to(self.device) for name, t in self.tokenize(captions).items()})
        return conditioning

    def encode_for_store(self, captions: Sequence[str]) -> list[Conditioning]:
        """Each caption's tensors, less any rows that `shared_rows` holds for all of them."""
        batch = self.encode(captions)
        return [{name: tensor[index] for name, tensor in batch.items()} for index in range(len(captions))]

    def shared_rows(self) -> Conditioning:
        return {}


class JoinedEncoder(nn.Module):
    """A model's text encoders as one, by their folders' names. Tensors of the same name are joined on features."""

    def __init__(self, encoders: dict[str, TextEncoder]) -> None:
        super().__init__()
        self.encoders, self._registered = encoders, nn.ModuleDict(encoders)

    def encode(self, captions: Sequence[Any]) -> Conditioning:
        """Of strings, or of any `Prompt` if the model `sees_references`."""
        return _join([encoder.encode(captions) for encoder in self.encoders.values()])

    def forward(self, ids: Mapping[str, torch.Tensor]) -> Conditioning:
        """With gradients, from the ids of each encoder, which must need no other tokens."""
        return _join([encoder(ids[folder]) for folder, encoder in self.encoders.items()])

    def encode_for_store(self, captions: Sequence[Any]) -> list[Conditioning]:
        results = (encoder.encode_for_store(captions) for encoder in self.encoders.values())
        return [_join(parts) for parts in zip(*results, strict=True)]

    def shared_rows(self) -> Conditioning:
        return _join([encoder.shared_rows() for encoder in self.encoders.values()])


def _join(parts: Sequence[Conditioning]) -> Conditioning:
    groups = {name: [part[name] for part in parts if name in part] for each in parts for name in each}
    return {name: group[0] if len(group) == 1 else torch.cat(group, dim=-1) for name, group in groups.items()}


def stack(samples: Sequence[Conditioning]) -> Conditioning:
    """A batch. If its captions differ in length, the shorter are filled with zeros, and it has a `TEXT_MASK`."""
    batch = {name: torch.stack([each[name] for each in samples]) for name in samples[0] if name != "hidden"}
    texts = [each["hidden"] for each in samples]
    return batch | ({"hidden": torch.stack(texts)} if len(set(map(len, texts))) == 1 else filled(texts))


def filled(texts: Sequence[torch.Tensor]) -> Conditioning:
    masks = [rows.new_ones(len(rows), dtype=torch.bool) for rows in texts]
    wide = reduce(torch.promote_types, (rows.dtype for rows in texts))  # One that overflowed was stored in float32.
    return {
        "hidden": pad_sequence([rows.to(wide) for rows in texts], batch_first=True),
        TEXT_MASK: pad_sequence(masks, batch_first=True),
    }


def restore(stored: Conditioning, shared: Conditioning) -> Conditioning:
    """Undo `encode_for_store`. `repeats` counts copies of the last row that were left out, and `layout` shared rows."""
    if "repeats" in stored:
        own = stored["hidden"]
        return {"hidden": torch.cat([own, own[-1:].expand(int(stored["repeats"]), -1)])}
    if "layout" in stored:
        (pads, prefix), own = stored["layout"].tolist(), stored["hidden"]
        return {"hidden": torch.cat([shared["pad"].expand(pads, -1), shared["prefix"][:prefix], own]).to(own.dtype)}
    return stored
