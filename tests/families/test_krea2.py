"""What Krea 2 has beyond the contract: its single files, its schedules, and its norms in 16 bits."""

import diffusers
import peft
import pytest
import torch
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_krea2_lora_to_diffusers
from diffusers.loaders.single_file_utils import convert_krea2_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file
from support import stock
from support.datasets import write_files, write_photos
from support.fast import gradient_error, graphs  # noqa: F401
from support.runs import PARITY_DB, QUIET, ours
from support.single_files import hollow, plain_tensors, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.checkpoints import krea, wan
from latentsmith.compute.devices import Placement
from latentsmith.families.krea2 import RAW, Krea2
from latentsmith.files.state_dict import shapes_of
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import open_model
from latentsmith.weights.key_conversion import original_shapes, to_original
from latentsmith.weights.loader import read_weights, stock_meta_model


def comfy_shapes():
    """Of `SingleStreamDiT` in ComfyUI's comfy/ldm/krea2/model.py, at its default sizes."""
    layers = {"first": (6144, 64), "tmlp.0": (6144, 256), "tmlp.2": (6144, 6144), "tproj.1": (36864, 6144)}
    layers |= {"txtmlp.1": (6144, 2560), "txtmlp.3": (6144, 6144), "last.linear": (64, 6144)}
    shapes = {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes |= {"txtmlp.0.scale": (2560,), "last.norm.scale": (6144,), "last.modulation.lin": (2, 6144)}
    shapes |= {f"blocks.{n}.mod.lin": (36864,) for n in range(28)}
    blocks = {f"blocks.{n}": (6144, 1536, 16384) for n in range(28)}
    blocks |= {f"txtfusion.{kind}_blocks.{n}": (2560, 2560, 6912) for kind in ("layerwise", "refiner") for n in (0, 1)}
    for block, (width, shared, inner) in blocks.items():
        outputs = {"attn.wq": width, "attn.wk": shared, "attn.wv": shared, "attn.gate": width, "attn.wo": width}
        outputs |= {"mlp.gate": inner, "mlp.up": inner}
        layers |= {f"{block}.{name}": (rows, width) for name, rows in outputs.items()}
        layers[f"{block}.mlp.down"] = width, inner
        shapes |= {f"{block}.{name}norm.scale": (width,) for name in ("pre", "post")}
        shapes |= {f"{block}.attn.qknorm.{name}norm.scale": (128,) for name in "qk"}
    return shapes | {f"{name}.weight": shape for name, shape in (layers | {"txtfusion.projector": (1, 12)}).items()}


def test_the_released_names_and_shapes_are_comfyuis(tmp_path, capsys):
    shapes = shapes_of(stock_meta_model(RAW.denoiser, "Krea 2").state_dict())
    assert original_shapes(shapes, krea.naming(shapes)) == comfy_shapes()
    unused = dict.fromkeys(("last.up.weight", "last.down.weight"), (6144, 6144))
    family = open_model(hollow(comfy_shapes() | unused, tmp_path / "a.safetensors"), models_dir="")
    family.check_denoiser()
    assert "If it is that, give --release krea2-turbo." in capsys.readouterr().err
    released = diffusers.Krea2Transformer2DModel.extract_init_dict(dict(family.meta_denoiser().config))[0]
    expected = stock_meta_model(RAW.denoiser, "Krea 2").config
    assert released == {key: expected[key] for key in released} | {"axes_dims_rope": list(expected.axes_dims_rope)}


def test_a_lora_of_every_released_layer_is_named_as_diffusers_reads_it():
    keys = Krea2.key_map({DENOISER: lambda: stock_meta_model(RAW.denoiser, "Krea 2")})
    paths = [path for path, shape in keys.shapes(DENOISER).items() if len(shape) == 2]
    named = {f"diffusion_model.{keys.original_name(path)}.lora_A.weight": path for path in paths}
    assert len(named) == 264  # As musubi-tuner counts them.
    converted = _convert_non_diffusers_krea2_lora_to_diffusers(named)
    assert converted == {f"transformer.{path}.lora_A.weight": path for path in paths}


def test_a_lora_may_leave_the_number_off_to_out_as_comfyui_allows(tmp_path):
    name = "transformer.transformer_blocks.27.attn.to_out"
    lora = hollow({f"{name}.lora_A.weight": (4, 6144), f"{name}.lora_B.weight": (6144, 4)}, tmp_path / "a.safetensors")
    assert "krea2" in latentsmith.inspect(lora)["fits"]


def test_comfyuis_three_files_draw_what_the_folder_does(models, tmp_path):
    model, tensors = models("krea2"), plain_tensors(models("krea2"), tmp_path)
    own = load_file(model / "transformer/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(convert_krea2_transformer_checkpoint_to_diffusers(dict(tensors)), own, rtol=0, atol=0)
    weights = read_weights(open_model(model).model_files.vae)
    vae = {key: each.read() for key, each in to_original(weights, wan.QWEN_IMAGE_VAE.naming(weights)).items()}
    file = saved({f"model.diffusion_model.{key}": each for key, each in tensors.items()}, tmp_path / "a.safetensors")
    image = ours(file, vae=saved(vae, tmp_path / "vae.safetensors"), text_encoder=model)
    assert stock.psnr(image, stock.draw(stock.load(model), "a red fox")) >= PARITY_DB
    assert latentsmith.inspect(tmp_path / "vae.safetensors")["kind"] == "Qwen-Image VAE"


def test_the_layers_that_are_read_are_the_models_own_and_survive_an_export(models, tmp_path):
    model = stock.copy(models("krea2-turbo"), tmp_path / "krea2-turbo")
    stock.edit_json(model / "model_index.json", text_encoder_select_layers=list(range(1, 13)))
    latentsmith.export(model, to="diffusers", out=tmp_path / "out")
    expected = stock.draw(stock.load(tmp_path / "out", name="krea2-turbo"), "a red fox", guidance=1.0)
    assert stock.psnr(ours(model, guidance=1.0), expected) >= PARITY_DB
    assert stock.psnr(ours(models("krea2-turbo"), guidance=1.0), expected) < PARITY_DB
    stock.edit_json(model / "model_index.json", text_encoder_select_layers=[1, 2])
    with pytest.raises(LatentsmithError, match="must be the numbers of 12 layers"):
        ours(model, guidance=1.0)


@pytest.mark.parametrize(("name", "side", "mu"), [("krea2", 32, 0.5), ("krea2", 160, 1.15), ("krea2-turbo", 32, 1.15)])
def test_raws_shift_ends_at_1280_pixels_and_turbos_is_fixed(models, name, side, mu):
    latents = torch.zeros(1, 16, side, side)
    noised = open_model(models(name)).process.add_noise(latents, latents, torch.tensor([0.5]))
    assert noised.time.logit().item() == pytest.approx(mu, abs=1e-5)


def test_a_small_scale_of_a_norm_is_not_rounded_away_in_bfloat16(models):
    network = open_model(models("krea2")).load_denoiser(Placement(torch.device("cpu"), torch.bfloat16)).network
    network.final_layer.norm.weight.fill_(2**-9)
    assert network.final_layer.norm(torch.full((64,), 100.0)).tolist() == pytest.approx([1 + 2**-9] * 64)


def test_a_dora_of_the_layer_with_one_output_matches_peft(train, models, tmp_path):
    run = train("krea2", adapter="dora", lr=1e-2)
    assert latentsmith.export(run, to="comfy", out=tmp_path / "comfy.safetensors")["verified"]
    latentsmith.export(run, to="peft", out=tmp_path / "peft")
    pipeline = stock.load(models("krea2"))
    merged = peft.PeftModel.from_pretrained(pipeline.transformer, tmp_path / "peft/transformer")
    assert merged.text_fusion.projector.lora_magnitude_vector["default"].weight.shape == (1,)
    assert stock.psnr(ours(run), stock.draw(pipeline, "a red fox")) >= PARITY_DB


@pytest.mark.slow
def test_captions_of_any_length_share_compiled_blocks(models, tmp_path, steps, graphs):  # noqa: F811
    photos = write_photos(tmp_path / "photos", 8, [(64, 64), (96, 48)])
    write_files(photos, {f"{index}.txt": "a hen " * (1 + 2 * index) for index in range(8)})
    settings = QUIET | {"steps": 4, "batch_size": 2, "quantize": "int8", "offload": 1, "gradient_checkpointing": True}
    for mode in ("on", "off"):
        summary = latentsmith.train(photos, models("krea2"), tmp_path / mode, compile=mode, **settings)
        assert summary["memory"]["compiled"] == (mode == "on")
        assert summary["memory"]["checkpointed_blocks"] == 3  # One of them fuses the text's layers.
    assert len({step.batches[0].conditioning["text_mask"].shape for step in steps}) == 4
    assert graphs() == 1
    assert gradient_error(steps[3].gradients, steps[7].gradients) < 1e-3
