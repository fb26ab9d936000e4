"""The settings of `cache`, `embed` and `CachedDataset`."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field, SkipValidation

from latentsmith.data.settings import Preprocessing
from latentsmith.settings import (
    MODEL,
    SOURCE,
    AsText,
    ClipSkip,
    Dtype,
    EncoderMemorySettings,
    Flag,
    Location,
    MaxTokenLength,
    ModelsDir,
    ModelYaml,
    ReleaseName,
    Settings,
    StorePath,
    TextEncoders,
    Vae,
)

MAX_BATCH = 4096  # Decoded images wait in memory until their batch is full.


class DeviceSettings(Settings):
    device: Annotated[str | None, AsText] = None
    """cpu, mps, cuda, or a list like cuda:0,cuda:2. By default every GPU."""
    dtype: Dtype = None


class ExecutorSettings(DeviceSettings):
    """Where the encoders run, and in what precision."""

    ray: str | None = None
    """Run on the Ray cluster at HOST:PORT, or auto for this node's."""
    workers: int | None = Field(default=None, gt=0)
    """Ray workers. By default one for each GPU, or for each node."""


class CachedDatasetSettings(DeviceSettings, Preprocessing):
    source: Annotated[Location, SOURCE]
    model: Annotated[Location, MODEL]
    store: StorePath = None
    vae: Vae = None
    text_encoder: TextEncoders = ()
    models_dir: ModelsDir = None
    clip_skip: ClipSkip = None
    max_token_length: MaxTokenLength = None
    release: ReleaseName = None


class CacheSettings(EncoderMemorySettings, ExecutorSettings, CachedDatasetSettings):
    model_yaml: ModelYaml = None
    no_text: bool = False
    """Store only the latents."""
    batch_size: int | None = Field(default=None, gt=0, le=MAX_BATCH)
    """Images or captions in one pass. By default it suits the device. It halves if memory runs out."""
    part: Annotated[str | tuple[int, int] | None, Flag(str | None)] = None
    """I/N: do one of N shares of the source, as one task of a job array."""
    output_dir: Location | None = None
    """Also write shard-000000.pt and so on here, from square crops, 1024 px by default."""
    cache_dir: Location | None = None
    """Where to keep downloaded weights."""
    seed: int = Field(default=0, ge=-(2**63), lt=2**64)
    """Decides the sample from each image's posterior that the .pt shards hold."""


class EmbedSettings(ExecutorSettings):
    captions: SkipValidation[str | os.PathLike[str] | Iterable[str]]
    """A txt, json, jsonl, csv or parquet file, a dataset, or an earlier file of embeddings."""
    model: Annotated[Location, MODEL]
    out: Location | None = None
    """A .safetensors file, or a .pkl for Cosmos."""
    pooling: Literal["full_concat", "mean_pooling", "pool_every_n_layers_and_concat"] | None = None
    """How a language model's layers are standardised and combined. Reason1's default is full_concat."""
    layers: str | Sequence[int] | None = None
    """The layers of a language model to read, such as 9,18,27. 0 is the embeddings and -1 the last."""
    length: int | None = Field(default=None, gt=0)
    """The tokens that a text encoder by itself pads and truncates to. By default 512."""
    text_encoder: TextEncoders = ()
    models_dir: ModelsDir = None
    clip_skip: ClipSkip = None
    max_token_length: MaxTokenLength = None
    model_yaml: ModelYaml = None
    release: ReleaseName = None
    force: bool = False
    """Overwrite --out, even if it is not an earlier result of this command or has been changed."""
    store: StorePath = None
