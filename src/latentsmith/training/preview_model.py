"""`--preview-model`: drawing the previews with another model that takes the same LoRA, such as a distilled one.

It is loaded for each round of previews, into the memory that the steps have freed, and never touches what is trained.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.filesize import decimal

from latentsmith.compute.attention import attention_for, use_attention
from latentsmith.compute.devices import Placement
from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.families.base import Denoiser, Family
from latentsmith.files.paths import WEIGHT_SUFFIXES
from latentsmith.lora.adapter import Trainable
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import open_model
from latentsmith.sampling.networks import WORKING_VALUES, adapted
from latentsmith.training.config.settings import DISTILLED, NONE, TrainSettings
from latentsmith.training.memory.plan import MemoryPlan
from latentsmith.training.targets import Targets
from latentsmith.training.text_encoders import WithTextEncoders
from latentsmith.weights.loader import read_weights
from latentsmith.weights.locator import ModelFiles
from latentsmith.weights.memory_plan import MemoryBudget, MemoryOptions, ParameterCounts, describe, fit, measure_budget
from latentsmith.weights.quantized_linear import repeated_blocks
from latentsmith.weights.streaming import streamed


def open_preview_model(family: Family, settings: TrainSettings, targets: Targets) -> Family | None:
    """Only its denoiser, schedule and defaults are used. The text encoder and the VAE stay the trained model's."""
    if (name := settings.preview_model or NONE) == NONE:
        return None
    if not (settings.preview_every or settings.preview_every_epochs):
        note("There are no previews, so --preview-model is not used.")
        return None
    if settings.full:
        raise LatentsmithError("--full trains no LoRA for --preview-model to take. Leave out one of them.")
    if name == DISTILLED and not (name := family.defaults.distilled or ""):
        raise LatentsmithError(f"No distilled model is known for {settings.model}. Give --preview-model one by name.")
    try:
        other = _open(name, settings, family)
        _check_fit(other, family, targets)
        other.check_denoiser()
    except LatentsmithError as error:
        raise LatentsmithError(f"--preview-model {name} cannot draw this run's previews. {error}") from error
    return other


def _open(name: str, settings: TrainSettings, family: Family) -> Family:
    """A single file has the same shapes whether it is distilled or not. Given here, it is taken to be."""
    release = (family.defaults.distilled or settings.release) if name.lower().endswith(WEIGHT_SUFFIXES) else None
    other = open_model(name, spacing=settings.spacing, models_dir=settings.models_dir, release=release)
    if (files := other.model_files).loras:
        raise LatentsmithError("It is a LoRA run, and not a model.")
    if release:
        note(f"{name} is taken to be {release}, and draws with its steps and schedule.")
    if files.is_from_fallback("vae") and other.name == family.name:  # So that the Hub is not asked for its config.
        return type(other)(replace(files, parts=files.parts | {"vae": family.model_files.vae}))
    return other


def _check_fit(other: Family, family: Family, targets: Targets) -> None:
    if other.name != family.name:
        raise LatentsmithError(f"It is a {other.name} model, and the LoRA is for {family.name}.")
    ours, theirs = (each.lora_keys.shapes(DENOISER) for each in (family, other))
    if unfit := [path for path in targets.ranks if theirs.get(path) != ours[path]]:
        raise LatentsmithError(f"It has no layer of the right size for {some(unfit, 3)}. Use a model of the same size.")
    if len({str(each.text_width(each.denoiser_files.config)) for each in (family, other)}) > 1:
        raise LatentsmithError("It takes the text of another text encoder. Use a model of the same size.")


class PreviewPlan(NamedTuple):
    """How the model is held, and the bytes on the device that it adds to those that training holds between steps."""

    kind: type[Family]
    files: ModelFiles
    placement: Placement
    is_streamed: bool  # Each weight is read from its file as it is used.
    needed: float

    @classmethod
    def of(cls, family: Family, plan: MemoryPlan, pixels: int, processes: int = 1) -> "PreviewPlan":
        """Quantized as the trained denoiser is, and offloaded as need be. `pixels` are those of the largest pass."""
        plain = Placement(plan.denoiser.device, plan.denoiser.dtype)
        working, counts = WORKING_VALUES * pixels * plain.dtype.itemsize, ParameterCounts.of([family.meta_denoiser()])
        whole = MemoryBudget(plan.room, plan.room, measure_budget(plain.device, processes=processes).host)
        left = whole.less(plan.held + working, plan.on_host)
        placement = fit(counts, plain, MemoryOptions(plan.denoiser.quantize), left)
        device, host = counts.needs(placement)
        if device <= left.device and host <= max(left.host, 0):
            return cls(type(family), family.model_files, placement, False, working + device)
        largest = max(each.numel() for each in family.meta_denoiser().parameters())
        return cls(type(family), family.model_files, plain, True, working + 2 * largest * plain.dtype.itemsize)

    def __str__(self) -> str:
        how = "read from its files at every step" if self.is_streamed else describe(self.placement) or "loaded whole"
        return (
            f"Previews are drawn by {self.files.named['model']}, {how}, "
            f"in about {decimal(round(self.needed))} of the memory that is free between steps."
        )


def pass_pixels(family: Family, sizes: Sequence[tuple[int, int]], shapes: Sequence[tuple[int, ...]]) -> int:
    """For previews of these sizes, with references like those among the latent `shapes` of a batch."""
    references = sum(math.prod(shape[1:]) for shape in shapes[1:]) * family.autoencoder.reduction**2
    sides = 1 + (family.defaults.guided == "against negative")
    return sides * (max(map(math.prod, sizes), default=0) + references)


@dataclass
class PreviewModel:
    """`kind` is that of the adapter which is trained in `trained`."""

    plan: PreviewPlan
    trained: Denoiser
    kind: Trainable

    def __post_init__(self) -> None:
        self.family = self.plan.kind(self.plan.files)

    @contextmanager
    def loaded(self, placement: Placement) -> Iterator[Denoiser]:
        """With the adapter as it stands, as `sample` would apply its file."""
        family, adapter = self.family, dict(self.kind.extract(self.trained.network))
        placement = replace(self.plan.placement, device=placement.device)
        if self.plan.is_streamed:
            network = streamed(family.empty_denoiser(), read_weights(family.denoiser_files), placement)
            denoiser = family.denoiser_class(network)
        else:
            denoiser = family.load_denoiser(placement)
        use_attention(repeated_blocks(denoiser.network).values(), attention_for(placement.device, placement.dtype))
        with adapted(family, {DENOISER: denoiser.network}, [({DENOISER: adapter}, 1.0)]):
            if isinstance(self.trained, WithTextEncoders):
                denoiser = WithTextEncoders(denoiser, dict(self.trained.text.encoders))
            yield denoiser
