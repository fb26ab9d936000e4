"""The settings that turn a dataset's files into samples, which caching and training share."""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from latentsmith.data import names
from latentsmith.settings import Flag, Listed, Location, Settings, Text, listed


def _side(value: Any) -> str:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×*]\s*([0-9]{1,9})\s*", str(value))
    if match and int(match[1]) != int(match[2]):
        side = max(round(math.sqrt(int(match[1]) * int(match[2])) / 16), 1) * 16
        raise ValueError(
            f"a resolution is the side of a square, and each image keeps its own shape at that area. "
            f"For the area of {match[1]}x{match[2]}, give {side}"
        )
    return match[1] if match else str(value)


def _sides(value: Any) -> Any:
    """512, "512x512", [512, 768] or "512,768"."""
    parts = [part for each in listed(value) or () for part in (each.split(",") if isinstance(each, str) else [each])]
    return list(dict.fromkeys(map(_side, parts))) or None


def _extension(text: str) -> str:
    extension = "." + text.strip().lower().removeprefix("*").removeprefix(".")
    is_taken = names.has_suffix(extension, names.IMAGES + names.TABLES + names.TARS + names.CLUTTER_SUFFIXES)
    if is_taken or not re.fullmatch(r"(\.[a-z0-9_-]+)+", extension):
        raise ValueError("it should be the ending of a text file, such as .txt or .caption")
    return extension


def _replacement(text: str) -> str:
    if not re.match(r"[^|]+\|", text):
        raise ValueError("it should be the old text and the new with a bar between them, as in 'girl|woman'")
    return text


Sides = Annotated[
    list[Annotated[int, Field(gt=0)]] | None,
    BeforeValidator(_sides),
    Flag(list[str] | None),
    PlainSerializer(lambda sides: sides[0] if sides and len(sides) == 1 else sides),
]


class Preprocessing(Settings):
    """How a dataset's captions and images are prepared: all that decides which entries of the store it needs."""

    trigger: Text | None = None
    """Words to add to every caption, and the whole caption of an image that has none."""
    default_caption: Text | None = None
    """The caption of an image that has none."""
    caption_extension: Annotated[str, AfterValidator(_extension)] | None = None
    """Read only caption files with this ending. By default .txt, then .caption, then .json."""
    metadata_file: Location | None = None
    """A table of captions, such as kohya's JSON, for the images in the source folder. Only those it lists are used."""
    resolution: Sides = None
    """The side of the square bucket. With several, as 512,768, each image is used at each. By default the model's."""
    square: bool = False
    """Crop every image square, in place of aspect-ratio buckets."""
    flip: bool = False
    """Mirror half of the samples, with their references and masks."""
    caption_variants: bool = False
    """Take each line of a caption, and each item of a list in a table, as a caption of its own."""
    caption_wildcards: bool = False
    """Make a caption of each choice in {red|blue}, or of 16 if there are more. {{ and }} stand for braces."""
    caption_replace: Annotated[list[Annotated[Text, AfterValidator(_replacement)]] | None, Listed] = None
    """OLD|NEW: text to replace in every caption; may be repeated."""
    shuffle_tags: int = Field(default=0, ge=0, le=100)
    """Add this many other orders of each caption's tags."""
    keep_tags: int = Field(default=0, ge=0)
    """Tags at the start of a caption that shuffling leaves in place."""
    keep_tokens_separator: Text | None = None
    """A mark in captions, such as |||. Tags before the first, and after a second, are not shuffled. It is taken out."""
    secondary_separator: Text | None = None
    """A mark in captions, such as ;;;, between tags that are shuffled as one. It becomes the caption separator."""
    caption_separator: Text = Field(default=",", min_length=1)
    """What stands between a caption's tags."""
    caption_prefix: Text = ""
    """Words to put before every caption."""
    caption_suffix: Text = ""
    """Words to put after every caption."""
    references: Annotated[list[Location] | None, Listed] = None
    """A folder of reference images for a model that edits, named like their targets; may be repeated."""
    match_target_size: bool = False
    """Resize each reference to its target's area, in place of limiting it to 1024² pixels. Some models always do."""
    masks: Location | None = None
    """A folder of masks, named like their images. White is trained on, and black is not."""
