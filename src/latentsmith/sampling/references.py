"""Reference images, for the families that can edit or combine them."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow.parquet
import torch
from PIL import Image, ImageOps

from latentsmith.compute.devices import Placement
from latentsmith.data import images
from latentsmith.data.buckets import Crop
from latentsmith.data.colour import to_srgb
from latentsmith.data.crops import check_reference, reference_crop, stretched_crop
from latentsmith.data.files import File, UnusableError
from latentsmith.encoders.autoencoder import Autoencoder, VaeEncoder
from latentsmith.encoders.base import Illustrated, Prompt
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Box, Family
from latentsmith.files.paths import open_filesystem
from latentsmith.files.run_folder import RunFolder
from latentsmith.sampling.images import to_image, to_pixels
from latentsmith.sampling.settings import Reference
from latentsmith.settings import listed


class References(NamedTuple):
    family: Family
    images: list[Image.Image]
    box: Box | None = None  # Where the one image is within its padding, if it is `padded`.

    @classmethod
    def read(cls, family: Family, given: Reference | Sequence[Reference]) -> "References":
        references = listed(given)
        if wrong := [each for each in references if not isinstance(each, str | os.PathLike | Image.Image)]:
            raise LatentsmithError(f"A reference is a path or a PIL image, and not {type(wrong[0]).__name__}.")
        if references and not family.takes_references:
            raise LatentsmithError(f"{family.name} takes no reference images.")
        return cls(
            family,
            [read_image(each, "reference", check_reference, family.autoencoder.has_alpha) for each in references],
        )

    def padded(self) -> "References":
        """As `sample` takes a lone one, if the family's pipeline does not trim it."""
        if len(self.images) != 1 or not (whole := self.family.pad_reference(self.images[0])):
            return self
        return References(self.family, [to_image(whole[0])], whole[1])

    @property
    def size(self) -> tuple[int, int] | None:
        """The size to generate by default, as diffusers has it: the first one's, or the last if they are scaled."""
        return self._crop(self.images[-self.family.scales_references], None).size if self.images else None

    def _crop(self, image: Image.Image, target: tuple[int, int] | None) -> Crop:
        family = self.family
        if self.box:
            return Crop(image.size, 0, 0, image.size)
        if family.scales_references:
            side = family.defaults.resolution
            return stretched_crop(image.size, family.size_multiple, target or (side, side))
        return reference_crop(image.size, family.size_multiple, target)

    def _cut(self, target: tuple[int, int] | None) -> list[Image.Image]:
        return [images.cut(image, self._crop(image, target)) for image in self.images]

    def shown(self, target: tuple[int, int] | None) -> list[Image.Image]:
        """What the text encoder sees: none, or the very images that `encode` gives the VAE."""
        return self._cut(target) if self.family.text.sees_references else []

    def prompt(self, text: str, target: tuple[int, int] | None) -> Prompt:
        return Illustrated(text, shown) if (shown := self.shown(target)) else text

    def encode(self, vae: Autoencoder, placement: Placement, target: tuple[int, int] | None) -> list[torch.Tensor]:
        """With `target`, each is resized to that area."""
        return self.encode_with(vae.load_encoder, placement, target)

    @torch.no_grad()
    def encode_with(
        self, load: Callable[[Placement], VaeEncoder], placement: Placement, target: tuple[int, int] | None
    ) -> list[torch.Tensor]:
        if not self.images:
            return []
        encoder, latents = load(placement), []
        for cropped in self._cut(target):
            latents.append(encoder(to_pixels(cropped).to(placement.device)[None])["mean"][0].float().cpu())
        return latents


def read_image(
    given: Reference, what: str, check: Callable[[tuple[int, int]], object] = bool, keeps_alpha: bool = False
) -> Image.Image:
    """Upright and in sRGB. `check` may refuse its size."""
    try:
        if isinstance(given, Image.Image):
            image = to_srgb(ImageOps.exif_transpose(given), keeps_alpha)
        else:
            image = images.decode(File(*open_filesystem(given)).read(images.MAX_BYTES), keeps_alpha=keeps_alpha)
        check(image.size)
    except UnusableError as error:
        name = "image" if isinstance(given, Image.Image) else given
        raise LatentsmithError(f"The {what} {name} {error}.") from error
    return image


def was_trained_on_matched_sizes(run: RunFolder) -> bool:
    config = run.read_config() or {}
    return any(table.get("match_target_size") for table in (config, *config.get("datasets", ())))


def was_trained_on_references(run: RunFolder) -> bool | None:
    most = most_references(run)
    return None if most is None else most > 0


def most_references(run: RunFolder) -> int | None:
    """Of any sample, by the manifest, since a table can give references with no setting. None if it cannot be read."""
    with suppress(OSError, pyarrow.ArrowException, KeyError), run.manifest.open("rb") as stream:
        views = pyarrow.parquet.ParquetFile(stream).read(["views"])["views"].combine_chunks().flatten()
        return int(max(views.field("references").value_lengths().fill_null(0).to_pylist(), default=0))
    return None
