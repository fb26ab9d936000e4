"""Core ML packages as coremltools reads them, and the stock networks that they should equal."""

import math

import numpy as np
import torch

from latentsmith.exporters import capture
from latentsmith.exporters.coreml.mil.library import coremltools
from latentsmith.exporters.coreml.running import Runner

PASS_DB = 50
DTYPES = {65552: torch.float16, 65568: torch.float32}  # ArrayFeatureType's codes.
_GRAPHS = {}


def remembered_capture(stage, **options):
    """A graph holds no weights and no attention form, so tests that differ only in those trace it once."""
    shapes = [
        (name, each.shape, each.dtype) for name, each in (*stage.inputs.items(), *stage.module.named_parameters())
    ]
    key = (stage.name, repr(stage.module), getattr(stage.module, "reading", None), *shapes)
    if key not in _GRAPHS:
        _GRAPHS[key] = capture.capture(stage, **options)
    return _GRAPHS[key]


def find(folder, ending):
    [path] = folder.glob(f"*{ending}.mlpackage")
    return path


def spec(path):
    return coremltools().utils.load_spec(str(path))


def signature(path):
    """The inputs and the outputs, each as (name, dtype, shape) in order."""
    description = spec(path).description
    return tuple(
        [(f.name, DTYPES[f.type.multiArrayType.dataType], tuple(f.type.multiArrayType.shape)) for f in features]
        for features in (description.input, description.output)
    )


def messages(path):
    return spec(path).mlProgram.functions["main"].block_specializations["CoreML6"].operations


def program(path):
    """Loading it infers every operation's type again, and fails where one differs from what is declared."""
    model = coremltools().models.MLModel(str(path), skip_model_load=True)
    from coremltools.converters.mil.frontend.milproto.load import load

    return load(model.get_spec(), 7, model.weights_dir)


def operations(path):
    return [op for op in program(path).functions["main"].operations if op.op_type != "const"]


def random_inputs(path):
    """Other than those that the export was checked on."""
    generator = torch.Generator().manual_seed(7)
    inputs = {name: torch.randn(shape, generator=generator) for name, _, shape in signature(path)[0]}
    inputs |= {name: 2 * each for name, each in inputs.items() if "residual" in name}
    for name, scale in (("timestep", 1000 if "transformer" not in path.name else 1), ("time_ids", 1024)):
        if name in inputs:
            inputs[name] = torch.rand(inputs[name].shape, generator=generator) * scale
    return {name: inputs[name].to(dtype) for name, dtype, _ in signature(path)[0]}


def run(inputs, *paths):
    return Runner(paths)(inputs)


def decibels(result, expected):
    error = np.sqrt(np.mean((np.asarray(result, float) - np.asarray(expected, float)) ** 2))
    return 20 * math.log10(float(expected.abs().max()) / error)


def unet_arguments(inputs):
    given = {name: each.float() for name, each in inputs.items()}
    text = given.pop("encoder_hidden_states")
    given["encoder_hidden_states"] = text[:, :, 0].mT if text.ndim == 4 else text
    if "time_ids" in given:
        given["added_cond_kwargs"] = {name: given.pop(name) for name in ("time_ids", "text_embeds")}
    if count := sum(name.startswith("additional_residual_") for name in given):
        *down, middle = (given.pop(f"additional_residual_{n}") for n in range(count))
        given |= {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    return given


@torch.no_grad()
def stock_prediction(pipeline, inputs):
    given = unet_arguments(inputs)
    if hasattr(pipeline, "unet"):
        return pipeline.unet(**given).sample
    latents, text = given["sample"], given["encoder_hidden_states"]
    ids = {"img_ids": pipeline._prepare_latent_ids(latents), "txt_ids": pipeline._prepare_text_ids(text)}
    tokens = pipeline.transformer(pipeline._pack_latents(latents), text, given["timestep"], **ids).sample
    return tokens.mT.reshape(latents.shape)
