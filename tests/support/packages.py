"""Core ML packages as coremltools reads them, and the stock networks that they should equal."""

import json
import math
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import torch
import transformers

from latentsmith.exporters.common import capture
from latentsmith.exporters.coreml import resources, runner, verification
from latentsmith.exporters.coreml.contents import checksums
from latentsmith.exporters.coreml.manifest import read_manifest
from latentsmith.exporters.coreml.mil.evaluator import Evaluator
from latentsmith.exporters.coreml.mil.quiet_coremltools import coremltools
from latentsmith.exporters.coreml.mil.reader import read_package
from latentsmith.exporters.coreml.runner import Runner
from support import stock

PASS_DB = 50
DTYPES = {65552: torch.float16, 65568: torch.float32}  # ArrayFeatureType's codes.
_GRAPHS = {}


def write_minimal(folder):
    """An SD1.5 with one of each kind of block. Tracing takes most of an export's time, and it has little to trace."""
    torch.manual_seed(0)
    tokenizer, sizes = stock.clip()["tokenizer"], {"hidden_size": 16, "intermediate_size": 160, "num_hidden_layers": 1}
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=2, num_attention_heads=2, **sizes
    )
    shared = {"layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
    vae = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    unet = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "attention_head_dim": 2}
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[8, 8], **vae, **shared),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=tokenizer,
        unet=diffusers.UNet2DConditionModel(block_out_channels=[8, 16], cross_attention_dim=16, **unet, **shared),
        scheduler=diffusers.PNDMScheduler.from_config(stock.SD_SCHEDULER),
        **stock.NO_CHECKER,
    ).save_pretrained(folder)
    return folder


def minimal(tmp_path_factory):
    """Its folder, which tests must not change. It generates at 16 px."""
    folder = tmp_path_factory.getbasetemp() / "minimal"
    return folder if folder.exists() else write_minimal(folder)


def remembered_capture(stage, **options):
    """A graph holds no weights and no attention form, so tests that differ only in those trace it once."""
    shapes = [
        (name, each.shape, each.dtype) for name, each in (*stage.inputs.items(), *stage.module.named_parameters())
    ]
    key = (stage.name, repr(stage.module), getattr(stage.module, "prompt_config", None), *shapes)
    if key not in _GRAPHS:
        _GRAPHS[key] = capture.capture(stage, **options)
    return _GRAPHS[key]


def find(folder, ending):
    [path] = folder.glob(f"*{ending}.mlpackage")
    return path


def contents(folder):
    """coremltools rewrites a package's index whenever it opens one."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "Manifest.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def reseal(folder, **changes):
    """Make the manifest vouch for the files as they are now, as if an export had written them so."""
    read_manifest(folder).model_copy(update={"files": checksums(folder)} | changes).write(folder)


def pretend_to_be_a_mac(patch):
    """Stand-ins for Xcode's compiler and for Core ML. They show how the two are called, and not what they would do."""
    state = SimpleNamespace(loaded=[], fault=None)

    def xcrun(command, **options):
        assert command[0] == "xcrun" and not options.get("shell")
        if command[1] == "--find" or state.fault == "compiler":
            failed = state.fault == ("xcode" if command[1] == "--find" else "compiler")
            return subprocess.CompletedProcess(command, int(failed), "", "no such layer")
        source, folder = map(Path, command[3:])
        made = shutil.copytree(source, folder / f"{source.stem}.mlmodelc")
        shutil.copytree(next(source.rglob("weights")), made / "weights")
        schema = [{"name": var.name, "shape": str(list(var.shape))} for var in read_package(source).inputs]
        (made / "metadata.json").write_text(json.dumps([{"inputSchema": [] if state.fault == "schema" else schema}]))
        return subprocess.CompletedProcess(command, 0, "", "")

    class Model:
        def __init__(self, path, compute_units):
            if state.fault == "loading":
                raise Exception("no plan")
            state.loaded.append((Path(path).name, compute_units.name))
            self.program = read_package(Path(path))

        def predict(self, arrays):
            inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
            assert {n: (v.shape, v.dtype) for n, v in inputs.items()} == {
                v.name: (v.shape, v.dtype) for v in self.program.inputs
            }
            return {n: v.numpy() * (state.fault != "results") for n, v in Evaluator(self.program)(inputs).items()}

    class Package(Model):
        def get_compiled_model_path(self):
            return "compiled.mlmodelc"

    def plan(path, compute_units):
        """A constant, which has no cost, and three quarters of the work on the Neural Engine."""
        assert path.endswith(".mlmodelc") and compute_units.name == "CPU_AND_NE"
        if state.fault == "plan":
            raise RuntimeError("MLComputePlan is only available on macOS >= 14.4")
        devices, plans = coremltools().models.compute_device, coremltools().models.compute_plan
        kinds = {None: None, 0.75: devices.MLNeuralEngineComputeDevice, 0.25: devices.MLCPUComputeDevice}
        main = plans.MLModelStructureProgramFunction([], plans.MLModelStructureProgramBlock([], list(kinds), []))
        return SimpleNamespace(
            model_structure=plans.MLModelStructure(None, plans.MLModelStructureProgram({"main": main}), None),
            get_estimated_cost_for_mlprogram_operation=lambda op: op and plans.MLComputePlanCost(op),
            get_compute_device_usage_for_mlprogram_operation=lambda op: (
                op and plans.MLComputePlanDeviceUsage(object.__new__(kinds[op]), [])
            ),
        )

    for module, name in ((runner, "has_core_ml"), (verification, "has_core_ml"), (resources, "is_recent_mac")):
        patch.setattr(module, name, lambda: True)
    patch.setattr(resources, "subprocess", SimpleNamespace(run=xcrun, CompletedProcess=subprocess.CompletedProcess))
    for name, kind in (("CompiledMLModel", Model), ("MLModel", Package)):
        methods = [each for each in dir(kind) if not each.startswith("_")]
        assert all(hasattr(getattr(coremltools().models, name), each) for each in methods)
        patch.setattr(coremltools().models, name, kind)
    patch.setattr(coremltools().models.compute_plan.MLComputePlan, "load_from_path", plan)
    return state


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
