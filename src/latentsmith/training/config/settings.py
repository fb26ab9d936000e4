"""Training's settings, in the groups that its parts are given. Flags, file keys and Python keywords are flat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, field_serializer

from latentsmith.data.settings import Preprocessing
from latentsmith.settings import (
    MODEL,
    SOURCE,
    TEXT_ENCODER,
    ClipSkip,
    DeviceName,
    Flag,
    Listed,
    Location,
    MaxTokenLength,
    ModelMemorySettings,
    ModelsDir,
    ModelYaml,
    Precision,
    ReleaseName,
    Settings,
    Spacing,
    StorePath,
    Text,
    Vae,
    listed,
)

# Steps beyond this are a slip, and a factor beyond this overflows float32 before it could be found too large.
MAX_STEPS, MAX_FACTOR = 10**9, 1e30
OPTIMIZERS = ("adamw", "adamw8bit", "adafactor", "prodigy")
NONE, DISTILLED = "none", "distilled"  # Words in place of a training adapter or a preview model.
IN_EPOCHS = {"steps": "epochs", "save_every": "save_every_epochs", "preview_every": "preview_every_epochs"}
# These would tell a class's images that they show the subject.
NOT_FOR_REGULARISATION = dict.fromkeys(("trigger", "default_caption", "repeats")) | {
    "caption_prefix": "",
    "caption_suffix": "",
}


class SourceSettings(Preprocessing):
    """What each dataset of a run may set for itself."""

    source: Annotated[Location | None, SOURCE] = None
    repeats: int | None = Field(default=None, gt=0, le=100_000)
    """How often each image comes up in an epoch. By default once, or as a folder named like 10_cat says."""
    caption_dropout: float = Field(default=0.0, ge=0, le=1)
    """The share of samples that are trained on with an empty caption."""


class DatasetSettings(SourceSettings):
    """One `[[datasets]]` table. What it leaves out comes from the top level, but for its folders."""

    is_regularisation: bool = False
    """These images keep the model from forgetting: they get no trigger, and make up half of each epoch."""
    weight: float = Field(default=1.0, ge=0, le=MAX_FACTOR)
    """What the loss of these images is multiplied by."""


class PreviewPrompt(Settings):
    """One `[[previews]]` table. What it leaves out comes from the preview settings of the top level."""

    prompt: Text
    references: Annotated[list[Location] | None, Listed] = None
    negative: Text | None = None
    size: Annotated[str | None, BeforeValidator(lambda v: str(v) if isinstance(v, int) else v)] = None
    steps: int | None = Field(default=None, gt=0)
    guidance: float | None = Field(default=None, ge=0)
    seed: int | None = Field(default=None, ge=0, lt=2**62)


class ModelSettings(Settings):
    model: Annotated[Location | None, MODEL] = None
    vae: Vae = None
    text_encoder: Annotated[list[Location] | None, Listed, TEXT_ENCODER] = None
    model_yaml: ModelYaml = None
    release: ReleaseName = None
    models_dir: ModelsDir = None
    clip_skip: ClipSkip = None
    max_token_length: MaxTokenLength = None
    spacing: Spacing = None
    training_adapter: Location | None = None
    """A frozen LoRA that is on only while training: a file, a Hub id, or none. By default the model's usual one."""


def _count_or_names(value: Any) -> Any:
    items = listed(value)
    is_count = len(items or ()) == 1 and re.fullmatch(r"[-+]?[\d.]+", str(items[0]))
    return items[0] if is_count else items or 0


class DataSettings(SourceSettings):
    datasets: Annotated[list[DatasetSettings], Flag(None)] = Field(default=[])
    """In a file: more datasets, each a table with settings of its own."""
    regularisation: Location | None = None
    """Images of the subject's class, which make up half of each epoch and get no trigger."""
    regularisation_caption: Text | None = None
    """The caption of a regularisation image that has none."""
    regularisation_weight: float = Field(default=1.0, ge=0, le=MAX_FACTOR)
    """What the loss of regularisation images is multiplied by."""
    holdout: Annotated[NonNegativeInt | list[Location], BeforeValidator(_count_or_names), Flag(list[str] | int)] = 0
    """Images to validate on and not train on: how many, or a name; may be repeated. With 0, training images serve."""
    batch_size: int = Field(default=1, gt=0, le=65536)
    """Images in one pass of one process. A bucket with fewer makes a smaller batch. By default the recipe's."""
    accumulate: int = Field(default=1, gt=0, le=65536)
    """Batches in one optimizer step."""
    store: StorePath = None

    @field_serializer("datasets")
    def _tables(self, tables: list[Settings]) -> list[dict[str, Any]]:
        return _as_given(tables)

    @cached_property
    def all_datasets(self) -> list[DatasetSettings]:
        """The source, the `[[datasets]]` and the regularisation images, each with every setting filled in."""
        shared = self.model_dump(include=set(SourceSettings.model_fields))
        folders = {name: shared.pop(name) for name in ("source", "metadata_file", "references", "masks")}
        tables = [folders] * bool(self.source) + _as_given(self.datasets)
        if self.regularisation:
            own = {"default_caption": self.regularisation_caption, "weight": self.regularisation_weight}
            tables.append({"source": self.regularisation, "is_regularisation": True} | own)
        return [
            DatasetSettings.model_validate(
                shared | (NOT_FOR_REGULARISATION if table.get("is_regularisation") else {}) | table
            )
            for table in tables
        ]

    @property
    def triggers(self) -> list[str]:
        """As the captions have them."""
        return list(dict.fromkeys(filter(None, ((each.trigger or "").strip() for each in self.all_datasets))))


class AdapterSettings(Settings):
    adapter: str = "lora"
    """The kind of adapter: lora, lokr, loha or dora."""
    rank: int = Field(default=16, gt=0, le=4096)
    """The LoRA's rank. By default the recipe's."""
    alpha: float | None = Field(default=None, gt=0, le=MAX_FACTOR)
    """The LoRA is scaled by alpha / rank. By default the rank."""
    convolutions: bool = False
    """Adapt a UNet's 3×3 convolutions too (LoCon), to learn shapes faster. By default as the recipe says."""
    conv_rank: int | None = Field(default=None, gt=0, le=4096)
    """The rank of those convolutions, which it turns on. By default --rank."""
    conv_alpha: float | None = Field(default=None, gt=0, le=MAX_FACTOR)
    """Their alpha. By default they are scaled as the other layers are."""
    lokr_factor: int | None = Field(default=None, gt=0, le=4096)
    """The side of a LoKr's small matrix. By default as large as each layer allows."""
    only_layers: Annotated[list[str] | None, Listed] = None
    """Adapt only layers whose names contain this; may be repeated."""
    skip_layers: Annotated[list[str] | None, Listed] = None
    """Adapt no layers whose names contain this; may be repeated."""
    init_lora: Location | None = None
    """A LoRA file or a run to start from. Its layers keep their ranks."""
    full: bool = False
    """Train the whole denoiser in place of a LoRA, and write a diffusers folder."""


def _steps_or_share(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("it should be a whole number of steps, or a share of the run below 1")
    return value if value % 1 else int(value)


def _optimizer_name(value: str) -> str:
    if "." not in value and value.lower() not in OPTIMIZERS:
        raise ValueError(f"it should be {', '.join(OPTIMIZERS)}, or an import path such as torch.optim.SGD")
    return value if "." in value else value.lower()


class OptimizerSettings(Settings):
    steps: int = Field(default=1000, gt=0, le=MAX_STEPS)
    """Optimizer steps. Raise it to train a finished run further. By default the recipe's, for so many images."""
    epochs: int | None = Field(default=None, gt=0, le=MAX_STEPS)
    """Passes over the images and their repeats, in place of --steps."""
    optimizer: Annotated[str, AfterValidator(_optimizer_name)] = "adamw"
    """adamw, adamw8bit, adafactor or prodigy; or, but not in a file, any optimizer's import path."""
    optimizer_args: Annotated[list[str] | None, Listed] = None
    """An argument of the optimizer, as name=value; may be repeated."""
    lr: float | None = Field(default=None, gt=0, le=MAX_FACTOR)
    """The peak learning rate. By default the recipe's, or 1e-5 with --full, or 1 for Prodigy."""
    text_encoder_lr: float | None = Field(default=None, ge=0, le=MAX_FACTOR)
    """Also train the CLIP text encoders, at this peak rate."""
    lr_schedule: Literal["constant", "linear", "cosine", "cosine-restarts"] = "constant"
    """How the learning rate falls after warm-up. By default the recipe's."""
    lr_cycles: int = Field(default=1, gt=0, le=MAX_STEPS)
    """How many times the rate falls, with cosine-restarts."""
    warmup: Annotated[int | float, AfterValidator(_steps_or_share)] = Field(default=0, ge=0, le=MAX_STEPS)
    """Steps over which the learning rate rises to its peak. Below 1, that share of the run. By default the recipe's."""
    weight_decay: float = Field(default=0.01, ge=0, le=MAX_FACTOR)
    """Decoupled weight decay."""
    max_grad_norm: float = Field(default=1.0, ge=0, le=MAX_FACTOR)
    """Clip gradients to this norm; 0 for no clipping."""
    ema: float | None = Field(default=None, ge=0, lt=1)
    """Decay of the moving average of the weights that is saved; 0 for none. By default 0.999 with --full, or 0."""


class LossSettings(Settings):
    timesteps: Literal["uniform", "logit-normal", "shifted", "shifted-uniform"] | None = None
    """How a flow model's training times are drawn. By default shifted: logit-normal, noisier for large images."""
    guidance: float = Field(default=1.0, ge=0, le=MAX_FACTOR)
    """The guidance that a model which takes it as an input is given during training."""
    min_snr: float | None = Field(default=None, gt=0, le=MAX_FACTOR)
    """Weigh the loss by the signal-to-noise ratio, capped at this value; 5 is usual."""
    noise_offset: float = Field(default=0.0, ge=0, le=1)
    """Add this much noise to each channel's mean, to learn very dark and very bright images; 0.05 is usual."""


class PreservationSettings(Settings):
    preserve: bool = False
    """Keep what the base model does on prompts without the trigger. It needs no images."""
    preserve_class: Text | None = None
    """What the subject is, such as "dog". Captions with this in place of the trigger are kept as they were."""
    preserve_prompt: Annotated[list[Text] | None, Field(max_length=500), Listed] = None
    """Another prompt whose images should stay as they were; may be repeated."""
    preserve_weight: float = Field(default=2.0, ge=0, le=MAX_FACTOR)
    """What the loss on those prompts is multiplied by."""


class MemorySettings(ModelMemorySettings):
    device: DeviceName = None
    dtype: Precision | None = None
    """The precision to compute in. What is trained is kept in float32."""
    parallel: Literal["ddp", "fsdp"] | None = None
    """Whether several processes each hold the whole denoiser, or a slice. By default as accelerate was set, or ddp."""
    gradient_checkpointing: bool | None = None
    """Checkpoint every block, to save memory at a cost in time, or none. By default as many as memory requires."""
    no_text: bool = False
    """Store no text embeddings: keep the text encoder loaded, and encode captions during training."""


class PreviewSettings(Settings):
    preview_every: int = Field(default=250, ge=0)
    """Steps between previews, besides each checkpoint's; 0 for none."""
    preview_every_epochs: int | None = Field(default=None, gt=0, le=MAX_STEPS)
    """Epochs between previews, in place of --preview-every."""
    preview_prompt: Annotated[list[Text] | None, Listed] = None
    """A prompt to preview; may be repeated. By default two of the dataset's captions, with their references."""
    preview_reference: Annotated[list[Location] | None, Listed] = None
    """A reference image for every preview; may be repeated."""
    preview_steps: int = Field(default=20, gt=0)
    """The most sampling steps that a preview takes."""
    preview_model: Location | None = None
    """Another model to draw the previews with the LoRA: a model, distilled for this one's few-step sibling, or none."""
    previews: Annotated[list[PreviewPrompt], Flag(None)] = Field(default=[])
    """In a file: more previews, each a table of prompt, references, negative, size, steps, guidance and seed."""

    @field_serializer("previews")
    def _prompts(self, tables: list[Settings]) -> list[dict[str, Any]]:
        return _as_given(tables)


class OutputSettings(Settings):
    out: Location | None = None
    """The run folder. Give it again to resume."""
    from_run: Location | None = None
    """A run, or RUN@STEP, whose settings, weights, optimizer and history a new run starts with."""
    save_every: int = Field(default=250, gt=0)
    """Steps between checkpoints. By default the recipe's."""
    save_every_epochs: int | None = Field(default=None, gt=0, le=MAX_STEPS)
    """Epochs between checkpoints, in place of --save-every."""
    keep_loras: int | None = Field(default=None, gt=0)
    """How many of the latest checkpoints' LoRAs to keep, besides the best. By default all."""
    keep_states: int | None = Field(default=None, gt=0)
    """How many of the latest checkpoints keep their optimizer, for --from. By default all that have a LoRA, or two."""
    save_dtype: Precision | None = None
    """The precision of the saved weights. By default float32 for a LoRA, and --dtype for a whole model."""
    validate_every: int = Field(default=100, ge=0)
    """Steps between measurements of the loss on fixed noise, besides checkpoints. With 0, nothing is measured."""
    score: bool = False
    """Also score each checkpoint's previews for likeness to the subject and for near-copies of training images."""
    score_model: Location | None = None
    """The DINOv2 model that --score uses: a Hub id or a folder. By default facebook/dinov2-small."""
    log_with: Annotated[list[Literal["tensorboard", "wandb"]] | None, Listed] = None
    """Also send the metrics there; may be repeated."""


class TrainSettings(
    MemorySettings,
    PreviewSettings,
    OutputSettings,
    PreservationSettings,
    LossSettings,
    OptimizerSettings,
    AdapterSettings,
    DataSettings,
    ModelSettings,
):
    """All that a file can set, and that a run records. Fields are listed from the last of these groups to the first."""

    seed: int = Field(default=0, ge=0, lt=2**62)
    """Decides the adapter's start, the order of samples and all noise."""


class TrainKeywords(TrainSettings):
    config: Location | None = None
    """A TOML file of these settings, an ai-toolkit job, or kohya's or musubi's file. Flags override it."""


GROUPS: dict[str, type[Settings]] = {  # As the manual and the web interface list them. The last has all that is left.
    "The model": ModelSettings,
    "Data": DataSettings,
    "The adapter": AdapterSettings,
    "The optimizer": OptimizerSettings,
    "The loss": LossSettings,
    "Preservation": PreservationSettings,
    "Outputs": OutputSettings,
    "Previews": PreviewSettings,
    "Memory and devices": MemorySettings,
    "Others": TrainKeywords,
}


@dataclass(frozen=True)
class RunSettings:
    """A run's settings once their defaults are filled in. `flat` is what config.toml records."""

    flat: TrainSettings
    data: DataSettings
    adapter: AdapterSettings
    optimizer: OptimizerSettings
    loss: LossSettings
    preservation: PreservationSettings
    output: OutputSettings
    previews: PreviewSettings
    memory: MemorySettings
    seed: int

    @classmethod
    def of(cls, flat: TrainSettings) -> Self:
        stored = flat.save_dtype or (flat.dtype if flat.full else None) or "float32"
        output = flat.group(OutputSettings).model_copy(update={"save_dtype": stored})
        data, adapter, optimizer = flat.group(DataSettings), flat.group(AdapterSettings), flat.group(OptimizerSettings)
        loss, previews, memory = flat.group(LossSettings), flat.group(PreviewSettings), flat.group(MemorySettings)
        preservation = flat.group(PreservationSettings)
        return cls(flat, data, adapter, optimizer, loss, preservation, output, previews, memory, flat.seed)

    def in_steps(self, epoch: int) -> Self:
        """With all that was given in epochs of that many steps, or as a share of the run, in steps."""
        given = {name: getattr(self.flat, in_epochs) for name, in_epochs in IN_EPOCHS.items()}
        counts = {name: min(epochs * epoch, MAX_STEPS) for name, epochs in given.items() if epochs}
        if self.flat.warmup < 1:
            counts["warmup"] = int(self.flat.warmup * counts.get("steps", self.flat.steps))
        return self.updated(**counts, **dict.fromkeys(IN_EPOCHS.values()))

    def updated(self, **changes: Any) -> Self:
        return self.of(self.flat.model_copy(update=changes))


def _as_given(tables: Sequence[Settings]) -> list[dict[str, Any]]:
    return [table.model_dump(exclude_unset=True, exclude_none=True) for table in tables]
