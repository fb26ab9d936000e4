"""What a family's tiny test model says of itself, for `tests/families/test_contract.py` to hold the family to."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch

TRAPS = {"time", "sign", "template", "mask", "shift"}  # Every family plants a fault in each, and may add its own.


class Fault(NamedTuple):
    """`plant` is given pytest's monkeypatch. `caught_by` names the comparison that must then fail."""

    plant: Callable
    caught_by: str = "image"  # Or "text", or "step".


def miscalled(denoiser, caught_by="image", *, time=None, conditioning=None, prediction=None):
    """The fault of a class of denoiser whose time, conditioning or prediction passes through a function."""

    def plant(patch):
        forward = denoiser.forward
        at, told, said = (change or (lambda same: same) for change in (time, conditioning, prediction))
        patch.setattr(denoiser, "forward", lambda self, x, t, given: said(forward(self, x, at(t), told(given))))

    return Fault(plant, caught_by)


def replaced(owner, name, value, caught_by="image"):
    return Fault(lambda patch: patch.setattr(owner, name, value), caught_by)


class StockModel(ABC):
    """A tiny pipeline, and how diffusers alone runs it. Only `faults` may use latentsmith.

    A module has a dict `MODELS` of these by name. The first is the one that is trained, and the rest only draw.
    """

    is_guided = True  # Whether it takes a guidance and a negative prompt.
    lora_exports = ("comfy",)  # The targets of `export` whose LoRAs diffusers loads too.
    unused = None  # In the names of the weights that a step without references does not reach.

    @abstractmethod
    def build(self):
        """With `components` and `save_pretrained`. `stock.write` randomises its norms."""

    def load(self, folder):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @abstractmethod
    def draw(self, pipeline, prompt, *, size, steps, guidance, generator, negative, references):
        """An image. `guidance` means what our flag does. The last two may be None."""

    @abstractmethod
    def text(self, pipeline, caption):
        """The rows of one caption that the denoiser attends to, in order, with no axis for the batch."""

    def stored_rows(self, rows):
        """How many of those the store should keep."""
        return len(rows)

    @abstractmethod
    def latents(self, pipeline, image):
        """The normalised BCHW `mean` of an image's posterior, and its `std` if training draws from that."""

    @abstractmethod
    def velocity(self, pipeline, noisy, sigma, conditioning):
        """Noise less latents, for a BCHW batch of one. `hidden` has only the rows that `text` gives."""

    @abstractmethod
    def shift(self, pipeline, latents):
        """The factor by which `--timesteps shifted` shifts the noise levels of these BCHW latents."""

    @abstractmethod
    def faults(self):
        """A `Fault` for each of `TRAPS`, by name."""
