"""What is Z-Image's own. `test_contract.py` has its text, images and steps."""

from dataclasses import replace

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_z_image_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file
from support import stock
from support.datasets import make_image, write_files, write_photos
from support.fast import gradient_error, graphs  # noqa: F401
from support.runs import PARITY_DB, QUIET, metric, ours
from support.single_files import exported, hollow, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.compute.devices import Placement
from latentsmith.diagnostics.steps import StepInputs
from latentsmith.files.state_dict import shapes_of
from latentsmith.lora.formats import read_adapters
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import open_model
from latentsmith.training.memory import plan
from latentsmith.weights.loader import read_weights
from latentsmith.weights.memory_plan import MemoryBudget, fit

WIDTH, INNER, TEXT = 3840, 10240, 2560


def comfy_shapes(width=WIDTH):
    """Those of ComfyUI's NextDiT at Z-Image's size, by the names in its `z_image_to_diffusers`."""
    block = {"attention.qkv": (3 * width, width), "attention.out": (width, width), "feed_forward.w2": (width, INNER)}
    block |= {f"feed_forward.w{number}": (INNER, width) for number in (1, 3)}
    block |= {f"attention.{name}_norm": (128,) for name in "qk"}
    block |= {f"{name}_norm{number}": (width,) for name in ("attention", "ffn") for number in (1, 2)}
    biased = {"x_embedder": (width, 64), "cap_embedder.1": (width, TEXT), "final_layer.linear": (64, width)}
    biased |= {"t_embedder.mlp.0": (1024, 256), "t_embedder.mlp.2": (256, 1024)}
    biased |= {"final_layer.adaLN_modulation.1": (width, 256)}
    plain = {"cap_embedder.0": (TEXT,)}
    for blocks, count in {"layers": 30, "noise_refiner": 2, "context_refiner": 2}.items():
        for index in range(count):
            plain |= {f"{blocks}.{index}.{name}": shape for name, shape in block.items()}
            if blocks != "context_refiner":
                biased[f"{blocks}.{index}.adaLN_modulation.0"] = (4 * width, 256)
    shapes = {f"{name}.weight": shape for name, shape in (plain | biased).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    return shapes | dict.fromkeys(("x_pad_token", "cap_pad_token"), (1, width))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return hollow(comfy_shapes(), tmp_path_factory.mktemp("hollow") / "z_image_turbo_bf16.safetensors")


def test_comfyuis_file_is_known_at_released_size_with_no_hub(released, hub, capsys):
    hub.is_up = False
    family = open_model(released)
    with torch.device("meta"):
        theirs = diffusers.ZImageTransformer2DModel()
    assert shapes_of(read_weights(family.denoiser_files)) == shapes_of(theirs.state_dict())
    assert sum(each.numel() for each in theirs.parameters()) == 6_154_908_736
    network = family.empty_denoiser()
    assert (network.n_heads, network.axes_dims, family.scheduler_config["shift"]) == (30, [32, 48, 48], 6)
    assert "is taken for z-image," in capsys.readouterr().err
    with torch.device("meta"):
        prediction = family.denoiser_class(network)(
            torch.empty(1, 16, 150, 106), torch.empty(1), {"hidden": torch.empty(1, 45, TEXT)}
        )
    assert prediction.shape == (1, 16, 150, 106)


def test_the_variants_that_other_programs_save(tmp_path):
    """A checkpoint's prefix, a norm that nothing runs, and GGUF's shape for the learned padding."""
    shapes = comfy_shapes() | {"norm_final.weight": (WIDTH,), "x_pad_token": (WIDTH,), "cap_pad_token": (WIDTH,)}
    file = hollow({f"model.diffusion_model.{key}": shape for key, shape in shapes.items()}, tmp_path / "a.safetensors")
    assert read_weights(open_model(file).denoiser_files)["cap_pad_token"].read().shape == (1, WIDTH)


@pytest.mark.parametrize(
    ("key", "words"),
    [("dec_net.cond_embed.weight", "works on pixels"), ("layers.0.adaLN_modulation.1.weight", "holds Lumina")],
)
def test_its_relatives_are_refused_by_name(tmp_path, key, words):
    with pytest.raises(LatentsmithError, match=words):
        open_model(hollow(comfy_shapes() | {key: (8, 8)}, tmp_path / "a.safetensors"))


@pytest.mark.parametrize(
    ("name", "endings", "rows", "modules"),
    [
        ("diffusion_model.layers.29.attention.to_k", ("lora_A", "lora_B"), WIDTH, ["attention.to_k"]),  # ai-toolkit
        ("lora_unet_layers_29_attention_to_out_0", ("lora_down", "lora_up"), WIDTH, ["attention.to_out.0"]),  # musubi
        (
            "lora_unet_layers_29_attention_qkv",
            ("lora_down", "lora_up"),
            3 * WIDTH,
            [f"attention.to_{n}" for n in "qkv"],
        ),
        ("diffusion_model.layers.29.attention.out", ("lora_A", "lora_B"), WIDTH, ["attention.to_out.0"]),
    ],
)
def test_other_trainers_loras_are_read(released, tmp_path, name, endings, rows, modules):
    tensors = {f"{name}.{endings[0]}.weight": torch.ones(1, WIDTH), f"{name}.{endings[1]}.weight": torch.ones(rows, 1)}
    adapters = read_adapters(saved(tensors, tmp_path / "lora.safetensors"), open_model(released).lora_keys)
    assert list(adapters[DENOISER]) == [f"layers.29.{each}" for each in modules]


def test_its_three_files_draw_what_its_folder_does(models, tmp_path, hub):
    model = hub.models["Tongyi-MAI/Z-Image"] = models("z-image-turbo")
    tensors = load_file(exported(model, tmp_path / "ours.safetensors"))
    converted = convert_z_image_transformer_checkpoint_to_diffusers(dict(tensors))
    torch.testing.assert_close(converted, dict(stock.load(model).transformer.state_dict()), rtol=0, atol=0)
    assert open_model(tmp_path / "ours.safetensors", model, text_encoder=[model]).defaults.steps == 8

    text = {f"model.{key}": value for key, value in load_file(model / "text_encoder/model.safetensors").items()}
    comfy = tmp_path / "models"
    for kind in ("diffusion_models", "text_encoders", "vae"):
        (comfy / kind).mkdir(parents=True)
    saved(tensors, comfy / "diffusion_models/z.safetensors")
    saved(text, comfy / "text_encoders/qwen_3_4b.safetensors")
    saved(load_file(model / "vae/diffusion_pytorch_model.safetensors"), comfy / "vae/ae.safetensors")
    image = ours("z.safetensors", models_dir=comfy)
    assert stock.psnr(image, stock.draw(stock.load(model), "a red fox")) >= PARITY_DB
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]


def test_turbo_is_told_from_the_base_by_its_shift(models):
    base, turbo = (open_model(models(name)).defaults for name in ("z-image", "z-image-turbo"))
    assert (base.steps, base.guidance, base.training_adapter, base.distilled) == (50, 5, None, "z-image-turbo")
    assert (turbo.steps, turbo.guidance) == (8, 1) and turbo.training_adapter.startswith("ostris/")


def test_it_redraws_an_image_as_diffusers_does(models):
    start, pipeline = make_image(3), diffusers.ZImageImg2ImgPipeline.from_pretrained(models("z-image-turbo"))
    options = {"num_inference_steps": 4, "guidance_scale": 0.0, "generator": torch.Generator().manual_seed(0)}
    [expected] = pipeline("a red fox", image=start, strength=0.6, **options).images
    image = ours(models("z-image-turbo"), init_image=start, strength=0.6, steps=4, guidance=1.0)
    assert stock.psnr(image, expected) >= PARITY_DB


def test_bfloat16_draws_nearly_the_same_image_and_float16_is_refused(models):
    model = models("z-image")
    assert 25 < stock.psnr(ours(model, dtype="bfloat16"), ours(model)) < PARITY_DB
    with pytest.raises(LatentsmithError, match="overflows float16"):
        ours(model, dtype="float16")


def test_an_export_that_it_lacks_is_refused_before_any_work(models, tmp_path, loads):
    with pytest.raises(LatentsmithError, match="z-image cannot be exported"):
        latentsmith.export(models("z-image"), to="coreml", out=tmp_path / "out")
    assert (loads, list(tmp_path.iterdir())) == ([], [])


def test_the_memory_plan_is_for_the_longest_caption(models, tmp_path):
    def planned(name, caption):
        source = write_files(write_photos(tmp_path / name, 2, [(64, 64)]), {"1.txt": caption})
        summary = latentsmith.train(source, models("z-image"), tmp_path / f"{name} run", **QUIET | {"steps": 1})
        return summary["memory"]["predicted_bytes"]

    assert 2 * planned("short", "a hen") < planned("long", "a hen " * 80)


def test_it_is_offloaded_before_it_is_quantized(models, monkeypatch):
    def planned(**mode):
        inputs = StepInputs.of(open_model(models("z-image")), Placement(torch.device("cpu"), torch.float32), 64, mode)
        return inputs.plan()

    def on_a_card_that_is_just_too_small(counts, placement, options, _, *others):
        card = replace(placement, device=torch.device("cuda"))
        room = counts.needs(card)[0] - 1
        return replace(fit(counts, card, options, MemoryBudget(room, room, 10**9), *others), device=placement.device)

    assert "quantization harms this model" in str(planned(quantize="int8"))
    monkeypatch.setattr(plan, "fit", on_a_card_that_is_just_too_small)
    chosen = planned()
    assert chosen.denoiser.quantize == "none" and chosen.denoiser.offload and "harms" not in str(chosen)


@pytest.mark.slow
def test_compiled_blocks_match_and_serve_every_length_of_caption(models, tmp_path, steps, graphs):  # noqa: F811
    """The text's refiner is one kind of block, the image's needs no gradients, and the rest are a third."""
    source = write_photos(tmp_path / "photos", 3, [(96, 64), (64, 64)])
    write_files(source, {f"{index}.txt": "a hen " * (1 + 8 * index) for index in range(3)})
    for mode in ("on", "off"):
        settings = QUIET | {"steps": 3, "lr": 1e-2, "compile": mode, "gradient_checkpointing": True}
        latentsmith.train(source, models("z-image"), tmp_path / mode, **settings)
    assert len({step.batches[0].conditioning["hidden"].shape[1] // 32 for step in steps}) == 3 and graphs() == 3
    assert metric(tmp_path / "on", "loss") == pytest.approx(metric(tmp_path / "off", "loss"), rel=1e-4)
    assert gradient_error(steps[2].gradients, steps[5].gradients) < 1e-3
