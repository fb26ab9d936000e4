"""Training's settings. This one definition gives the flags, the TOML keys and the Python keywords."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from latentsmith.errors import LatentsmithError, did_you_mean, explain_os_errors
from latentsmith.runtime.files import PathLike, is_url
from latentsmith.runtime.runs import FORMAT
from latentsmith.runtime.text import decode_text, well_formed

MAX_FILE_BYTES = 10**6
Location = Annotated[str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Text = Annotated[str, BeforeValidator(lambda v: well_formed(v) if isinstance(v, str) else v)]
Texts = Annotated[list[Text] | None, BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class TrainSettings(BaseModel):
    """None stands for a default that comes from the model or the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    source: Location = None
    """The pictures: a folder, a table, a tar, a pattern or a URL."""
    model: Location = None
    """An alias, a Hub id or a diffusers folder."""
    out: Location = None
    """The run folder. Give it again to resume."""
    trigger: Text | None = None
    """Words to add to every caption, and the whole caption of a picture that has none."""
    resolution: int | None = Field(default=None, gt=0)
    """The side of the square bucket. By default the model's own."""
    square: bool = False
    """Crop every picture square, in place of aspect-ratio buckets."""
    steps: int = Field(default=1000, gt=0)
    """Optimizer steps. Raise it to train a finished run further."""
    batch_size: int = Field(default=1, gt=0, le=65536)
    """Pictures in one pass. A bucket with fewer makes a smaller batch."""
    accumulate: int = Field(default=1, gt=0, le=65536)
    """Batches in one optimizer step."""
    rank: int = Field(default=16, gt=0, le=4096)
    """The LoRA's rank."""
    alpha: float | None = Field(default=None, gt=0)
    """The LoRA is scaled by alpha / rank. By default the rank."""
    convolutions: bool = False
    """Adapt a UNet's 3×3 convolutions too (LoCon), which learns shapes and textures faster."""
    full: bool = False
    """Train the whole denoiser in place of a LoRA, and write a diffusers folder."""
    ema: float | None = Field(default=None, ge=0, lt=1)
    """Decay of the moving average of the weights that is saved; 0 for none. By default 0.999 with --full, or 0."""
    lr: float | None = Field(default=None, gt=0)
    """AdamW's peak learning rate. By default 1e-4, or 1e-5 with --full."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after warm-up."""
    warmup: int = Field(default=0, ge=0)
    """Steps over which the learning rate rises to its peak."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip gradients to this norm; 0 for no clipping."""
    caption_dropout: float = Field(default=0.0, ge=0, le=1)
    """The share of samples that are trained on with an empty caption."""
    seed: int = Field(default=0, ge=0, lt=2**62)
    """Decides the adapter's start, the order of samples and all noise."""
    save_every: int = Field(default=250, gt=0)
    """Steps between checkpoints."""
    validate_every: int = Field(default=100, ge=0)
    """Steps between measurements of the loss on fixed noise; 0 for none."""
    holdout: int = Field(default=0, ge=0)
    """Pictures to keep out of training and validate on. With 0, validation uses training pictures."""
    preview_every: int = Field(default=250, ge=0)
    """Steps between previews; 0 for none."""
    preview_prompt: Texts = None
    """A prompt to preview; may be repeated. By default two of the dataset's captions."""
    preview_steps: int = Field(default=20, gt=0)
    """The most sampling steps that a preview takes."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The precision to compute in. What is trained is kept in float32."""
    vae: Location = None
    """A folder or Hub id of a VAE to use in place of the model's."""
    device: str | None = None
    """cpu, mps, cuda or cuda:N. By default the best that there is."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. By default on for large models and pictures."""
    store: Location = None
    """The cache's folder or URL. By default ~/.cache/latentsmith/store."""

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("this setting is not a switch")
        return value


def gather_settings(given: Mapping[str, Any], config: PathLike | None) -> TrainSettings:
    """Keywords and flags, over the TOML file, over the defaults."""
    from_file = _read_file(Path(config).expanduser()) if config is not None else {}
    explicit = {
        key: value for key, value in given.items() if value is not None or key not in TrainSettings.model_fields
    }
    try:
        settings = TrainSettings(**from_file | explicit)
    except ValidationError as error:
        faults = [_describe(fault, "" if fault["loc"][0] in explicit else f" in {config}") for fault in error.errors()]
        raise LatentsmithError(" ".join(faults)) from error
    for name, flag in (("source", "SOURCE"), ("model", "--model"), ("out", "--out")):
        if not getattr(settings, name):
            raise LatentsmithError(f"Training needs {flag}, or the key {name!r} in a --config file.")
    return settings


def _describe(fault: Mapping[str, Any], where: str) -> str:
    key = str(fault["loc"][0])
    if fault["type"] != "extra_forbidden":
        return f"{key} = {fault['input']!r}{where}: {fault['msg'].replace('Input', 'it')}."
    if isinstance(fault["input"], dict):
        return f"Unknown section [{key}]{where}: settings go at the top level."
    return f"Unknown setting {key!r}{where}.{did_you_mean(key, TrainSettings.model_fields)}"


def _read_file(path: Path) -> dict[str, Any]:
    with explain_os_errors(f"read {path}"), path.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise LatentsmithError(f"{path} is over 1 MB, which no settings file is.")
    try:
        table = tomllib.loads(decode_text(data))
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if b"\\" in data else ""
        raise LatentsmithError(f"{path} is not valid TOML: {error}.{hint}") from error
    except ValueError as error:
        raise LatentsmithError(f"{path} {error}.") from error
    if "format" in table and path.name == "config.toml":  # A run's own record, which goes on with that run.
        table.setdefault("out", ".")
    if table.pop("format", FORMAT) != FORMAT:
        raise LatentsmithError(f"{path} was written by a newer latentsmith. Upgrade to read it.")
    settings: dict[str, Any] = {}
    for spelling, value in table.items():
        key = spelling.lower().replace("-", "_")
        if key in settings:
            raise LatentsmithError(f"{path} sets {key} twice.")
        settings[key] = _beside(path, key, value)
    return settings


def _beside(file: Path, key: str, value: Any) -> Any:
    """Paths in a file are relative to the file. A model may be an alias or a Hub id instead."""
    if (
        key not in ("source", "out", "store", "model", "vae")
        or not isinstance(value, str)
        or not value
        or is_url(value)
    ):
        return value
    path = os.path.join(file.parent, os.path.expanduser(value))
    return value if key in ("model", "vae") and not os.path.exists(path) else path
