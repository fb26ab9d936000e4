"""Qwen3-VL reading a caption together with its reference images. Its vision tower is loaded for the first of those."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from PIL import Image
from torch import nn

from latentsmith.compute.devices import Placement
from latentsmith.encoders.base import IMAGE_PLACES, Conditioning, Illustrated, Prompt, TextEncoder
from latentsmith.encoders.unpadded import UnpaddedEncoder, UnpaddedPrompt, UnpaddedTextSpec
from latentsmith.errors import LatentsmithError
from latentsmith.weights.loader import build_empty, fill

VISION = r"(model\.)?visual\."
IMAGE_TOKEN = "<|image_pad|>"
PIXEL_MEAN = PIXEL_STD = 0.5  # Of every Qwen3-VL's preprocessor_config.json.


def _over_white(image: Image.Image) -> Image.Image:
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image.getchannel("A") if image.mode == "RGBA" else None)
    return flat


def _patches(images: Sequence[Image.Image], vision: Any) -> Any:
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        patch_size=vision.patch_size,
        temporal_patch_size=vision.temporal_patch_size,
        merge_size=vision.spatial_merge_size,
        image_mean=[PIXEL_MEAN] * 3,
        image_std=[PIXEL_STD] * 3,
        do_resize=False,
    )
    return processor(list(map(_over_white, images)), return_tensors="pt")


class VisionLanguageEncoder(UnpaddedEncoder):
    """The denoiser puts each image's latents in the place of its rows, so those are left out."""

    def __init__(
        self,
        network: nn.Module,
        tokenizer: Any,
        prompt_config: UnpaddedPrompt,
        marker: str,
        with_tower: Callable[[], Any],
    ) -> None:
        super().__init__(network, tokenizer, prompt_config)
        self._marker, self._with_tower = marker, with_tower

    @torch.no_grad()
    def encode_for_store(self, captions: Sequence[Prompt]) -> list[Conditioning]:
        """Those with images go one at a time, since an image alone has a thousand rows."""
        prompts = [Illustrated(each, ()) if isinstance(each, str) else each for each in captions]
        texts = [each.text for each in prompts if not each.images]
        plain = iter(super().encode_for_store(texts) if texts else ())
        return [self._see(*each) if each.images else next(plain) for each in prompts]

    def _see(self, text: str, images: Sequence[Image.Image]) -> Conditioning:
        model = self._with_tower()
        markers = " ".join(self._marker.format(number=number) for number, _ in enumerate(images, 1))
        caption = markers + (text.replace(IMAGE_TOKEN, " ") or self.prompt_config.empty)
        tokens = torch.tensor(self.prompt_config.tokens(self.tokenizer, [caption])[0])
        if len(slots := (tokens == model.config.image_token_id).nonzero()[:, 0]) != len(images):
            raise LatentsmithError(
                f"The text encoder's tokenizer leaves room for {len(slots)} of {len(images)} reference images. "
                "Use fewer, or the model's own tokenizer."
            )
        seen = _patches(images, model.config.vision_config)
        rows = seen["image_grid_thw"].prod(-1) // model.config.vision_config.spatial_merge_size**2
        ids = tokens.repeat_interleave(torch.ones_like(tokens).index_put((slots,), rows))[None].to(self.device)
        is_image = ids == model.config.image_token_id
        output = model(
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
    """`marker` stands for the reference of some `{number}`, from 1. They come just before the caption.

    Its network is the language model. Without weights that also has the vision tower, to be checked and counted.
    """

    marker: str
    sees_references = True

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | {"marker": self.marker}

    def _whole_model(self) -> Any:
        from transformers import AutoModel

        return AutoModel.from_config(self.prompt_config.cut_config(self.files.config), attn_implementation="sdpa")

    def _build(self) -> nn.Module:
        network = super()._build()
        network.visual = self._whole_model().visual
        return network

    def whole(self) -> nn.Module:
        return UnpaddedTextSpec(self.files, self.prompt_config).whole()

    def rename(self, key: str) -> str | None:
        return key.removeprefix("model.") if re.match(VISION, key) else super().rename(key)

    def load(self, placement: Placement) -> TextEncoder:
        plain = UnpaddedTextSpec(self.files, self.prompt_config).load(placement)

        @cache
        def with_tower() -> nn.Module:
            model = build_empty(self.files, self._whole_model)
            fill(model.visual, self.files, placement, _in_tower)
            model.language_model = plain.network
            return cast(nn.Module, model.eval())

        return VisionLanguageEncoder(plain.network, plain.tokenizer, self.prompt_config, self.marker, with_tower)


def _in_tower(key: str) -> str | None:
    return key[match.end() :] if (match := re.match(VISION, key)) else None
