"""Choosing the bits of each network and layer, and saying what that kept and cost."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.filesize import decimal

from latentsmith.compute.devices import release_memory
from latentsmith.encoders.base import TextEncoder
from latentsmith.errors import LatentsmithError
from latentsmith.events import jobs
from latentsmith.exporters.common.capture import Stage, Tensors
from latentsmith.exporters.webgpu.calibration import (
    Calibration,
    CalibrationBatch,
    DenoiserCalibration,
    TextCalibration,
    joined,
)
from latentsmith.exporters.webgpu.fitting import InputMoments, fit
from latentsmith.exporters.webgpu.layers import Layer, blame, quantizable, rounded_as, watching
from latentsmith.exporters.webgpu.matrices import BITS, Matrix, Quantized, Rounding, address, stored_weight
from latentsmith.exporters.webgpu.prompts import Prompts
from latentsmith.families.base import Denoiser, Family

GOAL_DECIBELS = 30  # Layers get more bits until their network should keep this much, or has spent its share.
BLAMED_SHARE = 1 / 8  # Of the fitting inputs. A backward pass holds all their activations.


class Role(NamedTuple):
    flag: str
    share: float  # Of the whole model's bytes, that one network may add. An encoder is not what limits a phone.
    too_little: float  # In decibels. Just below it, the starter's images fall under 30 dB of PSNR, and begin to blur.


TEXT, DENOISER = Role("--text-encoder-bits", 0.2, 10), Role("--denoiser-bits", 0.1, 17)


@dataclass(frozen=True)
class Depths:
    """The bits that were asked for. A network that is given its own has just those."""

    bits: int = 16
    text_encoder: int | None = None
    denoiser: int | None = None

    def __post_init__(self) -> None:
        for flag, bits in (("--bits", self.bits), (TEXT.flag, self.text_encoder), (DENOISER.flag, self.denoiser)):
            if bits not in (None, *BITS):
                raise LatentsmithError(f"WebGPU weights have 16, 8 or 4 bits, not {bits}. Give {flag} one of those.")

    def given(self, role: Role) -> int | None:
        return self.text_encoder if role is TEXT else self.denoiser

    def of(self, role: Role) -> int:
        return self.given(role) or self.bits

    def least_bytes(self, family: Family) -> int:
        networks = [*((each, TEXT) for each in family.text.meta_models().values()), (family.meta_denoiser(), DENOISER)]
        return sum(each.numel() * self.of(role) for network, role in networks for each in network.parameters()) // 8


class Fitted(NamedTuple):
    """A network's quantized layers, and what it keeps on held-out inputs. `raised` layers have twice its `bits`."""

    layers: dict[Layer, Quantized]
    decibels: float
    raised: dict[Layer, int]  # The bytes that each adds.
    held_out: CalibrationBatch
    fitting: CalibrationBatch
    unused: set[Layer]  # They never ran, so no export has them.


class Outcome(NamedTuple):
    role: Role
    bits: int
    decibels: float
    layers: Mapping[int, int]  # How many have each number of bits.
    bytes: int  # Of those layers.
    added_bytes: int

    @property
    def has_lost_too_much(self) -> bool:
        return self.decibels < self.role.too_little


@dataclass
class Quantizer:
    """It is given each network of an export in turn, the text encoders first."""

    family: Family
    depths: Depths
    prompts: Prompts = field(default_factory=Prompts)
    outcomes: dict[str, Outcome] = field(default_factory=dict, init=False)
    _texts: list[tuple[Tensors, Tensors]] = field(default_factory=list, init=False)  # Each encoder's, for the prompts.

    def rounding(self, stage: Stage) -> Rounding:
        """The autoencoder keeps 16 bits: it is small, and its errors go straight into the image."""
        calibration: Calibration
        if isinstance(stage.module, TextEncoder):
            role, calibration = TEXT, TextCalibration(stage, *self.prompts)
        elif isinstance(stage.module, Denoiser) and self.depths.of(DENOISER) < 16:
            fitting, held_out = (joined(each, -1) for each in zip(*self._texts, strict=True))
            role, calibration = DENOISER, DenoiserCalibration(stage, self.family, fitting, held_out)
        else:
            return 16
        if (bits := self.depths.of(role)) == 16:
            if self.depths.of(DENOISER) < 16:
                self._texts.append((calibration.fitting().outputs, calibration.held_out().outputs))
            return 16
        spare = 0 if self.depths.given(role) else int(role.share * self.depths.least_bytes(self.family))
        fitted = quantize(calibration, bits, spare)
        if role is TEXT:
            self._texts.append((fitted.fitting.outputs, fitted.held_out.outputs))
        rounding = {address(stored_weight(layer)): each for layer, each in fitted.layers.items()}
        used = (each for each in stage.module.modules() if isinstance(each, Layer) and each not in fitted.unused)
        stored = [Matrix.of(stored_weight(each), rounding) for each in used]
        counts, size = Counter(sorted(each.bits for each in stored)), sum(each.bytes for each in stored)
        added = sum(fitted.raised.values())
        self.outcomes[stage.name] = Outcome(role, bits, round(fitted.decibels, 1), counts, size, added)
        release_memory()
        return rounding

    def report(self) -> dict[str, Any]:
        """Says what was chosen, and gives the same for the summary."""
        for name, outcome in self.outcomes.items():
            jobs.note(_described(name, outcome))
        lost = {name: each for name, each in self.outcomes.items() if each.has_lost_too_much}
        for name, (role, bits, decibels, *_) in lost.items():
            jobs.note(
                f"This export has lost too much: its {name} keeps {decibels:.1f} dB, and under {role.too_little} dB "
                f"images begin to blur, or to stray from their prompt. Try {role.flag} {2 * bits}."
            )
        return {
            "quantized_db": {name: each.decibels for name, each in self.outcomes.items()},
            "quantized": {
                name: {
                    "bits": each.bits,
                    "layers": {str(bits): count for bits, count in each.layers.items()},
                    "bytes": each.bytes,
                    "added_bytes": each.added_bytes,
                }
                for name, each in self.outcomes.items()
            },
            "lost_too_much": list(lost),
        }


def quantize(calibration: Calibration, bits: int, spare: int = 0) -> Fitted:
    """Fit every layer at `bits`. Then spend up to `spare` bytes on the layers that lose most for their size."""
    stage = calibration.stage
    jobs.note(f"Running {stage.name} on some prompts, to fit its rounding to")
    with watching(quantizable(stage.module, bits), calibration.passes) as seen:
        fitting = calibration.fitting()
    moments = {layer: seen.pop(layer).moments() for layer in list(seen)}
    held_out, layers = calibration.held_out(), _fit_layers(stage.name, moments, bits)
    with rounded_as(layers):
        decibels = calibration.decibels(held_out)
    raised: dict[Layer, int] = {}
    if spare and decibels < GOAL_DECIBELS:
        raised = _worst(_blame(calibration, fitting, layers), bits, decibels, spare)
    if raised:
        layers = {layer: each for layer, each in layers.items() if layer not in raised}
        if 2 * bits < 16:
            layers |= _fit_layers(stage.name, {layer: moments[layer] for layer in raised}, 2 * bits)
        with rounded_as(layers):
            decibels = calibration.decibels(held_out)
    return Fitted(layers, decibels, raised, held_out, fitting, set(quantizable(stage.module, bits)) - moments.keys())


def _fit_layers(name: str, moments: Mapping[Layer, InputMoments], bits: int) -> dict[Layer, Quantized]:
    layers = {}
    with jobs.progress_bar(f"Rounding {name} to {bits} bits", len(moments)) as bar:
        for layer, each in moments.items():
            layers[layer] = fit(stored_weight(layer), each, bits)
            bar.advance()
    return layers


def _blame(
    calibration: Calibration, fitting: CalibrationBatch, layers: Mapping[Layer, Quantized]
) -> dict[Layer, float]:
    """On the middle of the fitting inputs, which for a denoiser are at middling noise."""
    stage, total = calibration.stage, len(next(iter(fitting.outputs.values())))
    count = max(int(total * BLAMED_SHARE), 1)
    batch = fitting.at(slice((total - count) // 2, (total + count) // 2))
    inputs = {name: each.to(stage.device) for name, each in batch.inputs.items()}
    return blame(layers, lambda: calibration.errors(batch, stage.call(stage.module, inputs)), stage.device)


def _worst(errors: Mapping[Layer, float], bits: int, decibels: float, spare: int) -> dict[Layer, int]:
    """The layers to raise, with the bytes that each adds. Doubling its bits all but removes a layer's error."""
    added = {layer: _bytes(layer, 2 * bits) - _bytes(layer, bits) for layer in errors}
    excess, raised = sum(errors.values()) * (1 - 10 ** ((decibels - GOAL_DECIBELS) / 10)), {}
    for layer in sorted(errors, key=lambda each: -errors[each] / added[each]):
        if excess > 0 and added[layer] <= spare:
            raised[layer], excess, spare = added[layer], excess - errors[layer], spare - added[layer]
    return raised


def _bytes(layer: Layer, bits: int) -> int:
    return Matrix((stored_weight(layer),), bits).bytes


def _described(name: str, outcome: Outcome) -> str:
    layers = ", ".join(f"{count} at {bits} bits" for bits, count in outcome.layers.items())
    said = f"The {name} keeps {outcome.decibels:.1f} dB of signal to error, on prompts that it was not fitted to."
    said += f" Its layers take {decimal(outcome.bytes)}: {layers}."
    if outcome.added_bytes:
        said += f" {outcome.role.flag} {outcome.bits} would save {decimal(outcome.added_bytes)}, and keep less."
    return said
