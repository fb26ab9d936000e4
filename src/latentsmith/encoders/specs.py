"""A model's text side, described without weights: one spec for each of its text encoders."""

import math
import re
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from latentsmith.compute.devices import Placement
from latentsmith.encoders import t5
from latentsmith.encoders.base import JoinedEncoder, TextEncoder
from latentsmith.encoders.clip import TOKEN_LENGTHS, ClipEncoder, ClipPromptConfig
from latentsmith.encoders.language_model import WRAPPERS, LanguageModelEncoder, PromptConfig, opening_tokens
from latentsmith.encoders.left_padding import LeftPaddedEncoder, real_tokens
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.files.text import well_formed
from latentsmith.weights.component import Component, tokenizer_folder
from latentsmith.weights.loader import build_empty, check_weights, fill, load_tokenizer, meta_model

COUNTED_TOGETHER = 256
Shapes = dict[str, tuple[int, ...]]


class Truncation(NamedTuple):
    """A caption that is too long. Both counts are of its own tokens, without those that are put around it."""

    caption: str
    tokens: int
    limit: int


@dataclass(frozen=True)
class TextEncoderSpec(ABC):
    """A text encoder without its weights: its files, its shapes, and how it is built and read."""

    files: Component
    can_be_quantized: ClassVar[bool] = True  # Whether it can be quantized or offloaded as it loads.
    pads_with_end: ClassVar[bool] = False
    varies_in_length: ClassVar[bool] = False
    sees_references: ClassVar[bool] = False

    @property
    def tokenizer_files(self) -> Component:
        return self.files.tokenizer or Component(self.files.repository, tokenizer_folder(self.files.folder))

    @property
    def has_own_tokenizer(self) -> bool:
        return self.tokenizer_files.repository is self.files.repository

    @property
    def padding_side(self) -> str:
        return "right"

    @property
    @abstractmethod
    def shapes(self) -> Shapes:
        """Of one caption's conditioning."""

    def shapes_for(self, captions: Sequence[str]) -> Shapes:
        """Of the longest of these."""
        return self.shapes

    @abstractmethod
    def _build(self) -> nn.Module: ...

    @abstractmethod
    def rename(self, key: str) -> str | None: ...

    @abstractmethod
    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder: ...

    @property
    def most_tokens(self) -> int:
        return self.shapes["hidden"][0]

    def recipe(self) -> dict[str, Any]:
        return {
            "encoder": self.files.identity(self.reads),
            "tokenizer": self.tokenizer_files.tokenizer_identity(),
            "shapes": self.shapes,
        }

    def reads(self, key: str) -> bool:
        return self.rename(key) is not None

    def check_weights(self) -> None:
        check_weights(self.files, self.meta_model, self.rename)
        self.tokenizer()

    def tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self.tokenizer_files, self.pads_with_end)
        known = self.files.config.get("text_config", self.files.config).get("vocab_size")
        if known and (count := max(tokenizer.vocab_size, tokenizer.pad_token_id + 1)) > known:
            raise LatentsmithError(
                f"The tokenizer in {self.tokenizer_files} has {count:,} tokens, and {self.files} knows {known:,}. "
                "They are from different models."
            )
        return tokenizer

    def check_config(self) -> None:
        """Refuse or name each setting of its files that is not followed."""
        if self.has_own_tokenizer:
            tokenizer, sides = self.tokenizer(), {"padding_side": self.padding_side, "truncation_side": "right"}
            if keys := [key for key, side in sides.items() if getattr(tokenizer, key) == "left" != side]:
                note(f"The left {' and '.join(keys)} of {self.tokenizer_files} is not used. This model's is right.")

    def count_tokens(self, tokenizer: Any, captions: Sequence[str]) -> list[int]:
        """Before any truncation, with all that is put around a caption."""
        return list(map(len, tokenizer(list(captions), verbose=False)["input_ids"]))

    def module_of(self, path: str) -> str:
        """The whole network's path for a module on disk."""
        return path

    def whole(self) -> nn.Module:
        """Without weights, and with the layers that are never loaded, which a LoRA may adapt all the same."""
        return self.meta_model()

    def meta_model(self) -> nn.Module:
        """The same as `empty`, but only to look at."""
        own = [getattr(self, each.name) for each in fields(self) if each.name != "files"]
        return meta_model((type(self), self.files.config, own), self.empty)

    def empty(self) -> nn.Module:
        return build_empty(self.files, self._build)

    def around(self, network: nn.Module) -> TextEncoder:
        """The encoder of a network that got its weights some other way, or has none and only tokenizes."""
        return self._wrap(network, self.tokenizer())

    def load(self, placement: Placement) -> TextEncoder:
        tokenizer = self.tokenizer()
        return self._wrap(fill(self.empty(), self.files, placement, self.rename), tokenizer)

    def stored_values(self, captions: Sequence[str]) -> float:
        """How many numbers the store keeps for a caption like these."""
        return sum(map(math.prod, self.shapes.values()))

    def shared_values(self) -> int:
        """And how many it keeps once, for all captions."""
        return 0


@dataclass(frozen=True)
class ClipSpec(TextEncoderSpec):
    prompt_config: ClipPromptConfig
    max_token_length: int | None = None  # Without the start and end tokens. By default what one pass reads.

    def __post_init__(self) -> None:
        if self.prompt_config.earlier:
            layers = self.files.config.get("num_hidden_layers", 12)
            if self.prompt_config.layers_after >= layers:
                raise LatentsmithError(f"{self.files} has {layers} layers, so --clip-skip can be at most {layers}.")

    @property
    def length(self) -> int:
        return int(self.files.config.get("max_position_embeddings", 77))

    @property
    def chunks(self) -> int:
        return math.ceil((self.max_token_length or 1) / (self.length - 2))

    @property
    def shapes(self) -> Shapes:
        width = self.files.config.get("hidden_size", 512)
        pooled = self.files.config.get("projection_dim", 512) if self.prompt_config.pooled == "projected" else width
        shapes: Shapes = {"hidden": (self.chunks * (self.length - 2) + 2, width), "pooled": (pooled,)}
        return {name: shape for name, shape in shapes.items() if getattr(self.prompt_config, name)}

    def recipe(self) -> dict[str, Any]:
        own = {key: value for key, value in asdict(self.prompt_config).items() if value != 0}
        return super().recipe() | own | ({"chunks": self.chunks} if self.chunks > 1 else {})

    def _build(self) -> nn.Module:
        return self.prompt_config.build_network(self.files.config)

    def rename(self, key: str) -> str | None:
        return self.prompt_config.rename(key, self.files.config)

    def module_of(self, path: str) -> str:
        return path if self.prompt_config.pooled == "projected" else path.removeprefix("text_model.")

    def whole(self) -> nn.Module:
        return replace(self, prompt_config=replace(self.prompt_config, hidden="last", earlier=0)).meta_model()

    def check_config(self) -> None:
        if self.files.config.get("use_attention_mask"):
            raise LatentsmithError(f"{self.files} has use_attention_mask in its config, and CLIP is read with no mask.")
        super().check_config()
        if self.has_own_tokenizer and (most := self.tokenizer().model_max_length) < self.length:
            note(
                f"{self.files} reads {self.length} tokens, and its tokenizer's model_max_length of {most} is not used."
            )

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        return ClipEncoder(network, tokenizer, self.length, self.prompt_config, self.chunks)


@dataclass(frozen=True)
class T5Spec(TextEncoderSpec):
    length: int

    @property
    def shapes(self) -> Shapes:
        return {"hidden": (self.length, self.files.setting("d_model"))}

    def _build(self) -> nn.Module:
        return t5.build_network(self.files.config)

    def rename(self, key: str) -> str | None:
        return t5.rename(key)

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        return t5.T5Encoder(network, tokenizer, self.length)


@dataclass(frozen=True)
class LanguageModelSpec(TextEncoderSpec):
    prompt_config: PromptConfig

    @property
    def width(self) -> int:
        return int(self.files.setting("hidden_size"))

    @property
    def padding_side(self) -> str:
        return self.prompt_config.padding

    @property
    def shapes(self) -> Shapes:
        return {"hidden": (self.prompt_config.length, self.width * len(self.prompt_config.groups))}

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | asdict(self.prompt_config)

    def stored_values(self, captions: Sequence[str]) -> float:
        if self.prompt_config.padding == "right" or not captions:
            return super().stored_values(captions)
        tokenizer = self.tokenizer()
        rows = statistics.mean(map(len, real_tokens(tokenizer, self.prompt_config, captions)))
        return (rows - len(opening_tokens(tokenizer, self.prompt_config))) * self.shapes["hidden"][1]

    def shared_values(self) -> int:
        if self.prompt_config.padding == "right":
            return 0
        return (1 + len(opening_tokens(self.tokenizer(), self.prompt_config))) * self.shapes["hidden"][1]

    def count_tokens(self, tokenizer: Any, captions: Sequence[str]) -> list[int]:
        texts = [self.prompt_config.render(caption) for caption in captions]
        tokens = tokenizer(texts, add_special_tokens=self.prompt_config.adds_special_tokens, verbose=False)
        return list(map(len, tokens["input_ids"]))

    def _build(self) -> nn.Module:
        return self.prompt_config.build_network(self.files.config)

    def rename(self, key: str) -> str | None:
        return self.prompt_config.rename(key, self.files.config)

    def module_of(self, path: str) -> str:
        return re.sub(f"^{WRAPPERS}", "", path)

    def whole(self) -> nn.Module:
        depth = self.files.setting("num_hidden_layers")
        return replace(self, prompt_config=replace(self.prompt_config, layers=(depth,))).meta_model()

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        kind = LeftPaddedEncoder if self.prompt_config.padding == "left" else LanguageModelEncoder
        return kind(network, tokenizer, self.prompt_config)


@dataclass(frozen=True)
class TextModel:
    """All of a model's text encoders."""

    encoders: Sequence[TextEncoderSpec]
    half_dtype: torch.dtype  # The default on a GPU, for the whole model.

    @property
    def shapes(self) -> Shapes:
        """Of one caption's conditioning. If it `varies_in_length`, that is a long caption's."""
        return self.shapes_for(())

    def shapes_for(self, captions: Sequence[str]) -> Shapes:
        """Of the longest of these."""
        shapes: Shapes = {}
        for name, shape in (item for encoder in self.encoders for item in encoder.shapes_for(captions).items()):
            shapes[name] = (*shape[:-1], shape[-1] + shapes.get(name, (0,))[-1])
        return shapes

    @property
    def varies_in_length(self) -> bool:
        return any(encoder.varies_in_length for encoder in self.encoders)

    @property
    def sees_references(self) -> bool:
        """Whether it takes `Illustrated` captions."""
        return any(encoder.sees_references for encoder in self.encoders)

    @property
    def clips(self) -> dict[str, ClipSpec]:
        """Those that can be trained, by their folders."""
        return {encoder.files.folder: encoder for encoder in self.encoders if isinstance(encoder, ClipSpec)}

    @property
    def is_chunked(self) -> bool:
        return any(encoder.chunks > 1 for encoder in self.clips.values())

    def advice_on_length(self, tokens: int) -> str:
        """A sentence to follow the news that a text of so many tokens is cut, if a flag would read more of it."""
        readers = [encoder for encoder in self.encoders if "hidden" in encoder.shapes]
        length = next((each for each in TOKEN_LENGTHS if each >= tokens), TOKEN_LENGTHS[-1])
        if all(isinstance(each, ClipSpec) and each.most_tokens - 2 < length for each in readers):
            return f" To read more, give --max-token-length {length}."
        return ""

    @property
    def shares_rows(self) -> bool:
        return any(
            isinstance(encoder, LanguageModelSpec) and encoder.prompt_config.padding == "left"
            for encoder in self.encoders
        )

    def recipe(self) -> dict[str, Any]:
        """All that decides a caption's conditioning, but for the dtype."""
        return {"towers": [encoder.recipe() for encoder in self.encoders]}

    def stored_values(self, captions: Sequence[str]) -> float:
        return sum(encoder.stored_values(captions) for encoder in self.encoders)

    def shared_values(self) -> int:
        return sum(encoder.shared_values() for encoder in self.encoders)

    @property
    def knows_recipe(self) -> bool:
        """Whether `recipe` has no weights to download."""
        return all(encoder.files.knows_identity(encoder.reads) for encoder in self.encoders)

    def check_weights(self) -> None:
        for encoder in self.encoders:
            encoder.check_weights()

    def truncated(self, captions: Iterable[str]) -> Iterator[Truncation]:
        """Those whose end the denoiser never sees. An encoder that gives only a pooled vector is not counted."""
        encoders = [(encoder, encoder.tokenizer()) for encoder in self.encoders if "hidden" in encoder.shapes]
        remaining = iter(captions)
        while batch := list(islice(remaining, COUNTED_TOGETHER)):
            by_encoder = []
            for encoder, tokenizer in encoders:
                around, *counts = encoder.count_tokens(tokenizer, ["", *batch])
                by_encoder.append([(count - around, encoder.most_tokens - around) for count in counts])
            for caption, *counted in zip(batch, *by_encoder, strict=True):
                tokens, limit = max(counted, key=lambda pair: pair[0] - pair[1])
                if tokens > limit:
                    yield Truncation(caption, tokens, limit)

    def point_out_cut(self, what: str, prompts: Iterable[str]) -> None:
        for _, tokens, limit in self.truncated(dict.fromkeys(map(well_formed, prompts))):
            advice = self.advice_on_length(tokens)
            note(f"The {what} has {tokens} tokens, and this model reads only the first {limit}.{advice}")

    def meta_models(self) -> dict[str, nn.Module]:
        return {encoder.files.folder: encoder.meta_model() for encoder in self.encoders}

    def load(self, placement: Placement) -> JoinedEncoder:
        return JoinedEncoder(
            {encoder.files.folder or "text_encoder": encoder.load(placement) for encoder in self.encoders}
        )
