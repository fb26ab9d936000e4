"""How near each network comes to the end of float16's range while it generates an image.

The programs are evaluated in float32 on one another's results: prompts, a few steps from noise, the decoded image. So
a value that would overflow is seen with its size and its layer, on any system.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from latentsmith.encoders.base import Conditioning
from latentsmith.exporters.common.capture import EXAMPLE_PROMPT, Tensors
from latentsmith.exporters.coreml import interface
from latentsmith.exporters.coreml.mil.evaluator import Evaluator
from latentsmith.exporters.coreml.mil.program import Operation, Program, Var
from latentsmith.exporters.coreml.mil.site import GroupScales
from latentsmith.exporters.coreml.parts import ControlNetPart, CoreMLPart, DecoderPart, EncoderPart, TextPart
from latentsmith.exporters.coreml.pipeline import PackageDenoiser
from latentsmith.families.base import Family
from latentsmith.sampling.generation import encode_prompts, generate
from latentsmith.sampling.request import make_request
from latentsmith.sampling.settings import GenerationSettings

STEPS = 3
LARGEST_DEVIATION = 64  # From a group's mean. Its square still fits if another prompt makes it nearly four times that.


class Peak(NamedTuple):
    """The largest magnitude that a network holds in float16, or the first that it cannot hold."""

    value: float
    layer: str

    @property
    def headroom(self) -> float:
        """How many times larger it could be."""
        return torch.finfo(torch.float16).max / max(self.value, 1.0)


class RangeEvaluator(Evaluator):
    """Rounds nothing, and keeps the `peak` of all its runs. Group norms' squares, which can be scaled, are apart."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.peak = Peak(0.0, "")
        self._squares: dict[str, torch.Tensor] = {}
        self._of_squares: set[Var] = set()

    @property
    def group_scales(self) -> GroupScales:
        """Powers of two, which round nothing."""
        halvings = {layer: (each.sqrt() / LARGEST_DEVIATION).log2().ceil() for layer, each in self._squares.items()}
        return {layer: 0.5 ** each.clamp(min=0) for layer, each in halvings.items() if each.max() > 0}

    def _result(self, op: Operation, var: Var, value: torch.Tensor) -> torch.Tensor:
        if var.dtype != torch.float16:
            return super()._result(op, var, value)
        if op.kind == "square":
            largest = value.transpose(0, 1).flatten(1).amax(1)
            self._squares[op.layer] = largest.maximum(self._squares.get(op.layer, largest))
        if op.kind == "square" or (op.kind in ("reduce_mean", "add") and op.arguments["x"] in self._of_squares):
            self._of_squares.add(var)
        elif self.peak.headroom >= 1:
            low, high = value.float().aminmax()
            self.peak = max(self.peak, Peak(float(max(-low, high)), op.layer or var.name))
        return value.float()


class TrialImage:
    """Passes one image through an export's networks, in their order. Noise stands in for one that is left out."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._texts: dict[str, list[Tensors]] = {EXAMPLE_PROMPT: [], "": []}
        self._steps: list[Tensors] = []  # The denoiser's inputs.
        self._latents: torch.Tensor | None = None
        self._image: torch.Tensor | None = None

    def measure(self, part: CoreMLPart, program: Program, inputs: Tensors) -> RangeEvaluator:
        """`inputs` are those of the part's check, at the first size. They are run too."""
        run = RangeEvaluator(program)
        first = run(inputs)
        if isinstance(part, TextPart):
            self._texts[EXAMPLE_PROMPT].append(first)
            self._texts[""].append(run(interface.text_inputs(part.encoder.around(part.empty()), "")))
        elif isinstance(part, ControlNetPart):
            for step in self._steps:
                run(inputs | step)
        elif isinstance(part, DecoderPart):
            real = self._latents is not None and {"z": interface.for_decoder(self._latents, part.latents)}
            self._image = (run(real) if real else first)["image"].clamp(-1, 1)
        elif not isinstance(part, EncoderPart):
            self._denoise(part, program, run)
        elif self._image is not None:
            run({"x": self._image})
        return run

    def _denoise(self, part: CoreMLPart, program: Program, run: Callable[[Tensors], Tensors]) -> None:
        def predict(inputs: Tensors) -> Tensors:
            self._steps.append(inputs)
            return run(inputs)

        family, options = self._family, part.options
        request = make_request(family, 0, options.sizes[0], STEPS, None, None)
        texts = encode_prompts(
            family, request, GenerationSettings(model=family.name, prompt=EXAMPLE_PROMPT), self._encode
        )
        denoiser = PackageDenoiser(family, options.layout, program.inputs, predict)
        *_, self._latents = generate(family, denoiser, request, *texts)

    def _encode(self, prompt: str) -> Conditioning:
        text, generator = self._family.text, torch.Generator().manual_seed(0)
        if len(self._texts[prompt]) == len(text.encoders):
            return interface.text_conditioning(text.encoders, self._texts[prompt])
        return {name: torch.randn(shape, generator=generator) for name, shape in text.shapes.items()}
