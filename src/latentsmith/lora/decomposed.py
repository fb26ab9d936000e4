"""DoRA (Liu et al. 2024): another adapter turns the weight, and each row or column is then given a length of its own.

A strength goes that share of the way from the weight to the result, as in ComfyUI. So 0 changes nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from latentsmith.errors import LatentsmithError
from latentsmith.lora.adapter import AdapterSize, ModuleAdapter, ReadWeight, Shape
from latentsmith.lora.additive import Additive, Rows, by_channel

EPSILON = torch.finfo(torch.float32).eps  # LyCORIS adds it to each length, which may be 0.


def is_by_column(values: torch.Tensor) -> bool:
    """Of values shaped to multiply a weight: one for each input, and not for each output, even a lone one."""
    return len(values) == 1 < values.numel()


def lengths(weight: torch.Tensor, by_column: bool) -> torch.Tensor:
    summed = [axis for axis in range(weight.ndim) if axis != int(by_column)]
    result: torch.Tensor = torch.linalg.vector_norm(weight, dim=summed, keepdim=True) + EPSILON
    return result


@dataclass(frozen=True, eq=False)
class Decomposed(ModuleAdapter):
    """As a file holds it. `magnitude` is never rounded, since what counts is how little it differs from a length."""

    direction: Additive
    magnitude: torch.Tensor  # (outputs, 1) or (1, inputs), and two more ones for a convolution.
    strength: float = 1.0
    comfy_scale: torch.Tensor | None = None  # Only for writing: what ComfyUI needs in place of `magnitude`.

    @property
    def title(self) -> str:  # type: ignore[override]
        return "DoRA" if self.direction.title == "LoRA" else f"{self.direction.title} with DoRA"

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.direction.tensors | {"magnitude": self.magnitude}

    @property
    def size(self) -> AdapterSize:
        return self.direction.size

    @property
    def is_pefts(self) -> bool:
        """Whether it is a LoRA with a magnitude for each row, which is peft's only DoRA."""
        return self.title == "DoRA" and not is_by_column(self.magnitude)

    @property
    def peft_magnitude(self) -> torch.Tensor:
        """In the shape that peft gives it."""
        return self.magnitude.flatten() if self.magnitude.ndim == 2 else self.magnitude.transpose(0, 1).contiguous()

    def starting_on(self, weight: torch.Tensor) -> Self:
        """With the magnitudes that the weight has now."""
        return replace(self, magnitude=lengths(weight.float(), is_by_column(self.magnitude)))

    def on(self, weight: torch.Tensor) -> "Rescaled":
        """The lengths take no gradient, as in section 4.3 of the paper."""
        with torch.no_grad():
            found = lengths(self.direction.apply(weight), is_by_column(self.magnitude))
        return Rescaled(self.direction, self.magnitude.to(found) / found - 1, self.strength)

    def settled(self, path: str, read: ReadWeight) -> "Rescaled":
        return self.on(read(path))

    def apply(self, weight: torch.Tensor) -> torch.Tensor:
        return self.on(weight).apply(weight)

    def output(self, module: Any, inputs: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return self.on(module.weight).output(module, inputs, output)

    def scaled(self, strength: float) -> Self:
        return replace(self, strength=self.strength * strength)

    def to(self, *where: Any) -> Self:
        return replace(self, direction=self.direction.to(*where))

    def rows(self, rows: Rows) -> Self:
        assert not is_by_column(self.magnitude)  # A column's length needs all the rows.
        return replace(self, direction=self.direction.rows(rows), magnitude=self.magnitude[rows])

    def state_dict(self, style: str) -> dict[str, torch.Tensor]:
        """ComfyUI reads only `dora_scale`, and diffusers only peft's name. Each passes over the other's."""
        assert self.strength == 1
        scale = self.magnitude if self.comfy_scale is None else self.comfy_scale
        has_both = self.comfy_scale is not None or (style == "A and B" and self.is_pefts)
        pefts = {"lora_magnitude_vector.weight": self.peft_magnitude} if has_both else {}
        return self.direction.state_dict(style) | {"dora_scale": scale} | pefts

    def split(self, weights: Sequence[Shape], swaps_halves: bool) -> list[Self]:
        """For one layer, whose shape its tensors are given."""
        super().split(weights, swaps_halves)
        [weight], [direction] = weights, self.direction.split(weights, swaps_halves)
        assert direction is not None
        shape = (1, weight[1]) if is_by_column(self.magnitude) else (weight[0], 1)
        if self.magnitude.numel() != max(shape):
            raise LatentsmithError(f"it has {self.magnitude.numel()} magnitudes, and the layer takes {max(shape)}.")
        return [replace(self, direction=direction, magnitude=self.magnitude.reshape(*shape, *[1] * len(weight[2:])))]


@dataclass(frozen=True, eq=False)
class Rescaled(ModuleAdapter):
    """A DoRA on a known weight W. At strength 1 that becomes (1 + `excess`) (W + Δ)."""

    direction: Additive
    excess: torch.Tensor
    strength: float
    title = "DoRA"

    @property
    def size(self) -> AdapterSize:
        return self.direction.size

    def apply(self, weight: torch.Tensor) -> torch.Tensor:
        gain = 1 + self.excess.to(weight.device)
        return weight.float().lerp(self.direction.apply(weight).mul_(gain), self.strength)

    def output(
        self,
        module: nn.Module,
        inputs: torch.Tensor,
        output: torch.Tensor,
        run: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """`run` gave `output`, if that was more than the module. In 16 bits 1 + `excess` would round to 1."""
        if is_by_column(self.excess):
            extra = inputs * by_channel(self.excess, module, inputs)
            turned = self.direction.product(module, inputs + extra)
            return (run or module.forward)(inputs.add(extra, alpha=self.strength)).add(turned, alpha=self.strength)
        turned, bias = self.direction.product(module, inputs), getattr(module, "bias", None)
        unbiased = output if bias is None else output - by_channel(bias, module, output)
        change = turned.addcmul(unbiased + turned, by_channel(self.excess, module, output))
        return output.add(change, alpha=self.strength)

    def scaled(self, strength: float) -> Self:
        return replace(self, strength=self.strength * strength)

    def to(self, *where: Any) -> Self:
        return replace(self, direction=self.direction.to(*where), excess=self.excess.to(*where))
