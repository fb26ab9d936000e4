"""The settings of `sample`, in the groups that its parts are given."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import BeforeValidator, Field, FiniteFloat, SkipValidation, TypeAdapter, ValidationError

from latentsmith.errors import LatentsmithError
from latentsmith.files.paths import PathLike
from latentsmith.settings import (
    MODEL,
    ClipSkip,
    DeviceName,
    Dtype,
    Flag,
    Location,
    MaxTokenLength,
    ModelMemorySettings,
    ModelsDir,
    ModelYaml,
    ReleaseName,
    Settings,
    Spacing,
    TextEncoders,
    Vae,
    complaint,
)

# These take several forms, and are checked where they are parsed.
Size = str | int | tuple[int, int]
LoraChoice = PathLike | tuple[PathLike, float]
Reference = PathLike | Image.Image

MAX_IMAGES = 256
COMPARED = ("prompt", "seed", "checkpoint", "lora_strength")
ALL = "all"
STEP = rf"[0-9]+|best|{ALL}"  # What names a checkpoint of a run that goes without saying.


def check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise LatentsmithError(
            f"That is {images} images, and one call makes at most {MAX_IMAGES}. "
            "Ask for fewer prompts, seeds, checkpoints or strengths."
        )


def _one_or_several(kind: Any, listable: str) -> BeforeValidator:
    """A text may list values that match `listable` with commas between them, and seeds may be a range such as 1-4."""

    def spelt_out(value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(rf"({listable})(\s*,\s*({listable}))+", value):
            return value.replace(" ", "").split(",")
        if kind is int and isinstance(value, str) and (ends := re.fullmatch("([0-9]{1,20})-([0-9]{1,20})", value)):
            return range(int(ends[1]), int(ends[2]) + 1)
        return value.tolist() if hasattr(value, "tolist") else value

    def read(given: Any) -> Any:
        if isinstance(value := spelt_out(given), list | tuple | range):
            values = []
            for each in map(read, value):
                values += each if isinstance(each, list) else [each]
                if len(values) > MAX_IMAGES:
                    raise ValueError(f"one call makes at most {MAX_IMAGES} images")
            if not values:
                raise ValueError("it should have at least one value")
            return values
        if isinstance(value, bool):
            raise ValueError("this setting is not a switch")
        try:
            is_step = kind is Location and isinstance(value, int)
            return value if value is None else TypeAdapter(kind).validate_python(str(value) if is_step else value)
        except ValidationError as error:
            raise ValueError(complaint(error.errors()[0])) from None

    return BeforeValidator(read)


def _as_image(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | Image.Image | None):
        raise ValueError("it should be a path or a PIL image")
    return value


Seeds = Annotated[int | Sequence[int], _one_or_several(int, "[0-9-]+"), Flag(list[str] | int)]
Strengths = Annotated[float | Sequence[float] | None, _one_or_several(FiniteFloat, "[0-9.+-]+"), Flag(list[str] | None)]
Checkpoints = Annotated[
    PathLike | int | Sequence[PathLike | int] | None,
    SkipValidation,
    _one_or_several(Location, STEP),
    Flag(list[str] | None),
]


class ModelAndLoraSettings(Settings):
    """A model, the networks that replace its own, and its LoRAs."""

    model: Annotated[Location, MODEL]
    lora: Annotated[LoraChoice | Sequence[LoraChoice], SkipValidation, Flag(list[str])] = ()
    """FILE or FILE:STRENGTH; may be repeated. A run or checkpoint folder stands for its LoRA."""
    vae: Vae = None
    text_encoder: TextEncoders = ()
    model_yaml: ModelYaml = None
    release: ReleaseName = None
    models_dir: ModelsDir = None
    clip_skip: ClipSkip = None
    max_token_length: MaxTokenLength = None
    spacing: Spacing = None


class GenerationSettings(Settings):
    """The image to generate, whether from a model or from an export."""

    model: Annotated[Location, MODEL]
    prompt: str
    """What to generate."""
    out: Location | None = None
    """The image's file: .png, .jpg, .webp or .tif. For several images, their grid's file, or a folder."""
    size: Annotated[Size | None, SkipValidation, Flag(str | None)] = None
    """WIDTHxHEIGHT. By default that of the init image or the first reference, or the model's own."""
    steps: int | None = None
    """Sampling steps. By default the model's own."""
    guidance: float | None = None
    """How strongly to follow the prompt; 1 turns guidance off. By default the model's own."""
    negative: str = ""
    """The negative prompt."""
    sampler: Literal["euler", "euler-a", "dpmpp-2m", "ddim", "lcm"] | None = None
    """By default euler, or lcm for a consistency model."""
    seed: int = 0
    """The same seed gives the noise that diffusers gets from a CPU generator."""
    trigger: str | None = None
    """What [trigger] stands for in a prompt. By default the run's trigger, or the one that a LoRA names."""
    device: DeviceName = None


class SampleSettings(ModelMemorySettings, ModelAndLoraSettings, GenerationSettings):
    prompt: Annotated[str | Sequence[str] | None, Flag(list[str] | None)] = None  # type: ignore[assignment]
    """What to generate; may be repeated."""
    prompt_file: Location | None = None
    """More prompts: a text file with one on each line, a table, or a dataset for its captions."""
    seed: Seeds = 0  # type: ignore[assignment]
    """It gives the noise that diffusers gets from a CPU generator. Several are 1,2,5 or 1-4."""
    checkpoint: Checkpoints = None
    """A step of the run, best or all; or RUN@400, or a LoRA's file. May be repeated, or be a list such as 200,400."""
    lora_strength: Strengths = None
    """The strength of the checkpoint, or else of the last LoRA. Several are 0,0.5,1, and 0 turns it off."""
    init_image: Annotated[Reference | None, SkipValidation, BeforeValidator(_as_image), Flag(str | None)] = None
    """An image to start from in place of pure noise, as img2img does."""
    strength: float = Field(default=0.75, gt=0, le=1)
    """How much of the init image to replace. It is also the share of the steps that are taken."""
    reference: Annotated[Reference | Sequence[Reference], SkipValidation, Flag(list[str])] = ()
    """An image to edit or to take content from, for a model that takes one; may be repeated."""
    match_target_size: bool | None = None
    """Resize each reference to the area of the generated image. By default as the run was trained."""
    refiner: Location | None = None
    """A second model of the same family, such as sdxl-refiner, to take the last steps."""
    refine_from: float = Field(default=0.8, gt=0, lt=1)
    """How far from noise to image the refiner takes over."""
    dtype: Dtype = None

    @property
    def is_comparison(self) -> bool:
        """By the form of what was asked, so that a list gives a grid however few it holds."""
        is_listed = not all(isinstance(getattr(self, name), str | int | float | None) for name in COMPARED)
        return is_listed or self.prompt_file is not None or str(self.checkpoint).rpartition("@")[2] == ALL
