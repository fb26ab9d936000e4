"""Qwen3-VL reading a caption together with its reference images. Its vision tower is loaded only for that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import nn

from latentsmith.encoders.base import IMAGE_PLACES, Conditioning, Illustrated, Prompt, TextEncoder
from latentsmith.encoders.unpadded import UnpaddedEncoder, UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.errors import LatentsmithError

VISION = r"(model\.)?visual\."
IMAGE_TOKEN = "<|image_pad|>"
PIXEL_MEAN = PIXEL_STD = 0.5  # Of every Qwen3-VL's preprocessor_config.json.


def _over_white(image: Image.Image) -> Image.Image:
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image.getchannel("A") if image.mode == "RGBA" else None)
    return flat


class VisionLanguageEncoder(UnpaddedEncoder):
    """The denoiser puts each image's latents in the place of its rows, so those are left out."""

    def __init__(self, network: Any, tokenizer: Any, prompt_config: UnpaddedPrompt, marker: str) -> None:
        from transformers import Qwen2VLImageProcessorPil

        super().__init__(network, tokenizer, prompt_config)
        vision, self._marker, self._image_id = network.config.vision_config, marker, network.config.image_token_id
        self._patches = Qwen2VLImageProcessorPil(
            patch_size=vision.patch_size,
            temporal_patch_size=vision.temporal_patch_size,
            merge_size=vision.spatial_merge_size,
            image_mean=[PIXEL_MEAN] * 3,
            image_std=[PIXEL_STD] * 3,
            do_resize=False,
        )

    @torch.no_grad()
    def encode_for_store(self, captions: Sequence[Prompt]) -> list[Conditioning]:
        """One at a time, since an image alone has a thousand rows."""
        prompts = (Illustrated(each, ()) if isinstance(each, str) else each for each in captions)
        return [
            self._see(*each) if each.images else UnpaddedEncoder.encode_for_store(self, [each.text])[0]
            for each in prompts
        ]

    def _see(self, text: str, images: Sequence[Image.Image]) -> Conditioning:
        markers = " ".join(self._marker.format(number=number) for number, _ in enumerate(images, 1))
        caption = markers + (text.replace(IMAGE_TOKEN, " ") or self.prompt_config.empty)
        tokens = torch.tensor(self.prompt_config.tokens(self.tokenizer, [caption])[0])
        if len(slots := (tokens == self._image_id).nonzero()[:, 0]) != len(images):
            raise LatentsmithError(
                f"The text encoder's tokenizer leaves room for {len(slots)} of {len(images)} reference images. "
                "Use fewer, or the model's own tokenizer."
            )
        seen = self._patches(list(map(_over_white, images)), return_tensors="pt")
        rows = seen["image_grid_thw"].prod(-1) // self._patches.merge_size**2
        ids = tokens.repeat_interleave(torch.ones_like(tokens).index_put((slots,), rows))[None].to(self.device)
        is_image = ids == self._image_id
        output = self.network(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            mm_token_type_ids=is_image.int(),
            output_hidden_states=True,
            use_cache=False,
            **{name: seen[name].to(self.device) for name in ("pixel_values", "image_grid_thw")},
        )
        return {
            "hidden": self.prompt_config.combine(output.hidden_states)[~is_image][self.dropped :],
            IMAGE_PLACES: (slots - torch.arange(len(slots)) - self.dropped).to(self.device),
        }


@dataclass(frozen=True)
class VisionLanguageSpec(UnpaddedTextSpec):
    """`marker` stands for the reference of some `{number}`, from 1. They come just before the caption."""

    marker: str
    has_vision: bool = False
    sees_references = True

    def seeing(self) -> "VisionLanguageSpec":
        return replace(self, has_vision=True)

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | ({"marker": self.marker} if self.has_vision else {})

    def _build(self) -> nn.Module:
        if not self.has_vision:
            return super()._build()
        from transformers import AutoModel

        config = self.prompt_config.cut_config(self.files.config)
        network: nn.Module = AutoModel.from_config(config, attn_implementation="sdpa")
        network.language_model = super()._build()
        return network

    def rename(self, key: str) -> str | None:
        if self.has_vision and re.match(VISION, key):
            return key.removeprefix("model.")
        name = super().rename(key)
        return f"language_model.{name}" if name and self.has_vision else name

    def _wrap(self, network: nn.Module, tokenizer: Any) -> TextEncoder:
        if not self.has_vision:
            return super()._wrap(network, tokenizer)
        return VisionLanguageEncoder(network, tokenizer, self.prompt_config, self.marker)
