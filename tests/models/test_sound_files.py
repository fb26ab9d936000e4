"""What real checkpoints carry is passed over, and what is not supported is named. Neither is called damage."""

import argparse

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.single_files import hollow, plain_tensors, saved, under

from latentsmith import LatentsmithError
from latentsmith.files.state_dict import shapes_of
from latentsmith.models.registry import ALIASES, open_model
from latentsmith.weights.loader import build_empty, matching_weights

pytestmark = pytest.mark.slow
UNET, ONE = "model.diffusion_model.", torch.ones(1)


@pytest.fixture(scope="module")
def plain(models, tmp_path_factory):
    return {name: plain_tensors(models(name), tmp_path_factory.mktemp(name)) for name in ("sd15", "sdxl", "flux1-dev")}


def text_weights(family):
    """What its text encoders are filled with."""
    found = [matching_weights(e.files, shapes_of(e.meta_model().state_dict()), e.rename) for e in family.text.encoders]
    return [{key: tensor.read() for key, tensor in weights.items()} for weights in found]


def refusal(path):
    with pytest.raises(LatentsmithError) as raised:
        open_model(path).check_denoiser()
    assert "damaged" not in str(raised.value) and str(path) in str(raised.value)
    return str(raised.value)


def test_what_merging_leaves_in_a_checkpoint(plain, models, hub, tmp_path, capsys):
    model = hub.models[ALIASES["sdxl"]] = models("sdxl")
    silent = [
        "first_stage_model.model_ema.decay",
        "first_stage_model.loss.logvar",
        "denoiser.sigmas",
        "model_ema.decay",
    ]
    silent += [UNET + "model_sampling.sigmas", "embedding_manager.embedder.weight", "global_step"]
    silent += [f"conditioner.embedders.1.model.{name}" for name in ("logit_scale", "visual.proj", "attn_mask")]
    named = ["control_model.zero_convs.0.0.bias", "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_up.weight", "stray"]
    tensors = plain["sdxl"] | dict.fromkeys(silent + named, ONE) | under(plain["sd15"], "cond_stage", "cond_stage")
    tensors["conditioner.embedders.1.model.text_projection.weight"] = torch.zeros(24, 32)
    tensors["conditioner.embedders.0.transformer.text_model.encoder.layers.0.mlp.fc1.bias"] = torch.ones(64)
    expected = text_weights(open_model(model))
    expected[0]["encoder.layers.0.mlp.fc1.bias"] = torch.ones(64)
    family = open_model(saved(tensors, tmp_path / "merged.safetensors"))
    family.check_weights()
    torch.testing.assert_close(text_weights(family), expected, rtol=0, atol=0)
    said = capsys.readouterr().err
    assert all(key in said for key in [*named, "cond_stage_model."]) and not any(key in said for key in silent)


def test_a_ckpt_with_its_trainers_state_among_the_tensors(plain, models, hub, tmp_path):
    hub.models[ALIASES["sd15"]] = models("sd15")
    torch.save(plain["sd15"] | {"callbacks": {"best": ONE}, "lr_schedulers": [{}]}, path := tmp_path / "a.ckpt")
    open_model(path).check_weights()
    torch.save({"string_to_param": {"*": ONE}, "name": "fox"}, path)
    assert "it holds string_to_param, name" in refusal(path)
    torch.save({"callback": argparse.Namespace()}, path, _use_new_zipfile_serialization=False)
    assert "holds more than tensors" in refusal(path)


def test_what_text_encoders_carry(models, tmp_path):
    extras = {
        ("flux1-dev", "text_encoder"): ["logit_scale", "vision_model.post_layernorm.bias", "text_projection.weight"],
        ("flux1-dev", "text_encoder_2"): ["decoder.final_layer_norm.weight", "lm_head.weight", "spiece_model"],
        ("klein", "text_encoder"): ["lm_head.weight", "model.rotary_emb.inv_freq"],
        ("flux2-dev", "text_encoder"): ["tekken_model", "vision_encoder.ln_pre.weight", "pre_mm_projector_norm.weight"],
        ("sdxl", "text_encoder_2"): ["logit_scale", "text_model.embeddings.position_ids"],
    }
    for (name, folder), keys in extras.items():
        tensors = load_file(models(name) / folder / "model.safetensors") | dict.fromkeys(keys, torch.ones(32, 32))
        if name == "sdxl":  # As ComfyUI once kept it.
            tensors["text_projection"] = tensors.pop("text_projection.weight").T
        family = open_model(models(name), text_encoder=[saved(tensors, tmp_path / f"{name}-{folder}.safetensors")])
        torch.testing.assert_close(text_weights(family), text_weights(open_model(models(name))), rtol=0, atol=0)


def test_an_unsupported_model_lends_its_parts(plain, models, tmp_path):
    t5 = load_file(models("flux1-dev") / "text_encoder_2/model.safetensors")
    tensors = {UNET + "joint_blocks.0.x_block.attn.qkv.weight": ONE} | under(plain["sd15"], "first", "first")
    path = saved(tensors | under(t5, "", "text_encoders.t5xxl.transformer."), tmp_path / "sd3.safetensors")
    assert "holds Stable Diffusion 3, which latentsmith does not support" in refusal(path)
    open_model(models("sd15"), path).check_weights()
    open_model(models("flux1-dev"), text_encoder=[path]).check_weights()


def test_variants_of_supported_models_are_named(plain, tmp_path):
    flux, sdxl = plain["flux1-dev"], plain["sdxl"]
    chroma = {key: t for key, t in flux.items() if not any(word in key for word in ("mod", "time_in", "vector_in"))}
    variants = [
        ("Playground v2.5", sdxl | {"edm_mean": ONE, "edm_std": ONE}),
        ("CosXL", sdxl | {"edm_vpred.sigma_max": ONE, "edm_vpred.sigma_min": ONE}),
        ("Chroma", chroma | {"distilled_guidance_layer.in_proj.weight": ONE}),
        ("as Fill, Canny and Depth are", flux | {"img_in.weight": torch.ones(64, 384)}),
        ("is a ControlNet", flux | {"controlnet_blocks.0.weight": ONE}),
        (
            "is a ControlNet",
            under(sdxl, UNET + "input", "control_model.input") | {"control_model.input_hint_block.0": ONE},
        ),
        ("unknown new_layer.weight. It is of an architecture, or a variant", flux | {"new_layer.weight": ONE}),
        ("only a part of the network", {key: t for key, t in sdxl.items() if "middle_block.1" not in key}),
        ("textual inversion", {"clip_g": ONE, "clip_l": ONE}),
        ("is a LoRA", {"diffusion_model.img_in.lora_A.weight": ONE, "diffusion_model.img_in.diff_b": ONE}),
    ]
    for words, tensors in variants:
        assert words in refusal(saved(tensors, tmp_path / "a.safetensors"))


def language_model(kind, **settings):
    return lambda: transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


STOCK = {
    "Stable Diffusion 3": lambda: diffusers.SD3Transformer2DModel(num_layers=1, sample_size=8, pos_embed_max_size=8),
    "Chroma": lambda: diffusers.ChromaTransformer2DModel(num_layers=1, num_single_layers=1),
    "Qwen-Image": lambda: diffusers.QwenImageTransformer2DModel(num_layers=1),
    "Wan": lambda: diffusers.WanTransformer3DModel(num_layers=1),
    "Z-Image Omni": lambda: diffusers.ZImageTransformer2DModel(n_layers=1, siglip_feat_dim=1152),
    "Lumina": lambda: diffusers.Lumina2Transformer2DModel(num_layers=1, num_refiner_layers=1),
    "HunyuanVideo": lambda: diffusers.HunyuanVideoTransformer3DModel(num_layers=1, num_single_layers=1),
    "AuraFlow": lambda: diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=1, num_single_dit_layers=1),
    "PixArt": lambda: diffusers.PixArtTransformer2DModel(num_layers=1, sample_size=8),
    "a ControlNet": lambda: diffusers.FluxControlNetModel(num_layers=1, num_single_layers=1),
    "Gemma": language_model("gemma2", num_hidden_layers=1),
    "Qwen2.5": language_model("qwen2", num_hidden_layers=1),
    "UMT5": language_model("umt5", num_layers=2),
}


@pytest.mark.parametrize("name", STOCK)
def test_other_architectures_are_named(tmp_path, name):
    shapes = shapes_of(build_empty(name, STOCK[name]).state_dict())
    assert name in refusal(hollow(shapes, tmp_path / "a.safetensors"))
