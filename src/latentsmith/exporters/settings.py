"""The settings of each export target, and of `verify` and `compile`. None leaves the default to the target."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, SkipValidation

from latentsmith.sampling.settings import Size
from latentsmith.settings import Flag, Listed, Location, Precision, Settings

AttentionForm = Literal["original", "split-einsum", "split-einsum-v2"]
Layout = Literal["apple", "comfy"]


class TargetSettings(Settings):
    """What every target takes."""

    no_verify: bool = False
    """Do not run the result and compare it with PyTorch."""


class WeightFileSettings(TargetSettings):
    dtype: Precision | None = None
    """The precision to store. By default a model keeps its own, a LoRA is float32, and coreml is float16."""


class LoraFileSettings(WeightFileSettings):
    rank: int | None = Field(default=None, gt=0)
    """For comfy and kohya, reduce each layer to at most this rank by SVD, and report what is lost."""
    no_training_metadata: bool = False
    """For comfy and kohya, leave out how the LoRA was trained: its settings, image counts and captions' tags."""


class FixedShapeSettings(TargetSettings):
    size: Annotated[Size | Sequence[Size], SkipValidation, Flag(list[str])] = ()
    """For webgpu and coreml, a WIDTHxHEIGHT to generate at; may be repeated. By default the model's own."""
    bits: int | None = None
    """For webgpu, 16 (the default), 8 or 4 for each weight. For coreml, also 6 or 2."""
    device: str | None = None
    """For webgpu, where PyTorch fits the rounding and computes the checks. For coreml, gpu, ane or cpu."""


class WebGPUSettings(FixedShapeSettings):
    weights_url: str | None = None
    """For webgpu, where the page will find the files of its weights folder, if not beside it."""
    text_encoder_bits: int | None = None
    """For webgpu, 16, 8 or 4 for every layer of the text encoders. By default --bits, and more where it matters."""
    denoiser_bits: int | None = None
    """For webgpu, the same for the denoiser."""
    references: int | None = Field(default=None, ge=0)
    """For webgpu, the most reference images that the page takes, if the model does. By default as trained, or 1."""
    title: str | None = None
    """For webgpu, the page's title. By default the name of the run or the LoRA, or else its trigger."""
    trigger: str | None = None
    """For webgpu, the words that the page asks visitors to put in a prompt. By default the run's or the LoRA's."""
    example: Annotated[Sequence[str], Listed, Flag(list[str])] = ()
    """For webgpu, a prompt for the page to offer; may be repeated. By default those of --preview-prompt."""


class CoreMLSettings(FixedShapeSettings, WeightFileSettings):
    components: Annotated[Sequence[str], Listed, Flag(list[str])] = ()
    """For coreml, which to write, such as unet,vae_decoder. By default all."""
    batch_size: int | None = None
    """For coreml, the denoiser's batch. By default 2 for a UNet in Apple's layout, and otherwise 1."""
    attention: SkipValidation[AttentionForm | None] = None  # The target refuses it, and offers the nearest.
    """For coreml. The split forms are for the Neural Engine. By default it follows --device, model and size."""
    layout: Layout | None = None
    """For coreml, apple (the default) for Apple's pipelines and Mochi, or comfy for ComfyUI-CoreMLSuite."""
    target_psnr: Annotated[float | int | None, Flag(float | None)] = Field(default=None, gt=0)  # Hashed as given.
    """For coreml, pick the bits of each layer so that each network keeps this many decibels, such as 45."""
    chunks: bool = False
    """For coreml, cut the denoiser in two, for iPhones and iPads."""
    controlnet: Annotated[Sequence[Location], Listed, Flag(list[str])] = ()
    """For coreml, a ControlNet's folder, file or Hub id to convert as well; may be repeated."""
    controlnet_inputs: bool = False
    """For coreml, give the UNet inputs for a ControlNet's residuals."""
    compile: bool = False
    """For coreml, on a Mac, also build the Resources folder that Swift and Mochi load."""


class VerifySettings(Settings):
    export: Location
    """A folder that `export` wrote."""
    slow: bool = False
    """Run even a large model where the GPU is only emulated."""


class CompileSettings(TargetSettings):
    export: Location
    """A folder that `export --to coreml` wrote, on any system."""
