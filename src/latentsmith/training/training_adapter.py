"""A frozen LoRA that takes a distilled model back towards its base while it is trained, and is never saved.

What is trained then learns the images, and not the undoing of distillation. ai-toolkit merges its `assistant_lora_path`
into the weights, and subtracts it for previews. This runs beside them, so nothing of it is rounded into a quantized
weight or left in a whole model that is trained.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from rich.filesize import decimal
from torch import nn

from latentsmith.compute.devices import Placement
from latentsmith.compute.gradient_checkpointing import outside_checkpoint
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.families.base import Family
from latentsmith.files.paths import WEIGHT_SUFFIXES, absolute, is_url
from latentsmith.lora.adapter import adaptable
from latentsmith.lora.formats import read_lora
from latentsmith.lora.keys import DENOISER
from latentsmith.lora.low_rank import LoraFactors
from latentsmith.models.comfy_folder import LORAS, open_comfy_folder
from latentsmith.sampling.request import FOLDER_LORAS
from latentsmith.training.config.settings import NONE, TrainSettings
from latentsmith.weights.hub import open_hub
from latentsmith.weights.locator import HUB_FILE, HUB_ID, Locator
from latentsmith.weights.repository import Download, Repository
from latentsmith.weights.single_file import SingleFile

PEFT_CONFIG = "adapter_config.json"
ADVICE = f"Give another with --training-adapter, or train without one with --training-adapter {NONE}."


@dataclass(frozen=True)
class TrainingAdapter:
    """Its file, which is not downloaded until it is read."""

    repository: Repository
    file: str

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def download(self) -> Download:
        return self.repository.to_download(self.file)

    @cached_property
    def values(self) -> int:
        return sum(math.prod(each.shape) for each in self.repository.open(self.file).tensors.values())

    def digest(self) -> str:
        return self.repository.digest(self.file)

    def read(self, family: Family) -> dict[str, LoraFactors]:
        with _advising():
            if PEFT_CONFIG in self.repository.files:  # It has the alpha, and is read from beside the file.
                self.repository.fetch(PEFT_CONFIG)
            network = family.meta_denoiser()
            adapter = read_lora(self.repository.fetch(self.file), {DENOISER: network}, family.lora_keys)[DENOISER]
            layers = adaptable(network)
            factors = {path: each for path, each in adapter.items() if type(each) is LoraFactors and path in layers}
            if not factors or len(factors) < len(adapter):
                raise LatentsmithError(f"{self.name} is not a plain LoRA of the denoiser's layers.")
        return factors


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except LatentsmithError as error:
        raise LatentsmithError(f"The training adapter cannot be used. {error} {ADVICE}") from error


def choose_adapter(family: Family, settings: TrainSettings, is_resumed: bool) -> TrainingAdapter | None:
    """The one that the settings name, or for a new run the model's usual one. Says which, before any download."""
    usual = None if is_resumed else family.defaults.training_adapter
    if (name := settings.training_adapter or usual or NONE) == NONE:
        if usual:
            note(f"This model is usually trained with --training-adapter {usual}, and this run has none.")
        elif (advised := family.defaults.advised_adapter) and not (is_resumed or settings.training_adapter):
            note(f"Some find that this model's LoRAs collapse midway without --training-adapter {advised}.")
        return None
    with _advising():
        comfy = open_comfy_folder(settings.models_dir)
        repository = _open(os.fspath(comfy.resolve(name, LORAS) if comfy else name))
        adapter = TrainingAdapter(repository, _lora_in(repository))
        size = adapter.download.bytes
    note(
        f"The training adapter is {adapter.name}{f' ({decimal(size)} to download)' * bool(size)}. It is frozen, is off "
        "for previews, and is not saved."
        + f" It is this model's usual one; --training-adapter {NONE} leaves it out."
        * (not settings.training_adapter)
    )
    return adapter


def _open(name: str) -> Repository:
    if not (is_url(name) or os.path.exists(absolute(name))):
        is_file = name.lower().endswith(WEIGHT_SUFFIXES)
        if not re.fullmatch(HUB_FILE if is_file else HUB_ID, name) or os.path.isdir(name.partition("/")[0]):
            raise LatentsmithError(f"{name} is no file or folder here, and is not like owner/name on the Hub.")
        if not is_file:
            return open_hub(name, anchors=FOLDER_LORAS)
    return Locator({}).open(name)


def _lora_in(repository: Repository) -> str:
    if isinstance(repository, SingleFile):
        return repository.file
    files = sorted(file for file in repository.files if file.endswith(".safetensors") and "/" not in file)
    if len(files := [file for file in FOLDER_LORAS if file in files][:1] or files) != 1:
        held = f"several files: {some(files)}. Add one's name after a slash" if files else "no .safetensors file"
        raise LatentsmithError(f"{repository.name} has {held}.")
    return files[0]


class FrozenLora:
    """Its factors are no module's parameters, so no optimizer, checkpoint or saved model can come upon them."""

    def __init__(self, factors: Mapping[str, LoraFactors], placement: Placement) -> None:
        self._factors = {path: each.to(placement.device, placement.dtype) for path, each in factors.items()}
        self._is_on = True

    def attach(self, network: nn.Module) -> None:
        """After whatever is trained, so that a DoRA rescales only the weight that it will later be used on."""
        for path, factors in self._factors.items():
            network.get_submodule(path).register_forward_hook(partial(self._add, factors))

    def _add(self, factors: LoraFactors, module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if not self._is_on:
            return output
        with outside_checkpoint():  # It saves only its factors.
            return factors.output(getattr(module, "base_layer", module), inputs[0].to(factors.down.dtype), output)

    @contextmanager
    def off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True
