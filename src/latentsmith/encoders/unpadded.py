"""Text of varying length: a causal language model of which only the rows that the denoiser reads are run and stored."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latentsmith.encoders.base import Conditioning, TextEncoder, restore, stack
from latentsmith.encoders.language_model import LanguageModelEncoder, PromptConfig
from latentsmith.encoders.specs import LanguageModelSpec, Shapes

PLANNED_ROWS = 512  # A long caption, where those of a job are not known.
PASS_ROWS = 2048  # A row keeps every layer's output: 0.6 MB in Qwen3-VL-8B, in float32.
PAD_POSITION = 1  # Where transformers 4.57 put Qwen3-VL's padding, which a model that attends to it has learned.


@dataclass(frozen=True)
class UnpaddedPrompt(PromptConfig):
    """`length` is the most tokens that are read, with the whole template.

    With a `multiple`, text is padded up to one, and the denoiser attends to that padding. The language model does not,
    and gives it all one position, so a caption's pad rows are all one vector.
    """

    dropped: int | str = 0  # The first rows, which the denoiser is not given: how many, or their text.
    keeps_ending: bool = False  # Whether what follows a caption in the template survives when the caption is cut.
    normed: bool = True  # Whether the very last layer is read after the final norm.
    empty: str = ""  # What is read in place of an empty caption.
    multiple: int = 1

    def render(self, caption: str) -> str:
        return super().render(caption or self.empty)

    def _reads_top(self, config: dict[str, Any]) -> bool:
        return self.normed and super()._reads_top(config)

    def dropped_rows(self, tokenizer: Any) -> int:
        return self.dropped if isinstance(self.dropped, int) else len(_ids(tokenizer, [self.dropped])[0])

    def tokens(self, tokenizer: Any, captions: Sequence[str]) -> list[list[int]]:
        ending = _ids(tokenizer, [self.template.partition("{prompt}")[2]])[0] if self.keeps_ending else []
        whole = _ids(tokenizer, list(map(self.render, captions)))
        return [ids if len(ids) <= self.length else ids[: self.length - len(ending)] + ending for ids in whole]

    def pads(self, tokens: int) -> int:
        return min(-tokens % self.multiple, self.length - tokens)


def _ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])


class UnpaddedEncoder(LanguageModelEncoder):
    prompt_config: UnpaddedPrompt

    def __init__(self, network: torch.nn.Module, tokenizer: Any, prompt_config: UnpaddedPrompt) -> None:
        super().__init__(network, tokenizer, prompt_config)
        self.dropped = prompt_config.dropped_rows(tokenizer)

    def tokenize(self, captions: Sequence[str]) -> dict[str, torch.Tensor]:
        """As many columns as the longest caption has in the denoiser."""
        tokens = self.prompt_config.tokens(self.tokenizer, captions)
        return self._filled(tokens, max(len(ids) + self.prompt_config.pads(len(ids)) for ids in tokens))

    def _filled(self, tokens: Sequence[list[int]], columns: int) -> dict[str, torch.Tensor]:
        return {
            "ids": torch.tensor([ids + [self.tokenizer.pad_token_id] * (columns - len(ids)) for ids in tokens]),
            "mask": torch.tensor([[1] * len(ids) + [0] * (columns - len(ids)) for ids in tokens]),
        }

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> Conditioning:
        assert mask is not None
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids).masked_fill(mask == 0, PAD_POSITION)
        output = self.network(
            input_ids=ids, attention_mask=mask, position_ids=positions, output_hidden_states=True, use_cache=False
        )
        return {"hidden": self.prompt_config.combine(output.hidden_states)[:, self.dropped :]}

    def encode(self, captions: Sequence[str]) -> Conditioning:
        return stack([restore(stored, {}) for stored in self.encode_for_store(captions)])

    @torch.no_grad()
    def encode_for_store(self, captions: Sequence[str]) -> list[Conditioning]:
        """The longest go first, with as many others as `PASS_ROWS` allows, since each is padded to their length."""
        tokens, stored = self.prompt_config.tokens(self.tokenizer, captions), dict[int, Conditioning]()
        order = sorted(range(len(tokens)), key=lambda index: -len(tokens[index]))
        while rest := order[len(stored) :]:
            some = rest[: max(PASS_ROWS // len(tokens[rest[0]]), 1)]
            stored.update(zip(some, self._one_pass([tokens[index] for index in some]), strict=True))
        return [stored[index] for index in range(len(tokens))]

    def _one_pass(self, tokens: Sequence[list[int]]) -> list[Conditioning]:
        pads = [self.prompt_config.pads(len(ids)) for ids in tokens]
        ends = [len(ids) + bool(count) for ids, count in zip(tokens, pads, strict=True)]
        inputs = {name: each.to(self.device) for name, each in self._filled(tokens, max(ends)).items()}
        hidden = self(**inputs)["hidden"]
        return [
            {"hidden": rows[: end - self.dropped]} | ({"repeats": torch.tensor([count - 1])} if count else {})
            for rows, end, count in zip(hidden, ends, pads, strict=True)
        ]


@dataclass(frozen=True)
class UnpaddedTextSpec(LanguageModelSpec):
    """Each caption has a length of its own. `shapes` are those of a long one."""

    prompt_config: UnpaddedPrompt
    varies_in_length = True

    @property
    def most_tokens(self) -> int:
        return self.prompt_config.length

    @property
    def shapes(self) -> Shapes:
        rows = min(self.most_tokens, PLANNED_ROWS - PLANNED_ROWS % self.prompt_config.multiple)
        return {"hidden": (rows, super().shapes["hidden"][1])}

    def shapes_for(self, captions: Sequence[str]) -> Shapes:
        if not captions:
            return self.shapes
        return {"hidden": (max(own + pads for own, pads in self._rows(captions)), self.shapes["hidden"][1])}

    def stored_values(self, captions: Sequence[str]) -> float:
        if not captions:
            return super().stored_values(captions)
        return statistics.mean(own + bool(pads) for own, pads in self._rows(captions)) * self.shapes["hidden"][1]

    def _rows(self, captions: Sequence[str]) -> list[tuple[int, int]]:
        """How many of its own, and how many of padding, the denoiser gets of each."""
        tokenizer, prompt = self.tokenizer(), self.prompt_config
        dropped = prompt.dropped_rows(tokenizer)
        return [(len(ids) - dropped, prompt.pads(len(ids))) for ids in prompt.tokens(tokenizer, captions)]

    def _wrap(self, network: torch.nn.Module, tokenizer: Any) -> TextEncoder:
        return UnpaddedEncoder(network, tokenizer, self.prompt_config)
