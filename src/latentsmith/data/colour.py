"""Any mode, depth, profile or transparency to 8-bit sRGB: on white, or with its alpha."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

SRGB_GAMMA = 1 / 2.2


def to_srgb(image: Image.Image, keeps_alpha: bool = False) -> Image.Image:
    """With `keeps_alpha` it is RGBA, even if it is opaque."""
    info = image.info
    image, alpha = _split_alpha(_to_eight_bits(image))
    transform = _transform(info.get("icc_profile") or b"", image.mode)
    image = transform.apply(image) if transform else image.convert("RGB")
    gamma = info.get("gamma")  # A PNG with no profile may state its gamma alone.
    if gamma and not transform and "srgb" not in info and abs(gamma - SRGB_GAMMA) > 0.01:
        image = image.point([round(255 * (value / 255) ** (SRGB_GAMMA / gamma)) for value in range(256)] * 3)
    if keeps_alpha:
        image.putalpha(255 if alpha is None else alpha)
    elif alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), posinf=0)
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # TIFF's BitsPerSample; 12 is not scaled up.
        white = 2**bits - 1
    else:  # These modes state no range, so take the smallest usual one that holds the values.
        tops = (1.5, 255, 65535)  # Float images overshoot 1 a little.
        white = next((int(top) for top in tops if levels.max() <= top), 2**31 - 1)
    grey = Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return the colours in a mode that a profile can describe, and the opacity if there is any."""
    plain = "L" if image.mode in ("1", "L", "LA", "La") else image.mode if image.mode in ("CMYK", "LAB") else "RGB"
    if not image.has_transparency_data:
        return (image if image.mode == plain else image.convert(plain)), None
    image = image.convert("LA" if plain == "L" else "RGBA")
    return image.convert(plain), image.getchannel("A")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is no usable profile: viewers then show the values as they are, and so do we."""
    if profile and mode != "LAB":
        with suppress(ImageCms.PyCMSError, OSError):
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            # NOCACHE lets several threads share one transform.
            return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None
