"""The base of every command's settings, and the settings that several commands share.

One class defines a command's flags, its Python keywords, its keys in a file and its table in the docs.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import ShouldStop, job
from latentsmith.events.types import Listener
from latentsmith.files.text import well_formed
from latentsmith.synonyms import suggest_setting

Group = TypeVar("Group", bound="Settings")
Result = TypeVar("Result")
Admit = Callable[[str], object]  # It is shown each place that some settings name, and raises to refuse one.
MODELS_VARIABLE = "LATENTSMITH_MODELS_DIR"
SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "fp32": "float32", "f32": "float32"}
CONTROLS = {"on_event": Listener | None, "stop": ShouldStop | threading.Event | None}


class Flag(NamedTuple):
    """Marks a setting that has another type on the command line than in Python. With None, it has no flag."""

    type: Any


def flag_type(field: FieldInfo) -> Any:
    return next((each.type for each in field.metadata if isinstance(each, Flag)), field.annotation)


def type_parts(kind: Any) -> list[Any]:
    """A type, and all those within it."""
    return [kind, *(each for member in get_args(kind) for each in type_parts(member))]


def listed(value: Any) -> Any:
    """One item stands for a list of it."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_several else value if value is None else [value]


def complaint(fault: Mapping[str, Any]) -> str:
    """pydantic's message, worded to follow a setting's name and value."""
    return str(fault["msg"]).replace("Input", "it").removeprefix("Value error, ")


def as_choice(value: Any) -> Any:
    """A choice may be in any letter case, and a precision may have its short name."""
    if isinstance(value, list):
        return list(map(as_choice, value))
    return SHORT_NAMES.get(value.lower(), value.lower()) if isinstance(value, str) else value


class Settings(BaseModel):
    """None stands for a default that comes from the model or the machine."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """True is not a number, unless it is all of the blocks."""
        kind = str(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and "bool" not in kind and info.field_name not in ("offload", "offload_text"):
            raise ValueError("this setting is not a switch")
        return as_choice(value) if "Literal" in kind else value

    @classmethod
    def given(cls, **keywords: Any) -> Self:
        return cls.confined(keywords, None)

    @classmethod
    def confined(cls, keywords: Mapping[str, Any], admit: Admit | None) -> Self:
        try:
            return cls.model_validate(keywords, context=admit)
        except ValidationError as error:
            key, fault = next((str(fault["loc"][0]), fault) for fault in error.errors())
            if key not in cls.model_fields:
                raise LatentsmithError(f"Unknown setting {key!r}.{suggest_setting(key, cls.model_fields)}") from error
            raise LatentsmithError(f"{key} = {keywords.get(key)!r}: {complaint(fault)}.") from error

    def group(self, kind: type[Group]) -> Group:
        """Only the settings that `kind` has."""
        values = {name: getattr(self, name) for name in kind.model_fields}
        return kind.model_construct(self.model_fields_set & values.keys(), **values)


def command(
    kind: type[Settings], *positional: str, read: Callable[..., Any] | None = None
) -> Callable[[Callable[[Any], Result]], Callable[..., Result]]:
    """Make a public function, whose keywords are the fields of `kind`, `on_event` and `stop`, from one of settings.

    `read` takes the keywords in place of `kind.given`. A keyword that is None counts as not given.
    """
    fields, parameter = kind.model_fields, inspect.Parameter
    parameters = [
        parameter(
            name,
            parameter.POSITIONAL_OR_KEYWORD if name in positional else parameter.KEYWORD_ONLY,
            default=parameter.empty if fields[name].is_required() else fields[name].default,
            annotation=fields[name].annotation,
        )
        for name in dict.fromkeys([*positional, *fields])
    ]
    leading = inspect.Signature([*parameters[: len(positional)], parameter("others", parameter.VAR_KEYWORD)])
    parameters += [parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=t) for name, t in CONTROLS.items()]

    def decorate(run: Callable[[Any], Result]) -> Callable[..., Result]:
        @wraps(run)
        def public(*arguments: Any, on_event: Any = None, stop: Any = None, **keywords: Any) -> Result:
            given = leading.bind(*arguments, **keywords).arguments
            given |= given.pop("others", {})
            given = {name: value for name, value in given.items() if value is not None or name not in fields}
            for name, value in (("on_event", on_event), ("stop", getattr(stop, "is_set", stop))):
                if value is not None and not callable(value):
                    raise LatentsmithError(f"{name} = {value!r:.80}: it should be a function.")
            for name in given.keys() & {"config", "report"} & fields.keys():  # `read` takes these before the others.
                given[name] = of_type(Location, name, given[name])
            with job(on_event, stop):
                return run((read or kind.given)(**given))

        vars(public).update(__signature__=inspect.signature(run).replace(parameters=parameters), settings=kind)
        return public

    return decorate


def of_type(kind: Any, name: str, value: Any) -> Any:
    """For an argument of a public function that is not one of a class of settings."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise LatentsmithError(f"{name} = {value!r:.80}: {complaint(error.errors()[0])}.") from error


def _as_path(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a path cannot hold a null character")
    if info.context and isinstance(value, str):
        info.context(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, BeforeValidator(_as_path)]
Text = Annotated[str, BeforeValidator(lambda v: well_formed(v) if isinstance(v, str) else v)]
Listed = BeforeValidator(listed)
Precision = Literal["float32", "bfloat16", "float16"]
Quantization = Literal["none", "int8", "fp8", "nf4"]

SOURCE = Field(description="The images: a folder, a table, a tar, a pattern or a URL.")
MODEL = Field(description="An alias such as klein-4b or sd15, a Hub id, a diffusers folder, a checkpoint or a run.")
StorePath = Annotated[
    Location | None, Field(description="The cache's folder or URL. By default ~/.cache/latentsmith/store.")
]
Vae = Annotated[Location | None, Field(description="A VAE in place of the model's: a folder, a file or a Hub id.")]
TEXT_ENCODER = Field(description="Another text encoder to use: a folder, a file or a Hub id; may be repeated.")
TextEncoders = Annotated[Sequence[Location], Listed, Flag(list[str]), TEXT_ENCODER]
ModelYaml = Annotated[
    Location | None,
    Field(description="The original YAML of a single-file checkpoint. By default one of the same name beside it."),
]
ReleaseName = Annotated[
    str | None,
    Field(description="The alias of the model that a single file is, such as z-image-turbo. By default the base."),
]
ModelsDir = Annotated[
    Location | None,
    Field(description="ComfyUI's models folder, to look in before the Hub. By default $LATENTSMITH_MODELS_DIR."),
]
ClipSkip = Annotated[
    int | None,
    Field(ge=1, description="Read CLIP's Nth layer from the end, as the web UIs count: 2 for most anime checkpoints."),
    BeforeValidator(lambda value: -value if isinstance(value, int) and value < 0 else value),  # As ComfyUI writes it.
]
MaxTokenLength = Annotated[
    Literal[75, 150, 225] | None,
    Field(description="The tokens of a caption or prompt that CLIP reads, in chunks of 75 as kohya does."),
]
Spacing = Annotated[
    Literal["leading", "trailing", "linspace"] | None,
    Field(description="How a UNet's sampling steps are placed. Turbo and Lightning models and LoRAs need trailing."),
]
AsText = BeforeValidator(lambda value: value and str(value))  # For a `torch.device`.
DeviceName = Annotated[
    str | None, AsText, Field(description="cpu, mps, cuda or cuda:N. By default the best that there is.")
]
Dtype = Annotated[
    Precision | None, Field(description="The precision to compute in. By default 16 bits on a GPU, and 32 on a CPU.")
]


class EncoderMemorySettings(Settings):
    """How the text encoder and the VAE are fitted to the device."""

    memory: float | None = Field(default=None, gt=0, le=100_000)
    """The gigabytes of the device's memory to fit within. By default what is free."""
    quantize_text: Quantization | None = None
    """Hold the text encoder's blocks in fewer bits. By default only if memory requires it."""
    offload_text: float | None = Field(default=None, ge=0, le=1)
    """The share of the text encoder's blocks to stream from CPU memory. By default what memory requires."""
    vae_tile: int | None = Field(default=None, gt=0)
    """Run the VAE on overlapping tiles of this many pixels, such as 512."""


class ModelMemorySettings(EncoderMemorySettings):
    """And the denoiser."""

    quantize: Quantization | None = None
    """Hold the denoiser's blocks in fewer bits. By default only if memory requires it."""
    w8a8: Literal["off", "forward", "both"] | None = None
    """Multiply 8-bit weights by 8-bit activations in the forward pass, or in both. The weights are int8 or fp8."""
    offload: float | None = Field(default=None, ge=0, le=1)
    """The share of the denoiser's blocks to stream from CPU memory. By default what memory requires."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Compile the denoiser's blocks. By default only to train for long enough, on an NVIDIA card with Triton."""
