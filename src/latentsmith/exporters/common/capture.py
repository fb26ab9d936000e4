"""Each stage of a model as a function of named tensors, and as a graph of static shapes. Knows no back end."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.nn.utils import parametrize

from latentsmith.compute.devices import all_finite
from latentsmith.encoders.autoencoder import VaeDecoder, VaeEncoder
from latentsmith.encoders.base import TextEncoder
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import check_stop
from latentsmith.families.base import Denoiser, Family, with_references
from latentsmith.files.state_dict import Weights

Tensors = dict[str, torch.Tensor]
EXAMPLE_PROMPT = "a red house by the sea at sunset"


@dataclass(frozen=True)
class Stage:
    """A network as a function of named tensors. The example `inputs` fix the shapes and order of the graph's own."""

    name: str
    module: nn.Module
    call: Callable[[Any, Tensors], Tensors]
    inputs: Tensors

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.empty(0)).device

    @torch.no_grad()
    def run(self, inputs: Tensors | None = None) -> Tensors:
        """The result in plain PyTorch, for the example unless other inputs are given."""
        check_stop()
        given = {name: each.to(self.device) for name, each in (inputs or self.inputs).items()}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # By default CUDA convolves with 10 bits.
            return {name: each.cpu() for name, each in self.call(self.module, given).items()}


@dataclass(frozen=True)
class Captured:
    """An ATen graph, with its example inputs and its outputs' names in order. It shares the stage's weights."""

    program: ExportedProgram
    inputs: Tensors
    outputs: tuple[str, ...]


def text_stage(name: str, encoder: TextEncoder, prompt: str = EXAMPLE_PROMPT) -> Stage:
    """From `ids`, and `mask` if it takes one, to `hidden`, `pooled` or both."""
    return Stage(name, encoder, lambda module, inputs: module(**inputs), encoder.tokenize([prompt]))


def denoiser_stage(
    family: Family,
    denoiser: Denoiser,
    size: tuple[int, int],
    batch: int = 1,
    text: Tensors | None = None,
    references: int = 0,
) -> Stage:
    """From `latents`, `time` and the conditioning to `prediction`. `text` is of one prompt; by default it is noise.

    The conditioning has that many `references`, each of the image's own size.
    """
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(latent_shape(family, size, batch), generator=generator)
    text = text or {name: torch.randn(1, *shape, generator=generator) for name, shape in family.text.shapes.items()}
    settings = family.settings_conditioning(size, family.defaults.guidance, is_negative=False)
    images = [torch.randn(latents.shape[1:], generator=generator) for _ in range(references)]
    conditioning = with_references({name: each[0] for name, each in text.items()} | settings, images)
    inputs = {"latents": latents, "time": torch.full((batch,), float(family.process.time_after(0.25)))}
    inputs |= {name: torch.stack([each] * batch) for name, each in conditioning.items()}

    def call(module: Denoiser, given: Tensors) -> Tensors:
        return {"prediction": module(given["latents"], given["time"], {name: given[name] for name in conditioning})}

    return Stage("denoiser", denoiser, call, inputs)


def decoder_stage(family: Family, decoder: VaeDecoder, size: tuple[int, int]) -> Stage:
    """From normalised `latents` to `pixels`, in [-1, 1] but not clamped."""
    latents = torch.randn(latent_shape(family, size), generator=torch.Generator().manual_seed(0))
    return Stage("decoder", decoder, lambda module, inputs: {"pixels": module(inputs["latents"])}, {"latents": latents})


def image_encoder_stage(encoder: VaeEncoder, pixels: torch.Tensor) -> Stage:
    """From `pixels` to the `mean` of their normalised latents, and their `std` if the model draws from it."""
    return Stage("image_encoder", encoder, lambda module, inputs: module(inputs["pixels"]), {"pixels": pixels})


def latent_shape(family: Family, size: tuple[int, int], batch: int = 1) -> tuple[int, int, int, int]:
    (width, height), cell = size, family.autoencoder.reduction
    return batch, family.autoencoder.channels, height // cell, width // cell


def capture(stage: Stage, *, functional: bool = True) -> Captured:
    """Trace a stage on fake tensors, so nothing is computed. Operators are as the network called them.

    In a `functional` graph none changes a tensor, and none holds another graph. That takes a second and slower trace,
    but only of a network that has such operators.
    """
    names: list[str] = []

    def flat(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = stage.call(stage.module, dict(zip(stage.inputs, inputs, strict=True)))
        names[:] = outputs
        return tuple(outputs.values())

    example = tuple(each.to(stage.device) for each in stage.inputs.values())
    no_stack_traces = patch("torch.fx.config.do_not_emit_stack_traces", True, create=True)  # Nothing reads them.
    try:
        with torch.no_grad(), warnings.catch_warnings(), no_stack_traces:
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch warns about its own code.
            program = torch.export.export(FunctionModule(flat, stage.module), example, strict=False)
            if functional and any(node.op == "get_attr" or is_in_place(node) for node in program.graph.nodes):
                program = program.run_decompositions({})
    except Exception as error:  # Tracing fails with whatever the network's own code raises.
        cause = str(error).strip().partition("\n")[0]
        raise LatentsmithError(f"The {stage.name} cannot be traced as a graph of fixed shapes: {cause}") from error
    return Captured(program, stage.inputs, tuple(names))


def is_in_place(node: fx.Node) -> bool:
    """`torch.tensor` leaves a `detach_`, which changes no values."""
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable and schema.name != "aten::detach_")


def require_finite(name: str, results: Tensors) -> Tensors:
    if not all_finite(results):
        raise LatentsmithError(
            f"The {name} gives values that are not finite, before any export. Check its weights and LoRAs."
        )
    return results


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((found - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def stoppable(weights: Weights) -> Weights:
    """The same weights, where reading any one of them is a chance to stop the job."""

    def read(original: Callable[[], torch.Tensor]) -> torch.Tensor:
        check_stop()
        return original()

    return {name: lazy._replace(read=partial(read, lazy.read)) for name, lazy in weights.items()}


def compute_in_float32(module: nn.Module) -> None:
    """Keep 16-bit weights as they are, and widen each only while it is used: float32 results in half the memory."""
    for part in list(module.modules()):
        for name, parameter in list(part.named_parameters(recurse=False)):
            if parameter.dtype in (torch.float16, torch.bfloat16):
                parametrize.register_parametrization(part, name, FunctionModule(torch.Tensor.float), unsafe=True)
    if isinstance(module, Denoiser | VaeDecoder):
        module.dtype = torch.float32


class FunctionModule(nn.Module):
    """A function of tensors, for where torch expects a module. It has the parameters of `module`, if it uses one."""

    def __init__(self, function: Callable[..., Any], module: nn.Module | None = None) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)
