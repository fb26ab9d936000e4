"""Core ML exports equal stock diffusers, and are what their consumers load."""

import json
import platform
import shutil
from functools import cache

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from PIL import Image
from support import packages, stock
from support.datasets import some_scenes
from support.loras import LORAS, TEXT_LORA, UNET_LORA, factors, fused, kohya
from support.packages import PASS_DB, decibels, find, random_inputs, run, signature, stock_prediction
from support.single_files import exported, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.demo import scenes
from latentsmith.demo.judge import judge
from latentsmith.exporters.coreml import parts
from latentsmith.models.controlnet import STATE_DICT_ADAPTER
from latentsmith.models.registry import FAMILIES
from latentsmith.weights.loader import build_stock

F16, F32 = torch.float16, torch.float32
FORMS = ["original", "split-einsum", "split-einsum-v2"]
NAMES = ["sd15", "lcm", "sdxl", "sdxl-refiner", "klein"]
DENOISERS = dict.fromkeys(NAMES, "control-unet") | {"sdxl-refiner": "refiner", "klein": "transformer"}
WIDTH, HEIGHT = 320, 128  # A UNet has 640 tokens, and klein 672: one block of 512 queries, and a remainder.
SIZE = {"size": f"{WIDTH}x{HEIGHT}"}
RESIDUALS = [(32, 1), (32, 1), (32, 2), (32, 2), (32, 4), (64, 4), (64, 8), (64, 8), (64, 8)]  # Channels and divisor.
FOR_SAMPLING = "text_encoder,unet,vae_decoder"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("graphs_are_traced_once")]


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    """Two for each model. In the UNets, the second changes a layer that the first does too."""

    @cache
    def write(name):
        folder, attention = tmp_path_factory.mktemp("loras"), "down_blocks_0_attentions_0_transformer_blocks_0_attn1"
        if name == "klein":
            first = {key: 3 * each for key, each in LORAS["klein"].items()}
            second = factors("transformer.x_embedder", 128, 64, "lora_A", "lora_B")
        else:
            weak = kohya((f"lora_unet_{attention}_to_v", 32, 32))
            second = {key: 2 * each if "lora_up" in key else each for key, each in weak.items()}
            first = LORAS["sd15"] if name == "sd15" else kohya((f"lora_unet_{attention}_to_q", 32, 32))
            first = first | {key: each.flip(0) if each.ndim else each for key, each in second.items()}
        return [(saved(first, folder / "b style.v2.safetensors"), 0.8), (saved(second, folder / "a.safetensors"), -0.6)]

    return write


@pytest.fixture(scope="module")
def pipelines(models, loras):
    return cache(lambda name: fused(models(name), *loras(name)))


@pytest.fixture(scope="module")
def exports(models, loras, tmp_path_factory):
    """Each has two LoRAs, a size that is not square and, if it can, ControlNet inputs.

    The Neural Engine's form is a whole export. The others are the denoiser alone, in chunks.
    """

    @cache
    def export(name, form):
        out = tmp_path_factory.mktemp("export") / "My Model"
        denoiser = {"attention": form, "components": "denoiser", "chunks": True}
        options = {"device": "ane"} if form == "split-einsum" else denoiser
        options |= {"controlnet_inputs": name != "klein", "no_verify": form != "split-einsum"}
        return out, latentsmith.export(models(name), to="coreml", out=out, lora=loras(name), **SIZE, **options)

    return lambda name, form="split-einsum": export(name, form)


def denoiser_of(out):
    return sorted(path for part in {*DENOISERS.values()} for path in out.glob(f"*_{part}*.mlpackage"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NAMES)
def test_the_denoiser_equals_stock_diffusers(exports, pipelines, name, form):
    paths = denoiser_of(exports(name, form)[0])
    inputs = random_inputs(paths[0])
    assert decibels(run(inputs, *paths)["noise_pred"], stock_prediction(pipelines(name), inputs)) >= PASS_DB


@pytest.mark.parametrize("name", ["sd15", "klein"])
def test_that_comparison_fails_without_either_lora_or_any_input(exports, pipelines, models, loras, name):
    [path] = denoiser_of(exports(name)[0])
    inputs = random_inputs(path)
    for key in (key for key in inputs if "residual" in key):  # Large shallow residuals would drown the deep ones.
        inputs[key] = inputs[key] * (HEIGHT // 8 / inputs[key].shape[2] / 4)
    result = run(inputs, path)["noise_pred"]
    assert decibels(result, stock_prediction(pipelines(name), inputs)) >= PASS_DB
    for kept in loras(name):
        assert decibels(result, stock_prediction(fused(models(name), kept), inputs)) < PASS_DB
    for lost in inputs:
        assert decibels(result, stock_prediction(pipelines(name), inputs | {lost: inputs[lost] * 0})) < PASS_DB, lost


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_text_encoders_and_the_vae_equal_stock(exports, pipelines, name):
    (out, summary), pipeline = exports(name), pipelines(name)
    assert summary["verified"] and all(stage["decibels"] >= PASS_DB for stage in summary["stages"])
    for part, key, stock_part in (
        ("decoder", "image", pipeline.vae._decode),
        ("encoder", "latent", pipeline.vae._encode),
    ):
        [given] = (inputs := random_inputs(find(out, f"vae_{part}"))).values()
        expected = stock_part(given.float())
        assert decibels(run(inputs, find(out, f"vae_{part}"))[key], getattr(expected, "sample", expected)) >= PASS_DB
    for end in (end for end in ("", "_2") if name != "klein" and getattr(pipeline, f"text_encoder{end}", None)):
        ids = getattr(pipeline, f"tokenizer{end}")("an otter", padding="max_length", return_tensors="pt").input_ids
        expected = getattr(pipeline, f"text_encoder{end}")(ids, output_hidden_states=True)
        hidden, pooled = run({"input_ids": ids.float()}, find(out, f"text_encoder{end}")).values()
        assert decibels(hidden, expected.hidden_states[-2] if "xl" in name else expected.last_hidden_state) >= PASS_DB
        assert decibels(pooled, expected.text_embeds if end else expected.pooler_output) >= PASS_DB


@pytest.mark.parametrize("name", ["sd15", "lcm", "sdxl", "klein"])
def test_the_packages_generate_the_image_of_stock_diffusers(exports, pipelines, name):
    options = {"steps": 2, "guidance": 3.0, "seed": 5} | ({"negative": "rain"} if name == "sd15" else {})
    image = latentsmith.sample(exports(name)[0], "a red fox", **options)
    assert stock.psnr(image, stock.draw(pipelines(name), "a red fox", size=(WIDTH, HEIGHT), **options)) >= 50
    assert stock.psnr(image, stock.draw(pipelines(name), "a hen", size=(WIDTH, HEIGHT), **options)) < 50


def test_euler_ancestral_and_what_only_a_model_can_do(exports, pipelines, monkeypatch):
    out, options = exports("sd15")[0], {"steps": 2, "guidance": 3.0}
    image = latentsmith.sample(out, "a [trigger]", trigger="fox", sampler="euler-a", **options)
    scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipelines("sd15").scheduler.config)
    monkeypatch.setattr(pipelines("sd15"), "scheduler", scheduler)
    expected = stock.draw(pipelines("sd15"), "a fox", size=(WIDTH, HEIGHT), **options)
    assert stock.psnr(image, expected) >= 50 and "Sampler: Euler a" in image.info["parameters"]
    for settings, words in [({"seed": [1, 2]}, "one --seed at a time"), ({"init_image": image}, "--init-image")]:
        with pytest.raises(LatentsmithError, match=words):
            latentsmith.sample(out, "a fox", **settings)


@pytest.mark.parametrize("name", NAMES[:4])
def test_names_shapes_and_dtypes_are_apples(exports, name):
    out, (h, w), is_xl = exports(name)[0], (HEIGHT // 8, WIDTH // 8), "xl" in name
    unet = [("sample", F16, (2, 4, h, w)), ("timestep", F16, (2,))]
    unet += [("encoder_hidden_states", F16, (2, 64 if name == "sdxl" else 32, 1, 77))]
    unet += [("timestep_cond", F16, (2, 256))] if name == "lcm" else []
    unet += [("time_ids", F16, (2, 6 if name == "sdxl" else 5)), ("text_embeds", F16, (2, 24))] if is_xl else []
    unet += [(f"additional_residual_{n}", F16, (2, c, h // by, w // by)) for n, (c, by) in enumerate(RESIDUALS)]
    expected = {
        DENOISERS[name]: (unet, [("noise_pred", F32, (2, 4, h, w))]),
        "vae_decoder": ([("z", F32 if is_xl else F16, (1, 4, h, w))], [("image", F32, (1, 3, HEIGHT, WIDTH))]),
        "vae_encoder": ([("x", F32 if is_xl else F16, (1, 3, HEIGHT, WIDTH))], [("latent", F32, (1, 8, h, w))]),
    }
    pooled = {"sdxl": {"": 32, "_2": 24}, "sdxl-refiner": {"_2": 24}}.get(name, {"": 32})
    for end, width in pooled.items():
        hidden = ("hidden_embeds" if is_xl else "last_hidden_state", F32, (1, 77, 32))
        expected[f"text_encoder{end}"] = ([("input_ids", F32, (1, 77))], [hidden, ("pooled_outputs", F32, (1, width))])
    found = {path.name: signature(path) for path in out.glob("*.mlpackage")}
    assert found == {f"Stable_Diffusion_version_{name}_{part}.mlpackage": each for part, each in expected.items()}
    casts = [op for op in packages.operations(find(out, "vae_decoder")) if op.op_type == "cast"]
    assert bool(casts) != is_xl  # SDXL's VAE is float32 throughout.


def test_released_unets_take_the_residuals_that_apple_lists():
    released = {each.alias: each.denoiser for family in FAMILIES for each in family.releases}
    sd15, sdxl = (parts.residual_shapes(build_stock(released[n], n), (2, 4, 64, 64)) for n in ("sd15", "sdxl"))
    listed = [(320, 1)] * 3 + [(320, 2)] + [(640, 2)] * 2 + [(640, 4)] + [(1280, 4)] * 2 + [(1280, 8)] * 4
    assert sd15 == [(2, channels, 64 // by, 64 // by) for channels, by in listed] and len(sdxl) == 10


def test_the_tokenizer_files_and_the_metadata(exports, models):
    out, tokenizer = exports("sd15")[0], stock.load(models("sd15")).tokenizer
    assert json.loads((out / "vocab.json").read_text(encoding="utf-8")) == tokenizer.get_vocab()
    merges = [line for line in (out / "merges.txt").read_text().splitlines() if not line.startswith("#")]
    assert merges == [" ".join(pair) for pair in stock.MERGES]
    spec = packages.spec(find(out, "unet"))
    assert spec.specificationVersion == 7 and spec.description.metadata.versionString == "sd15"
    merged = json.loads(spec.description.metadata.userDefined["latentsmith.loras"])
    assert [(each["name"], each["strength"]) for each in merged] == [
        ("b style.v2.safetensors", 0.8),
        ("a.safetensors", -0.6),
    ]
    assert not [path for path in out.rglob("*") if path.is_file() and str(out.parents[1]).encode() in path.read_bytes()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["sdxl", "klein"])
def test_each_attention_form_has_its_layout(exports, name, form):
    """Mochi takes an einsum to mean the Neural Engine."""
    ops = [op for path in denoiser_of(exports(name, form)[0]) for op in packages.operations(path)]
    kinds, norms = (
        {op.op_type for op in ops},
        [op for op in ops if op.op_type == "layer_norm" and len(op.axes.val) == 1],
    )
    if form == "original":
        assert "einsum" not in kinds and {"matmul", "linear"} <= kinds
        return
    assert "einsum" in kinds and not {"matmul", "linear"} & kinds
    assert norms and all(list(op.axes.val) == [1] and op.x.rank == 4 and op.x.shape[2] == 1 for op in norms)
    queries = {op.x.shape[3] for op in ops if op.op_type == "softmax" and op.axis.val == 1}
    most = 640 if name == "sdxl" else 672
    assert max(queries) == most if form == "split-einsum" else max(queries) == 512 and most - 512 in queries
    if name == "sdxl":  # Nothing is transposed but the keys of each attention layer.
        assert [list(op.perm.val) for op in ops if op.op_type == "transpose"] == [[0, 3, 2, 1]] * 20


def test_kleins_form_for_the_neural_engine_has_no_float32_or_rank_5_in_its_blocks(exports):
    """As coremltools reads the packages. Only the sinusoid of the time is float32, before the first block."""
    for form in ("split-einsum", "original"):
        out, summary = exports("klein", form)
        for package in (each for each in summary["packages"] if "vae" not in each["component"]):
            outputs = {name for name, *_ in signature(out / package["path"])[1]}
            results = [op.outputs[0] for op in packages.operations(out / package["path"]) if op.name not in outputs]
            wide = [var for var in results if var.dtype == packages.coremltools().converters.mil.mil.types.fp32]
            counts = [package[f"{kind}operations"] for kind in ("", "float32_", "rank_5_")]
            assert counts == [len(results), len(wide), 0] and max(var.rank for var in results) == 4
            assert any(var.rank > 2 for var in wide) == (form == "original")


def test_chunks_hold_half_the_weights_each_and_feed_one_another_by_name(exports):
    first, second = denoiser_of(exports("sdxl", "original")[0])
    assert first.name.endswith("_control-unet_chunk1.mlpackage") and second.name.endswith("_chunk2.mlpackage")
    (inputs, carried), (taken, outputs) = signature(first), signature(second)
    assert (inputs, outputs) == signature(find(exports("sdxl")[0], "unet"))
    assert {*carried} <= {*taken} <= {*carried, *inputs} and {dtype for _, dtype, _ in carried} == {F32}
    sizes = [next(path.rglob("weight.bin")).stat().st_size for path in (first, second)]
    assert 0.45 < sizes[0] / sum(sizes) < 0.55


@pytest.mark.parametrize("name", ["sdxl", "klein"])
def test_coremltools_would_write_the_same_operations(exports, name):
    """Core ML fills in no parameter that is left out, and coremltools' reader does."""
    for path in exports(name)[0].glob("*.mlpackage"):
        written = [(op.type, {*op.inputs}) for op in packages.messages(path) if op.type != "const"]
        assert written == [(op.op_type, {*op.inputs}) for op in packages.operations(path)]


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_controlnet_equals_stock_diffusers_and_feeds_the_unet(exports, models, tmp_path, name):
    torch.manual_seed(0)
    unet = stock.load(models(name)).unet
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4, 8, 8))
    for parameter in controlnet.parameters():
        if not parameter.any():  # Its last layers begin at zero.
            parameter.data.normal_(0, 0.1)
    controlnet.save_pretrained(tmp_path / "edges-v1")
    options = {"controlnet": tmp_path / "edges-v1", "components": "controlnet"}
    assert latentsmith.export(models(name), to="coreml", out=tmp_path / "out", **options, **SIZE)["verified"]
    [path] = (tmp_path / "out").glob("*.mlpackage")
    (taken, given), unet_takes = signature(path), signature(find(exports(name)[0], "unet"))[0]
    assert path.name == "ControlNet_edges-v1.mlpackage" and taken[-1] == ("controlnet_cond", F16, (2, 3, HEIGHT, WIDTH))
    assert taken[:-1] + [(key, F16, shape) for key, _, shape in given] == unet_takes
    inputs = random_inputs(path)
    with torch.no_grad():
        down, middle = controlnet(**packages.unet_arguments(inputs), return_dict=False)
    results = run(inputs, path).values()
    assert all(decibels(*pair) >= PASS_DB for pair in zip(results, [*down, middle], strict=True))
    with pytest.raises(LatentsmithError, match="is for another model: it has"):
        latentsmith.export(models("sdxl-refiner"), to="coreml", out=tmp_path / "other", **options)

    if name == "sd15":  # SDXL's has all of its layers, and more.
        return
    state = controlnet.state_dict()
    originals = {f"control_model.{STATE_DICT_ADAPTER.naming(state)(key).name}": each for key, each in state.items()}
    known = {key: each for key, each in state.items() if "add_embedding" not in key}  # diffusers drops SDXL's.
    torch.testing.assert_close(convert_controlnet_checkpoint(originals, controlnet.config), known)
    for kind, tensors in (("original", originals), ("plain", state)):
        options["controlnet"], out = saved(tensors, tmp_path / f"{kind}.safetensors"), tmp_path / kind
        latentsmith.export(models(name), to="coreml", out=out, no_verify=True, **options, **SIZE)
        assert next(find(out, kind).rglob("weight.bin")).read_bytes() == next(path.rglob("weight.bin")).read_bytes()
    with pytest.raises(LatentsmithError, match=r"the ControlNet in .*plain\.safetensors"):
        latentsmith.export(models("sdxl-refiner"), to="coreml", out=tmp_path / "other", **options)


def test_a_single_file_in_the_suites_layout(tmp_path_factory, cli, tmp_path):
    model, out = packages.minimal(tmp_path_factory), tmp_path / "out"
    file = exported(model, tmp_path / "dream shaper.v8.safetensors")
    loras = [
        (saved(UNET_LORA, tmp_path / "b style.v2.safetensors"), 0.8),
        (saved(TEXT_LORA, tmp_path / "a.safetensors"), -0.6),
    ]
    flags = [word for path, strength in loras for word in ("--lora", f"{path}:{strength}")]
    flags += ["--layout", "comfy", "--size", "48x16", "--controlnet-inputs", "--attention", "original"]
    flags += ["--components", FOR_SAMPLING]
    done = cli("export", file, "--to", "coreml", "--out", out, *flags, "--bits", 8, "--json")
    assert done.code == 0 and done.json["verified"]
    path, pipeline = out / "dream_shaper_a_b_style_1x48x16_cn_orig_q8_unet.mlpackage", fused(model, *loras)
    assert signature(path)[0][2] == ("encoder_hidden_states", F16, (1, 77, 16))
    inputs = random_inputs(path)
    assert decibels(run(inputs, path)["noise_pred"], stock_prediction(pipeline, inputs)) >= 45
    expected = stock.draw(pipeline, "a fox", size=(48, 16), steps=2)
    assert stock.psnr(latentsmith.sample(out, "a fox", steps=2, guidance=3.0), expected) >= 38  # A batch of 1, twice.


def test_sizes_share_their_weights_though_positions_differ(models, tmp_path):
    out, options = tmp_path / "out", {"components": "transformer", "chunks": True, "bits": 8}
    summary = latentsmith.export(models("klein"), to="coreml", out=out, size=[SIZE["size"], "64"], **options)
    wide, small = ({path.parts[-5]: path for path in (out / n).rglob("weight.bin")} for n in (SIZE["size"], "64x64"))
    assert len(wide) == 2 and all(path.samefile(small[name]) for name, path in wide.items())
    assert summary["verified"] and len(summary["stages"]) == 2
    assert summary["bytes"] <= sum(map(len, packages.contents(out).values())) - 0.9 * sum(
        path.stat().st_size for path in wide.values()
    )


def test_each_size_has_a_whole_folder(tmp_path_factory, tmp_path):
    out = tmp_path / "out"
    summary = latentsmith.export(
        packages.minimal(tmp_path_factory), to="coreml", out=out, size=["48x16", "16"], components=FOR_SAMPLING
    )
    wide, small = ({path.parts[-5]: path for path in (out / n).rglob("weight.bin")} for n in ("48x16", "16x16"))
    assert len(wide) == 3 and all(path.samefile(small[name]) for name, path in wide.items())
    assert (out / "16x16/vocab.json").exists() and summary["verified"] and len(summary["stages"]) == 5
    assert latentsmith.sample(out, "a fox", size="16x16", steps=1).size == (16, 16)
    with pytest.raises(LatentsmithError, match="generates images only at 48x16, 16x16"):
        latentsmith.sample(out, "a fox", size="32x32")


def test_a_run_is_exported_with_its_lora(train, models, tmp_path):
    folder, out = train("klein", steps=2, lr=0.3), tmp_path / "out"
    latentsmith.export(folder, to="coreml", out=out, components="transformer", no_verify=True, **SIZE)
    inputs = random_inputs(path := find(out, "transformer"))
    with_it, without = fused(models("klein"), (folder / "lora.safetensors", 1.0)), stock.load(models("klein"))
    scores = [decibels(run(inputs, path)["noise_pred"], stock_prediction(each, inputs)) for each in (with_it, without)]
    assert scores[0] >= PASS_DB > scores[1]


def judged(out, prompts):
    return [judge(latentsmith.sample(out, each.caption, seed=1000 + n, steps=8)) for n, each in enumerate(prompts)]


def test_the_judge_accepts_the_starters_images_from_six_bit_packages(cli, tmp_path):
    out, prompts = tmp_path / "starter", some_scenes(scenes.KNOWN_SUBJECTS, 4)
    done = cli("export", "starter", "--to", "coreml", "--out", out, "--bits", 6, "--json")
    assert done.code == 0 and done.json["verified"]
    depths = {each["component"]: each["bits_per_weight"] for each in done.json["packages"]}
    assert 6 < depths["unet"] < 6.5 and depths["vae_decoder"] == depths["vae_encoder"] == 16
    text = packages.operations(find(out, "text_encoder"))
    assert {op.x.op.op_type for op in text if op.op_type == "gather" and op.x.shape[0] > 77} == {"const"}
    assert {op.lut.shape for op in text if op.op_type == "constexpr_lut_to_dense"} == {(64,)}
    assert judged(out, prompts) == prompts

    shutil.move(out, tmp_path / "moved")
    sampled = cli(
        "sample", tmp_path / "moved", "--prompt", "a house", "--steps", 2, "--out", tmp_path / "a.png", "--json"
    )
    with Image.open(tmp_path / "a.png") as image:
        assert json.loads(image.info["latentsmith"])["engine"] == sampled.json["engine"] == done.json["engine"]
    if platform.system() != "Darwin":
        assert sampled.json["engine"] == "torch" and all(
            "has run on Apple hardware" in each.err for each in (done, sampled)
        )


@pytest.mark.macos
@pytest.mark.skipif(platform.system() != "Darwin", reason="this machine has no Core ML")
@pytest.mark.parametrize("form", FORMS)
def test_core_ml_runs_the_compiled_starter(tmp_path, form):
    """On a Mac, every other test in this file also runs its packages in Core ML."""
    summary = latentsmith.export("starter", to="coreml", out=tmp_path / "out", attention=form, bits=6, compile=True)
    assert summary["verified"] and summary["engine"] == "coreml"
    [described] = json.loads((tmp_path / "out/Resources/Unet.mlmodelc/metadata.json").read_text())
    assert ("Ios16.einsum" in described["mlProgramOperationTypeHistogram"]) == (form != "original")
    prompts = some_scenes(scenes.KNOWN_SUBJECTS, 6)
    assert judged(tmp_path / "out", prompts) == prompts
