"""What a family describes. It holds no weights, and loads its text side, VAE and denoiser separately."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from PIL import Image
from torch import nn

from latentsmith.checkpoints import ldm
from latentsmith.compute.devices import Placement, choose_placement
from latentsmith.diffusion.process import SAMPLER_OF, Process
from latentsmith.encoders.autoencoder import Autoencoder
from latentsmith.encoders.base import Conditioning
from latentsmith.encoders.clip import TOKEN_LENGTHS
from latentsmith.encoders.specs import TextModel
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.families.job_names import JobNames
from latentsmith.families.recipes import TrainingRecipe
from latentsmith.lora.keys import DENOISER, KeyMap, LoraFormat, LoraFormats, OriginalName, Suggest
from latentsmith.weights.component import Component, tokenizer_folder
from latentsmith.weights.loader import build_stock, check_weights, fill, stock_meta_model
from latentsmith.weights.locator import ModelFiles
from latentsmith.weights.repository import Download, Licence, Repository
from latentsmith.weights.single_file import Config, StateDictAdapter

DEFAULTS_FILE = "latentsmith.json"
SAFETY = ("safety_checker", "feature_extractor", "_")  # These change no image, or are not parts.
DEFAULT_TYPES: dict[str, Any] = {"steps": int, "guidance": int | float, "sampler": str, "clip_skip": int}
DEFAULT_TYPES |= {"max_token_length": int, "training": dict}
READING = ("clip_skip", "max_token_length")  # Those of them that say how text is read.

Box = tuple[int, int, int, int]  # Left, top, right and bottom.
Configs = dict[str, dict[str, Any]]  # Of a pipeline's networks, by folder.


@dataclass(frozen=True)
class ModelDefaults:
    """A model's defaults. Guidance is against a negative prompt, or an input of the denoiser, or not taken."""

    resolution: int
    steps: int
    guidance: float
    guided: Literal["against negative", "as input", "never"] = "against negative"
    sampler: str = "euler"
    zero_negative: bool = False  # With no negative prompt, guide against zeros and not against the empty text.
    trains_better_as: str | None = None  # Set for models that were distilled to take few steps.
    preview_resolution: int = 512  # The smallest at which it still generates well.
    training_adapter: str | None = None  # The frozen LoRA that it is usually trained with: a Hub id, or a file in one.
    distilled: str | None = None  # Of a base: the alias of the few-step model that takes the same LoRAs.
    advised_adapter: str | None = None  # A training adapter that is named to the user, and not used unasked.


class Release(NamedTuple):
    """A released model: its denoiser's sizes, and what a single file of its kind does not say about itself."""

    alias: str
    denoiser: Config
    pipeline: Config
    scheduler: Config
    vae: Config
    parts: Mapping[str, Config] = {}  # The sizes of its VAE and text encoders, by folder.


Layout = dict[
    str, tuple[str, StateDictAdapter]
]  # The prefix and the names that a single file gives each part, by its folder.


def side_of(sample_size: int | Sequence[int]) -> int:
    return sample_size if isinstance(sample_size, int) else min(sample_size)


def has_part(index: Config, folder: str) -> bool:
    """Whether a model_index.json names a class for that folder."""
    return isinstance(entry := index.get(folder), list) and any(isinstance(name, str) for name in entry)


def pipeline_index(name: str, *, diffusers: dict[str, str], transformers: dict[str, str]) -> Config:
    """A model_index.json, from the class of each part in each library."""
    libraries = {"diffusers": diffusers, "transformers": transformers}
    return {"_class_name": name} | {f: [lib, kind] for lib, parts in libraries.items() for f, kind in parts.items()}


def kohya_tags(module: str, version: str, architecture: str, implementation: str) -> dict[str, str]:
    spec = {"modelspec.architecture": f"{architecture}/lora", "modelspec.implementation": implementation}
    return {"ss_network_module": f"networks.{module}", "ss_base_model_version": version} | spec


class Origin(NamedTuple):
    """The full size of the photograph that an image was cut from, and where it was cut once it had been resized."""

    width: int
    height: int
    left: int
    top: int


def with_references(conditioning: Conditioning, references: Sequence[torch.Tensor]) -> Conditioning:
    return conditioning | {f"reference_{index}": latents for index, latents in enumerate(references)}


class Denoiser(nn.Module, ABC):
    """Wraps a diffusers network, whose module paths are the ones that LoRAs and saved models use."""

    skips_layers: ClassVar[bool] = False  # Whether a pass may leave some out, which then have no gradients.
    replaces: ClassVar[str] = ""  # Any part of diffusers' network that it always runs its own in place of.

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        self.dtype = next(network.parameters()).dtype

    @abstractmethod
    def forward(self, latents: torch.Tensor, time: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        """Normalised BCHW latents and one time per sample, to a float32 prediction of the same shape."""

    @abstractmethod
    def probe(self, generator: torch.Generator) -> torch.Tensor:
        """Its prediction for small random inputs, which need nothing of the model's other parts."""


class Family(ABC):
    """A kind of model. It can train and sample with only what has no default here."""

    name: ClassVar[str]
    aliases: ClassVar[dict[str, str]] = {}  # To a Hub id or a folder.
    licences: ClassVar[dict[str, Licence]] = {}  # By alias.
    denoiser_class: ClassVar[type[Denoiser]]
    # If its text varies in length, for exports: the same in fixed shapes, which hides the rows outside `TEXT_MASK`.
    masked_denoiser_class: ClassVar[type[Denoiser] | None] = None
    denoiser_folder: ClassVar[str]
    releases: ClassVar[tuple[Release, ...]] = ()
    tiny_release: ClassVar[Release | None] = None  # For `doctor` to check a device with in a moment.
    state_dict_adapter: ClassVar[StateDictAdapter | None] = None  # Of the denoiser, in single files and in LoRAs.
    vae_adapter: ClassVar[StateDictAdapter] = ldm.VAE  # And of its VAE, in single files.
    lora_formats: ClassVar[LoraFormats | None] = None  # By default only diffusers' own.
    lora_targets: ClassVar[str]  # Matches the path of each module that training adapts.
    convolution_targets: ClassVar[str | None] = None  # And those that `--convolutions` adds.
    training_recipe: ClassVar[TrainingRecipe] = TrainingRecipe()  # Unless the model states its own.
    job_names: ClassVar[tuple[JobNames, ...]] = ()
    takes_references: ClassVar[bool] = False  # As latents named `reference_0` and so on, in the conditioning.
    scales_references: ClassVar[bool] = False  # Whether it stretches them to the area of the image that it draws.
    usual_clip_skip: ClassVar[int] = 0  # The layer that it was trained on, from the end. 0 if it reads none.
    latent_statistics: ClassVar[tuple[str, ...]] = ()  # The keys of a VAE's config that its diffusers pipeline reads.
    packing: ClassVar[int] = 1  # The denoiser folds this many latent cells, squared, into a token.
    quantizes_badly: ClassVar[bool] = False  # If so, its denoiser is offloaded before it is quantized.

    def __init__(self, model_files: ModelFiles, suggest: Suggest | None = None) -> None:
        self.model_files, self._suggest = model_files, suggest
        self.denoiser_files = self.component(self.denoiser_folder)
        if self.clip_skip > 1 and not self.usual_clip_skip:
            raise LatentsmithError(f"{self.name} reads none of CLIP's hidden layers, so --clip-skip does not apply.")
        if self.max_token_length not in (None, *TOKEN_LENGTHS):
            raise LatentsmithError(f"max_token_length can be 75, 150 or 225, and not {self.max_token_length}.")
        if self.max_token_length and not self.usual_clip_skip:
            raise LatentsmithError(f"{self.name} does not read its tokens with CLIP, so leave out --max-token-length.")
        if model_files.named.get("spacing") and not self.process.has_spacing:
            raise LatentsmithError(f"The steps of {self.name} start from pure noise, so --spacing does not apply.")
        self._check_parts()

    def _check_parts(self) -> None:
        """Parts from the fallback repository are the family's own, and are not asked for until they are needed."""
        model_files, config = self.model_files, self.denoiser_files.config
        wanted = self.latent_channels(config)
        if not model_files.is_from_fallback("vae") and self.autoencoder.channels != wanted:
            raise LatentsmithError(
                f"The denoiser ({self.denoiser_files}) takes {wanted} latent channels, but {model_files.vae} gives "
                f"{self.autoencoder.channels}. Use a text-to-image model, with a VAE made for it."
            )
        folders = [encoder.files.folder for encoder in self.text.encoders]
        if model_files.parts.keys().isdisjoint(folders) or any(map(model_files.is_from_fallback, folders)):
            return
        for name, width in (("hidden", self.text_width(config)), ("pooled", config.get("pooled_projection_dim"))):
            if isinstance(width, int) and (given := self.text.shapes[name][-1]) != width:
                raise LatentsmithError(
                    f"The denoiser ({self.denoiser_files}) takes {name} text of width {width}, and is given {given} by "
                    f"{' and '.join(str(each.files) for each in self.text.encoders)}. Give its own --text-encoder."
                )

    @classmethod
    def latent_channels(cls, denoiser: Config) -> int:
        """Those that a denoiser of this config takes, before it packs them."""
        return int(denoiser.get("in_channels", 0)) // cls.packing**2

    @classmethod
    def text_width(cls, denoiser: Config) -> object:
        """Of the `hidden` that a denoiser of this config takes."""
        return denoiser.get("joint_attention_dim") or denoiser.get("cross_attention_dim")

    @classmethod
    @abstractmethod
    def recognises(cls, configs: Configs) -> bool: ...

    @abstractmethod
    def _defaults(self) -> ModelDefaults: ...

    @property
    @abstractmethod
    def text(self) -> TextModel: ...

    @property
    @abstractmethod
    def autoencoder(self) -> Autoencoder: ...

    @property
    @abstractmethod
    def process(self) -> Process: ...

    @cached_property
    def defaults(self) -> ModelDefaults:
        own = self._defaults()
        if SAMPLER_OF.get(self._scheduler_name) == "lcm":  # A consistency model was merged into it.
            own = replace(own, sampler="lcm")
        return replace(own, **{key: value for key, value in self.stated.items() if key not in (*READING, "training")})

    @cached_property
    def training(self) -> TrainingRecipe:
        if "training" not in self.stated:
            return self.training_recipe
        try:
            return TrainingRecipe.given(**{"source": f"its {DEFAULTS_FILE}"} | self.stated["training"])
        except LatentsmithError as error:
            raise LatentsmithError(
                f"In the training recipe of {self.model_files.repository.name}/{DEFAULTS_FILE}: {error}"
            ) from error

    @cached_property
    def stated(self) -> Config:
        """What the model's latentsmith.json says, or would with the flags that it was opened with."""
        flags = {key: value for key in READING if (value := self.model_files.named.get(key))}
        return read_defaults(self.model_files.repository) | flags

    @property
    def max_token_length(self) -> int | None:
        return self.stated.get("max_token_length")

    @property
    def clip_skip(self) -> int:
        return max(int(self.stated.get("clip_skip", 1)), 1)

    @property
    def size_multiple(self) -> int:
        return self.autoencoder.reduction * self.packing

    @cached_property
    def lora_keys(self) -> KeyMap:
        encoders = {encoder.files.folder: encoder.whole for encoder in self.text.encoders}
        return self.key_map({DENOISER: self.meta_denoiser, **encoders}, self._suggest)

    @classmethod
    def key_map(cls, builders: Mapping[str, Callable[[], nn.Module]], suggest: Suggest | None = None) -> KeyMap:
        formats = cls.lora_formats or LoraFormats(LoraFormat({DENOISER: f"{cls.denoiser_folder}."}, "A and B", False))
        fused = cls.state_dict_adapter.fused if cls.state_dict_adapter else {}
        return KeyMap(cls.denoiser_folder, formats, builders, cls._name_modules, suggest, fused)

    @classmethod
    def _name_modules(cls, paths: list[str]) -> dict[str, OriginalName]:
        """A module is named as single files name its weight."""
        keys = {path: f"{path}.weight" for path in paths}
        if not cls.state_dict_adapter or not cls.state_dict_adapter.naming:
            return {}
        naming = cls.state_dict_adapter.naming(keys.values())
        places = {path: naming(key) for path, key in keys.items()}
        return {
            path: OriginalName(name.removesuffix(".weight"), order, form == "halves swapped")
            for path, (name, order, form) in places.items()
        }

    @property
    def lora_tags(self) -> dict[str, str]:
        """The metadata that kohya's trainers would give its LoRAs."""
        return {}

    def layout(self, with_text: bool) -> Layout:
        """What a single file of this model holds. It may leave out the text encoders unless `with_text`."""
        raise LatentsmithError(f"{self.name} has no single-file format. Use --to diffusers.")

    @property
    def native_resolution(self) -> int:
        """As the model's own VAE states it, if it has one."""
        has_own = "vae/config.json" in self.model_files.repository.files
        vae = Component(self.model_files.repository, "vae") if has_own else self.model_files.vae
        return side_of(vae.config.get("sample_size") or 1024)

    def empty_denoiser(self) -> nn.Module:
        return build_stock(self.denoiser_files.config, self.denoiser_files)

    def meta_denoiser(self) -> nn.Module:
        return stock_meta_model(self.denoiser_files.config, self.denoiser_files)

    def check_configs(self, with_text: bool = True) -> None:
        """Refuse or name each way in which its configs would make diffusers' pipeline do otherwise."""
        self.process.check_scheduler(self._scheduler_name)
        if self.stated.get("clip_skip", usual := self.usual_clip_skip) < usual:
            note(f"{self.name} never reads CLIP's last layer, so --clip-skip 1 is the same as its usual {usual}.")
        used = ("scheduler", "vae", "tokenizer", self.denoiser_folder, *(e.files.folder for e in self.text.encoders))
        index = self.pipeline_config
        used += (tokenizer_folder("text_encoder", index),)
        parts = [folder for folder in index if has_part(index, folder) and not folder.startswith(used + SAFETY)]
        if parts:
            note(f"The model's {some(parts)} is not used.")
        for key in () if self.model_files.is_from_fallback("vae") else self.autoencoder.config_statistics:
            if key not in self.latent_statistics and self.model_files.vae.config.get(key):
                note(f"The {key} of {self.model_files.vae} is applied, and diffusers' pipeline would ignore it.")
        for encoder in self.text.encoders if with_text else ():
            if not self.model_files.is_from_fallback(encoder.files.folder):
                encoder.check_config()

    def check_weights(self) -> None:
        """Raise what loading any part would, from the headers of the files that are on this machine."""
        self.text.check_weights()
        self.autoencoder.check_weights()
        self.check_denoiser()

    def check_denoiser(self) -> None:
        check_weights(self.denoiser_files, self.meta_denoiser)

    def downloads(self) -> dict[str, Download]:
        """The weights that each part has still to fetch. A file that holds several parts counts for the first."""
        parts = [("denoiser", self.denoiser_files.downloads())]
        parts += [("VAE", self.model_files.vae.downloads())]
        parts += [("text encoder", each.files.downloads(each.reads)) for each in self.text.encoders]
        totals, counted = {name: Download() for name, _ in parts}, set[str]()
        for name, downloads in parts:
            for file in downloads.keys() - counted:
                counted.add(file)
                totals[name] = Download(totals[name].bytes + downloads[file].bytes, downloads[file].folder)
        return totals

    def load_denoiser(self, placement: Placement) -> Denoiser:
        return self.denoiser_class(fill(self.empty_denoiser(), self.denoiser_files, placement))

    def speed_up_training(self, network: nn.Module) -> None:
        """Swap in any faster way that the family has to compute the same gradients."""
        return

    def settings_conditioning(
        self, size: tuple[int, int], guidance: float, is_negative: bool, origin: Origin | None = None
    ) -> Conditioning:
        """The denoiser's conditioning besides the text, for one image. Only training images have an `origin`."""
        return {"guidance": torch.tensor(float(guidance))} if self.defaults.guided == "as input" else {}

    def pad_reference(self, image: Image.Image) -> tuple[torch.Tensor, Box] | None:
        """If its pipeline keeps a lone reference whole: the pixels that the VAE gets, and where the image is there."""
        return None

    def step_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        """The noise that a sampler adds between steps, drawn as the family's diffusers pipeline draws it."""
        return self.arrange_step_noise(torch.randn(shape, generator=generator))

    def arrange_step_noise(self, drawn: torch.Tensor) -> torch.Tensor:
        """Move each number, of noise that was drawn in the latents' shape, to where that pipeline would have it."""
        return drawn

    def dump_record(self, latents: torch.Tensor, conditioning: Conditioning) -> dict[str, torch.Tensor]:
        """One sample of `store dump`, as training scripts for this family expect it."""
        return {name: tensor.bfloat16() for name, tensor in ({"latents": latents} | conditioning).items()}

    def placement(self, device: str | None, dtype: str | None) -> Placement:
        return choose_placement(device, dtype, self.text.half_dtype)

    def component(self, folder: str) -> Component:
        return self.model_files.component(folder)

    @cached_property
    def pipeline_config(self) -> dict[str, Any]:
        return self.model_files.repository.read_json("model_index.json")

    @property
    def _scheduler_name(self) -> str:
        """diffusers goes by this, and not by the name in the scheduler's own config."""
        return str(self.pipeline_config["scheduler"][-1]) if has_part(self.pipeline_config, "scheduler") else ""

    @cached_property
    def scheduler_config(self) -> dict[str, Any]:
        config = self.component("scheduler").read_json("scheduler_config.json")
        spacing = self.model_files.named.get("spacing")
        return config | ({"timestep_spacing": spacing} if spacing else {})


def read_defaults(repository: Repository) -> Config:
    """Any model may carry its own sampling defaults and training recipe in a file of ours, which diffusers ignores."""
    if DEFAULTS_FILE not in repository.files:
        return {}
    defaults = repository.read_json(DEFAULTS_FILE)
    if wrong := [key for key, value in defaults.items() if not isinstance(value, DEFAULT_TYPES.get(key, ()))]:
        raise LatentsmithError(
            f"{repository.name}/{DEFAULTS_FILE} has an unknown or mistyped {wrong[0]!r}. "
            "It may set steps, clip_skip and max_token_length (whole numbers), guidance (a number), "
            "sampler (a name) and training (a table)."
        )
    return defaults
