"""Decoding images: upright, in sRGB, and no larger than they are needed."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from latentsmith.data.buckets import Crop
from latentsmith.data.colour import to_srgb
from latentsmith.data.files import UnusableError

VERSION = 1  # Part of every latent recipe: raise it when the same file would give other pixels.
MAX_PIXELS = 200 * 10**6
LARGE_PIXELS = 50 * 10**6
MAX_BYTES = 2 * 10**9
# Pillow can also open PostScript, by running it. Only plain raster formats are let in.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PSD", "PPM", "QOI", "TGA")
DRAFT_MARGIN = 2  # A JPEG is decoded at no less than twice its final size, so that Lanczos still shapes the result.


@cache
def _formats() -> list[str]:
    """Set Pillow up on first use, and return the formats that it can read here."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow refuses at twice this value, which by default is under our limit.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    # Pillow warns of damaged EXIF without naming the file. The image is used all the same, or is skipped by name.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    if not data:
        raise UnusableError("is empty")
    limit = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    pixels = 0
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        if (pixels := image.width * image.height) > MAX_PIXELS:
            raise UnusableError(f"is {image.width}x{image.height}, {limit}")
        yield image
    except UnusableError:
        raise
    except MemoryError as error:
        if pixels < LARGE_PIXELS:  # Then it is not this image that used the memory up.
            raise
        raise UnusableError(f"has {pixels // 10**6} megapixels, too many for the memory that is free") from error
    except Image.DecompressionBombError as error:
        raise UnusableError(f"is {limit}") from error
    except UnidentifiedImageError as error:
        if data[4:8] == b"ftyp" and "HEIF" not in _formats():
            raise UnusableError("is HEIC, which needs: pip install pillow-heif") from error
        if data.startswith(b"version https://git-lfs"):
            raise UnusableError("is a Git LFS pointer; run: git lfs pull") from error
        raise UnusableError("is damaged, or is not an image in a known format") from error
    except Exception as error:  # Decoders raise every kind of exception on damaged files.
        raise UnusableError(f"cannot be decoded: {error}") from error


def _orientation(image: Image.Image, data: bytes) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    with suppress(Exception):  # Damaged metadata is no reason to lose a whole image.
        # Asked for its EXIF, a PNG decodes all its pixels in case the chunk comes after them.
        exif = Image.Image.getexif(image) if image.format == "PNG" and b"eXIf" not in data else image.getexif()
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def _turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def upright_size(data: bytes) -> tuple[int, int]:
    """Width and height, from the header."""
    with _opened(data) as image:
        return _turned(image.size, _orientation(image, data))


def decode(data: bytes, at_least: tuple[int, int] | None = None, keeps_alpha: bool = False) -> Image.Image:
    """The upright sRGB image. With `at_least`, a JPEG may come out reduced to no less than that size."""
    with _opened(data) as image:
        orientation = _orientation(image, data)
        if at_least and image.format in ("JPEG", "MPO"):
            image.draft(None, _turned(at_least, orientation))
        image.load()
        srgb = to_srgb(image, keeps_alpha)
        srgb.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(srgb, in_place=True)
        return srgb


def decode_crop(data: bytes, crop: Crop, keeps_alpha: bool = False) -> Image.Image:
    """The image as the model sees it."""
    return cut(decode(data, (DRAFT_MARGIN * crop.resized[0], DRAFT_MARGIN * crop.resized[1]), keeps_alpha), crop)


def pixel_digest(image: Image.Image) -> str:
    return hashlib.sha256(repr((image.mode, image.size)).encode() + image.tobytes()).hexdigest()


def cut(image: Image.Image, crop: Crop) -> Image.Image:
    (width, height), right, bottom = crop.resized, crop.left + crop.size[0], crop.top + crop.size[1]
    if width * height <= 2 * crop.size[0] * crop.size[1]:
        result = image.resize(crop.resized, Image.Resampling.LANCZOS).crop((crop.left, crop.top, right, bottom))
    else:  # A long strip would be huge at its new scale. This rounds a little differently.
        across, down = image.width / width, image.height / height
        ends = min(right * across, image.width), min(bottom * down, image.height)
        result = image.resize(crop.size, Image.Resampling.LANCZOS, (crop.left * across, crop.top * down, *ends))
    return result.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if crop.flip else result
