"""The settings of a model's configs that are used before a library has seen them, or that could exhaust a machine."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from latentsmith.errors import LatentsmithError

# Far above any released model's.
Depth = Annotated[int, Field(ge=0, le=1000)]
Size = Annotated[int, Field(gt=0, le=2**24)]
Positive = Annotated[float, Field(gt=0)]


class _ConfigLimits(BaseModel):
    """Any may be absent. The defaults here are never used."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    class_name: str = Field("", alias="_class_name")
    model_type: str = ""
    architectures: list[str] | None = None
    text_config: "_ConfigLimits" = Field(None)  # type: ignore[assignment]
    weight_map: dict[str, str] = {}

    num_layers: Depth | None = None
    num_hidden_layers: Depth = 0
    hidden_size: Size = 1
    d_model: Size = 1
    projection_dim: Size | None = None
    max_position_embeddings: Size | None = None
    vocab_size: Size | None = None

    in_channels: Size = 1
    latent_channels: Size = 1
    base_dim: Size = 1
    z_dim: Size = 1
    dim_mult: list[Size] = Field([], min_length=1, max_length=16)
    block_out_channels: list[Size] = Field([], min_length=1, max_length=16)
    sample_size: Size | Annotated[list[Size], Field(min_length=1)] | None = None
    scaling_factor: Positive = 1
    shift_factor: float | None = None
    latents_mean: list[float] | None = None
    latents_std: list[Positive] | None = None
    batch_norm_eps: float = 0

    num_train_timesteps: int = Field(1, gt=0, le=10**5)
    base_shift: float | None = None
    max_shift: float | None = None


def checked(config: dict[str, Any], name: object) -> dict[str, Any]:
    try:
        _ConfigLimits.model_validate(config)
    except ValidationError as error:
        fault = error.errors()[0]
        key = next(each for each in reversed(fault["loc"]) if each in (*_ConfigLimits.model_fields, "_class_name"))
        raise LatentsmithError(
            f"In {name}, {key} cannot be {fault['input']!r:.40}: {fault['msg'].replace('Input', 'it')}."
        ) from error
    return config
