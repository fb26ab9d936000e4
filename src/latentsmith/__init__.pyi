# Written by scripts/make_reference.py.
# ruff: noqa
# fmt: off
from PIL.Image import Image
from collections.abc import Callable, Iterable, Mapping, Sequence
from latentsmith.api import Pipeline as Pipeline
from latentsmith.data.dataset import Dataset
from latentsmith.diagnostics.summary import DoctorSummary
from latentsmith.errors import LatentsmithError as LatentsmithError
from latentsmith.events.types import Event
from latentsmith.precompute.dataset import CachedDataset as _CachedDataset
from latentsmith.precompute.embed import Embeddings
from latentsmith.precompute.embedding_files import read_embeddings as read_embeddings
from latentsmith.precompute.job import CacheSummary
from latentsmith.preflight.summary import CheckSummary
from latentsmith.sharing.upload import PublishSummary
from latentsmith.training.train import TrainSummary
from typing import Any, Literal
import os
import threading

__version__: str
_Path = str | os.PathLike[str]
_Paths = _Path | Sequence[_Path]
_Dtype = Literal['float32', 'bfloat16', 'float16']
_Quantization = Literal['none', 'int8', 'fp8', 'nf4']
_Listener = Callable[[Event], object]
_Stop = Callable[[], bool] | threading.Event

def train(
    source: _Path | None = ..., model: _Path | None = ..., out: _Path | None = ..., *, vae: _Path | None = ...,
    text_encoder: _Paths | None = ..., model_yaml: _Path | None = ..., release: str | None = ...,
    models_dir: _Path | None = ..., clip_skip: int | None = ..., max_token_length: Literal[75, 150, 225] | None = ...,
    spacing: Literal['leading', 'trailing', 'linspace'] | None = ..., training_adapter: _Path | None = ...,
    trigger: str | None = ..., default_caption: str | None = ..., caption_extension: str | None = ...,
    metadata_file: _Path | None = ..., resolution: int | str | Sequence[int] | None = ..., square: bool = ...,
    flip: bool = ..., caption_variants: bool = ..., caption_wildcards: bool = ...,
    caption_replace: str | Sequence[str] | None = ..., shuffle_tags: int = ..., keep_tags: int = ...,
    keep_tokens_separator: str | None = ..., secondary_separator: str | None = ..., caption_separator: str = ...,
    caption_prefix: str = ..., caption_suffix: str = ..., references: _Paths | None = ...,
    match_target_size: bool = ..., masks: _Path | None = ..., repeats: int | None = ..., caption_dropout: float = ...,
    datasets: Sequence[Mapping[str, Any]] = ..., regularisation: _Path | None = ...,
    regularisation_caption: str | None = ..., regularisation_weight: float = ...,
    holdout: _Path | int | Sequence[_Path] = ..., batch_size: int = ..., accumulate: int = ...,
    store: _Path | None = ..., adapter: str = ..., rank: int = ..., alpha: float | None = ..., convolutions: bool = ...,
    conv_rank: int | None = ..., conv_alpha: float | None = ..., lokr_factor: int | None = ...,
    only_layers: str | Sequence[str] | None = ..., skip_layers: str | Sequence[str] | None = ...,
    init_lora: _Path | None = ..., full: bool = ..., steps: int = ..., epochs: int | None = ..., optimizer: str = ...,
    optimizer_args: str | Sequence[str] | None = ..., lr: float | None = ..., text_encoder_lr: float | None = ...,
    lr_schedule: Literal['constant', 'linear', 'cosine', 'cosine-restarts'] = ..., lr_cycles: int = ...,
    warmup: int | float = ..., weight_decay: float = ..., max_grad_norm: float = ..., ema: float | None = ...,
    timesteps: Literal['uniform', 'logit-normal', 'shifted', 'shifted-uniform'] | None = ..., guidance: float = ...,
    min_snr: float | None = ..., noise_offset: float = ..., preserve: bool = ..., preserve_class: str | None = ...,
    preserve_prompt: str | Sequence[str] | None = ..., preserve_weight: float = ..., from_run: _Path | None = ...,
    save_every: int = ..., save_every_epochs: int | None = ..., keep_loras: int | None = ...,
    keep_states: int | None = ..., save_dtype: _Dtype | None = ..., validate_every: int = ..., score: bool = ...,
    score_model: _Path | None = ...,
    log_with: Literal['tensorboard', 'wandb'] | Sequence[Literal['tensorboard', 'wandb']] | None = ...,
    preview_every: int = ..., preview_every_epochs: int | None = ..., preview_prompt: str | Sequence[str] | None = ...,
    preview_reference: _Paths | None = ..., preview_steps: int = ..., preview_model: _Path | None = ...,
    previews: Sequence[Mapping[str, Any]] = ..., memory: float | None = ..., quantize_text: _Quantization | None = ...,
    offload_text: float | None = ..., vae_tile: int | None = ..., quantize: _Quantization | None = ...,
    w8a8: Literal['off', 'forward', 'both'] | None = ..., offload: float | None = ...,
    compile: Literal['auto', 'on', 'off'] = ..., device: str | None = ..., dtype: _Dtype | None = ...,
    parallel: Literal['ddp', 'fsdp'] | None = ..., gradient_checkpointing: bool | None = ..., no_text: bool = ...,
    seed: int = ..., config: _Path | None = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> TrainSummary:
    """Train a LoRA, or with `full=True` a whole denoiser. The same call resumes."""

def check(
    source: _Path | None = ..., model: _Path | None = ..., *, vae: _Path | None = ...,
    text_encoder: _Paths | None = ..., model_yaml: _Path | None = ..., release: str | None = ...,
    models_dir: _Path | None = ..., clip_skip: int | None = ..., max_token_length: Literal[75, 150, 225] | None = ...,
    spacing: Literal['leading', 'trailing', 'linspace'] | None = ..., training_adapter: _Path | None = ...,
    trigger: str | None = ..., default_caption: str | None = ..., caption_extension: str | None = ...,
    metadata_file: _Path | None = ..., resolution: int | str | Sequence[int] | None = ..., square: bool = ...,
    flip: bool = ..., caption_variants: bool = ..., caption_wildcards: bool = ...,
    caption_replace: str | Sequence[str] | None = ..., shuffle_tags: int = ..., keep_tags: int = ...,
    keep_tokens_separator: str | None = ..., secondary_separator: str | None = ..., caption_separator: str = ...,
    caption_prefix: str = ..., caption_suffix: str = ..., references: _Paths | None = ...,
    match_target_size: bool = ..., masks: _Path | None = ..., repeats: int | None = ..., caption_dropout: float = ...,
    datasets: Sequence[Mapping[str, Any]] = ..., regularisation: _Path | None = ...,
    regularisation_caption: str | None = ..., regularisation_weight: float = ...,
    holdout: _Path | int | Sequence[_Path] = ..., batch_size: int = ..., accumulate: int = ...,
    store: _Path | None = ..., adapter: str = ..., rank: int = ..., alpha: float | None = ..., convolutions: bool = ...,
    conv_rank: int | None = ..., conv_alpha: float | None = ..., lokr_factor: int | None = ...,
    only_layers: str | Sequence[str] | None = ..., skip_layers: str | Sequence[str] | None = ...,
    init_lora: _Path | None = ..., full: bool = ..., steps: int = ..., epochs: int | None = ..., optimizer: str = ...,
    optimizer_args: str | Sequence[str] | None = ..., lr: float | None = ..., text_encoder_lr: float | None = ...,
    lr_schedule: Literal['constant', 'linear', 'cosine', 'cosine-restarts'] = ..., lr_cycles: int = ...,
    warmup: int | float = ..., weight_decay: float = ..., max_grad_norm: float = ..., ema: float | None = ...,
    timesteps: Literal['uniform', 'logit-normal', 'shifted', 'shifted-uniform'] | None = ..., guidance: float = ...,
    min_snr: float | None = ..., noise_offset: float = ..., preserve: bool = ..., preserve_class: str | None = ...,
    preserve_prompt: str | Sequence[str] | None = ..., preserve_weight: float = ..., out: _Path | None = ...,
    from_run: _Path | None = ..., save_every: int = ..., save_every_epochs: int | None = ...,
    keep_loras: int | None = ..., keep_states: int | None = ..., save_dtype: _Dtype | None = ...,
    validate_every: int = ..., score: bool = ..., score_model: _Path | None = ...,
    log_with: Literal['tensorboard', 'wandb'] | Sequence[Literal['tensorboard', 'wandb']] | None = ...,
    preview_every: int = ..., preview_every_epochs: int | None = ..., preview_prompt: str | Sequence[str] | None = ...,
    preview_reference: _Paths | None = ..., preview_steps: int = ..., preview_model: _Path | None = ...,
    previews: Sequence[Mapping[str, Any]] = ..., memory: float | None = ..., quantize_text: _Quantization | None = ...,
    offload_text: float | None = ..., vae_tile: int | None = ..., quantize: _Quantization | None = ...,
    w8a8: Literal['off', 'forward', 'both'] | None = ..., offload: float | None = ...,
    compile: Literal['auto', 'on', 'off'] = ..., device: str | None = ..., dtype: _Dtype | None = ...,
    parallel: Literal['ddp', 'fsdp'] | None = ..., gradient_checkpointing: bool | None = ..., no_text: bool = ...,
    seed: int = ..., config: _Path | None = ..., report: _Path | None = ..., on_event: _Listener | None = ...,
    stop: _Stop | None = ...
) -> CheckSummary:
    """Say what `train` would find, download, write and need with the same arguments. No weights are loaded."""

def caption(
    source: _Path, *, model: _Path | None = ..., style: Literal['sentence', 'detailed', 'tags'] | None = ...,
    instruction: str | None = ..., trigger: str | None = ..., subject: str | None = ..., overwrite: bool = ...,
    caption_extension: str | None = ..., references: _Paths | None = ..., masks: _Path | None = ...,
    max_tokens: int | None = ..., max_size: int | None = ..., batch_size: int | None = ..., device: str | None = ...,
    dtype: _Dtype | None = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> dict[str, Any]:
    """Write a caption beside each image that lacks one. The result has the new `captions`, by their images' names."""

def cache(
    source: _Path, model: _Path, *, trigger: str | None = ..., default_caption: str | None = ...,
    caption_extension: str | None = ..., metadata_file: _Path | None = ...,
    resolution: int | str | Sequence[int] | None = ..., square: bool = ..., flip: bool = ...,
    caption_variants: bool = ..., caption_wildcards: bool = ..., caption_replace: str | Sequence[str] | None = ...,
    shuffle_tags: int = ..., keep_tags: int = ..., keep_tokens_separator: str | None = ...,
    secondary_separator: str | None = ..., caption_separator: str = ..., caption_prefix: str = ...,
    caption_suffix: str = ..., references: _Paths | None = ..., match_target_size: bool = ...,
    masks: _Path | None = ..., device: str | None = ..., dtype: _Dtype | None = ..., store: _Path | None = ...,
    vae: _Path | None = ..., text_encoder: _Paths = ..., models_dir: _Path | None = ..., clip_skip: int | None = ...,
    max_token_length: Literal[75, 150, 225] | None = ..., release: str | None = ..., ray: str | None = ...,
    workers: int | None = ..., memory: float | None = ..., quantize_text: _Quantization | None = ...,
    offload_text: float | None = ..., vae_tile: int | None = ..., model_yaml: _Path | None = ..., no_text: bool = ...,
    batch_size: int | None = ..., part: str | tuple[int, int] | None = ..., output_dir: _Path | None = ...,
    cache_dir: _Path | None = ..., seed: int = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> CacheSummary:
    """Encode whatever the store lacks. A damaged tar or table raises, but only after all the rest is cached."""

def embed(
    captions: _Path | Iterable[str], model: _Path, *, device: str | None = ..., dtype: _Dtype | None = ...,
    ray: str | None = ..., workers: int | None = ..., out: _Path | None = ...,
    pooling: Literal['full_concat', 'mean_pooling', 'pool_every_n_layers_and_concat'] | None = ...,
    layers: str | Sequence[int] | None = ..., length: int | None = ..., text_encoder: _Paths = ...,
    models_dir: _Path | None = ..., clip_skip: int | None = ..., max_token_length: Literal[75, 150, 225] | None = ...,
    model_yaml: _Path | None = ..., release: str | None = ..., force: bool = ..., store: _Path | None = ...,
    on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> Embeddings:
    """Embed a list of captions, or those of a file or dataset. `out` also gets them, as safetensors or a pickle."""

def sample(
    model: _Path, prompt: str | Sequence[str] | None = ..., *, out: _Path | None = ...,
    size: str | int | tuple[int, int] | None = ..., steps: int | None = ..., guidance: float | None = ...,
    negative: str = ..., sampler: Literal['euler', 'euler-a', 'dpmpp-2m', 'ddim', 'lcm'] | None = ...,
    seed: int | str | Sequence[int] = ..., trigger: str | None = ..., device: str | None = ...,
    lora: _Path | tuple[_Path, float] | Sequence[_Path | tuple[_Path, float]] = ..., vae: _Path | None = ...,
    text_encoder: _Paths = ..., model_yaml: _Path | None = ..., release: str | None = ...,
    models_dir: _Path | None = ..., clip_skip: int | None = ..., max_token_length: Literal[75, 150, 225] | None = ...,
    spacing: Literal['leading', 'trailing', 'linspace'] | None = ..., memory: float | None = ...,
    quantize_text: _Quantization | None = ..., offload_text: float | None = ..., vae_tile: int | None = ...,
    quantize: _Quantization | None = ..., w8a8: Literal['off', 'forward', 'both'] | None = ...,
    offload: float | None = ..., compile: Literal['auto', 'on', 'off'] = ..., prompt_file: _Path | None = ...,
    checkpoint: _Path | int | Sequence[_Path | int] | None = ...,
    lora_strength: float | str | Sequence[float] | None = ..., init_image: _Path | Image | None = ...,
    strength: float = ..., reference: _Path | Image | Sequence[_Path | Image] = ...,
    match_target_size: bool | None = ..., refiner: _Path | None = ..., refine_from: float = ...,
    dtype: _Dtype | None = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> Image:
    """Generate an image, and write it to `out` if given. `info["settings"]` of the result says how it was made."""

def export(
    model: _Path, *, to: str, out: _Path | None = ...,
    lora: _Path | tuple[_Path, float] | Sequence[_Path | tuple[_Path, float]] = ..., vae: _Path | None = ...,
    text_encoder: _Paths = ..., model_yaml: _Path | None = ..., release: str | None = ...,
    models_dir: _Path | None = ..., clip_skip: int | None = ..., max_token_length: Literal[75, 150, 225] | None = ...,
    spacing: Literal['leading', 'trailing', 'linspace'] | None = ..., no_verify: bool = ..., dtype: _Dtype | None = ...,
    size: str | int | tuple[int, int] | Sequence[str | int | tuple[int, int]] = ..., bits: int | None = ...,
    device: str | None = ..., weights_url: str | None = ..., text_encoder_bits: int | None = ...,
    denoiser_bits: int | None = ..., references: int | None = ..., title: str | None = ..., trigger: str | None = ...,
    example: str | Sequence[str] = ..., rank: int | None = ..., no_training_metadata: bool = ...,
    components: str | Sequence[str] = ..., batch_size: int | None = ...,
    attention: Literal['original', 'split-einsum', 'split-einsum-v2'] | None = ...,
    layout: Literal['apple', 'comfy'] | None = ..., target_psnr: float | int | None = ..., chunks: bool = ...,
    controlnet: _Paths = ..., controlnet_inputs: bool = ..., compile: bool = ..., on_event: _Listener | None = ...,
    stop: _Stop | None = ...
) -> dict[str, Any]:
    """Write `model`, with its LoRAs, in the format `to`. The summary says what was written, and how it was checked."""

def inspect(
    file: _Path, *, on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> dict[str, Any]:
    """Tell what a LoRA, a model, a run or an export is, from its header or configs. No weights are read."""

def publish(
    run: _Path, *, to: str, public: bool = ..., lora: _Path | None = ..., no_previews: bool = ...,
    weights_to: str | None = ..., base_model: str | None = ..., license: str | None = ..., force: bool = ...,
    dry_run: bool = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> PublishSummary:
    """Upload a run's LoRA and a model card to the Hub, or a WebGPU export as a Space. It is private unless `public`."""

def compile(
    export: _Path, *, no_verify: bool = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> dict[str, Any]:
    """On a Mac, compile the packages of a Core ML export into its Resources folder, and run what was compiled."""

def verify(
    export: _Path, *, slow: bool = ..., on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> dict[str, Any]:
    """Run an export on this machine. Raises `LatentsmithError` unless it ran and matched PyTorch's stored results."""

def doctor(
    *, speed: bool = ..., model: _Path = ..., resolution: int | None = ..., only: str | Sequence[str] = ...,
    gradient_checkpointing: bool = ..., minutes: float = ..., device: str | None = ..., dtype: _Dtype | None = ...,
    on_event: _Listener | None = ..., stop: _Stop | None = ...
) -> DoctorSummary:
    """Check that this machine computes correctly, or with `speed`, time `model` on it. Nothing is downloaded."""

def open_dataset(
    source: _Path, *, trigger: str | None = ..., default_caption: str | None = ..., caption_extension: str | None = ...,
    metadata_file: _Path | None = ..., resolution: int | str | Sequence[int] | None = ..., square: bool = ...,
    flip: bool = ..., caption_variants: bool = ..., caption_wildcards: bool = ...,
    caption_replace: str | Sequence[str] | None = ..., shuffle_tags: int = ..., keep_tags: int = ...,
    keep_tokens_separator: str | None = ..., secondary_separator: str | None = ..., caption_separator: str = ...,
    caption_prefix: str = ..., caption_suffix: str = ..., references: _Paths | None = ...,
    match_target_size: bool = ..., masks: _Path | None = ...
) -> Dataset:
    """Open a folder, a table, a tar, a glob or brace pattern, or an fsspec URL."""

class CachedDataset(_CachedDataset):
    def __init__(self,
        source: _Path, model: _Path, *, trigger: str | None = ..., default_caption: str | None = ...,
        caption_extension: str | None = ..., metadata_file: _Path | None = ...,
        resolution: int | str | Sequence[int] | None = ..., square: bool = ..., flip: bool = ...,
        caption_variants: bool = ..., caption_wildcards: bool = ..., caption_replace: str | Sequence[str] | None = ...,
        shuffle_tags: int = ..., keep_tags: int = ..., keep_tokens_separator: str | None = ...,
        secondary_separator: str | None = ..., caption_separator: str = ..., caption_prefix: str = ...,
        caption_suffix: str = ..., references: _Paths | None = ..., match_target_size: bool = ...,
        masks: _Path | None = ..., device: str | None = ..., dtype: _Dtype | None = ..., store: _Path | None = ...,
        vae: _Path | None = ..., text_encoder: _Paths = ..., models_dir: _Path | None = ..., clip_skip: int | None = ...,
        max_token_length: Literal[75, 150, 225] | None = ..., release: str | None = ..., on_event: _Listener | None = ...,
        stop: _Stop | None = ...
    ) -> None:
        """A torch Dataset that caches whatever is missing, then serves samples in source order with no model in memory."""
