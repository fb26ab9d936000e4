"""Every format of one LoRA gives the same weight change. The names here are not taken from our tables."""

import json
import math
import re

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import stock
from support.runs import ours
from support.single_files import saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.lora.adapter import adaptable
from latentsmith.lora.formats import read_adapters, read_lora, to_state_dict, write_lora
from latentsmith.lora.low_rank import LoraFactors
from latentsmith.models.registry import open_model

RANK, ALPHA = 16, 64
ATTENTION = "attentions.0.transformer_blocks.0"
QKV = ["attn.to_q", "attn.to_k", "attn.to_v"]
FLUX = {
    "double_blocks.0.img_attn.qkv": [f"transformer_blocks.0.{part}" for part in QKV],
    "double_blocks.0.txt_attn.qkv": [f"transformer_blocks.0.attn.add_{part}_proj" for part in "qkv"],
    "double_blocks.0.txt_attn.proj": ["transformer_blocks.0.attn.to_add_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    "final_layer.linear": ["proj_out"],
    "img_in": ["x_embedder"],
}
UNET = {
    "input_blocks.3.1.transformer_blocks.0.attn1.to_q": [f"down_blocks.1.{ATTENTION}.attn1.to_q"],
    "middle_block.1.transformer_blocks.0.attn2.to_out.0": [f"mid_block.{ATTENTION}.attn2.to_out.0"],
    "output_blocks.3.1.proj_in": ["up_blocks.1.attentions.1.proj_in"],
    "output_blocks.1.1.conv": ["up_blocks.0.upsamplers.0.conv"],
    "input_blocks.2.0.op": ["down_blocks.0.downsamplers.0.conv"],
    "middle_block.2.emb_layers.1": ["mid_block.resnets.1.time_emb_proj"],
}
MODULES = {  # Other programs' name for a module, and the modules of diffusers that it is a stack of.
    "sd15": UNET,
    "sdxl": UNET | {"label_emb.0.2": ["add_embedding.linear_2"]},
    "flux1-dev": FLUX
    | {
        "single_blocks.1.linear1": [f"single_transformer_blocks.1.{part}" for part in [*QKV, "proj_mlp"]],
        "double_blocks.0.txt_mod.lin": ["transformer_blocks.0.norm1_context.linear"],
        "vector_in.in_layer": ["time_text_embed.text_embedder.linear_1"],
    },
    "flux2-dev": FLUX
    | {
        "single_blocks.1.linear1": ["single_transformer_blocks.1.attn.to_qkv_mlp_proj"],
        "double_stream_modulation_txt.lin": ["double_stream_modulation_txt.linear"],
        "guidance_in.out_layer": ["time_guidance_embed.guidance_embedder.linear_2"],
    },
}
# The prefix, whether it has other programs' names, the two suffixes, and where alpha is.
LORA_FORMATS = {
    "peft": ("base_model.model.", False, "lora_A", "lora_B", "beside"),
    "peft, rsLoRA": ("base_model.model.", False, "lora_A", "lora_B", "beside, by the root"),
    "peft, a state dict": ("", False, "lora_A.default", "lora_B.default", "nowhere"),
    "diffusers": ("{}.", False, "lora_A", "lora_B", "header"),
    "diffusers, older": ("{}.", False, "lora.down", "lora.up", "nowhere"),
    "kohya, diffusers' names": ("lora_unet_", False, "lora_down", "lora_up", "tensor"),
    "kohya, original names": ("lora_unet_", True, "lora_down", "lora_up", "tensor"),
    "ai-toolkit, split": ("{}.", False, "lora_A", "lora_B", "nowhere"),
    "ai-toolkit, fused": ("diffusion_model.", True, "lora_A", "lora_B", "nowhere"),
    "ComfyUI, with alpha": ("diffusion_model.", True, "lora_A", "lora_B", "tensor"),
    "ComfyUI, down and up": ("diffusion_model.", True, "lora_down", "lora_up", "nowhere"),
}


def change(down, up):
    return up.flatten(1) @ down.flatten(1)


def pairs(adapters):
    return {role: {path: (each.down, each.up) for path, each in adapter.items()} for role, adapter in adapters.items()}


def changes(adapter):
    return {path: change(factors.down, factors.up) for path, factors in adapter.items()}


def drawn(shape, generator, rank=RANK):
    up = torch.randn(shape[0], rank, *[1] * (len(shape) - 2), generator=generator)
    return torch.randn(rank, *shape[1:], generator=generator) / 16, up / 16


@pytest.fixture(scope="module", params=MODULES)
def case(request, models):
    """A family, and for each stack its shared down and its modules' ups."""
    family, generator = open_model(models(request.param)), torch.Generator().manual_seed(0)
    modules, stacks = adaptable(family.empty_denoiser()), {}
    for name, paths in MODULES[request.param].items():
        pairs = [drawn(modules[path].weight.shape, generator) for path in paths]
        stacks[name] = pairs[0][0], {path: up for path, (_, up) in zip(paths, pairs, strict=True)}
    return family, stacks


@pytest.mark.parametrize("lora_format", LORA_FORMATS)
def test_every_format_gives_the_same_weight_change(case, tmp_path, lora_format):
    (family, stacks), (prefix, is_foreign, down_name, up_name, alpha) = case, LORA_FORMATS[lora_format]
    tensors, folder = {}, family.denoiser_folder
    for theirs, (down, ups) in stacks.items():
        stack = torch.cat(list(ups.values()))
        stack = stack.roll(len(stack) // 2, 0) if "adaLN" in theirs else stack
        for name, up in {theirs: stack}.items() if is_foreign else ups.items():
            name = prefix.format(folder) + (name.replace(".", "_") if prefix == "lora_unet_" else name)
            tensors |= {
                f"{name}.{down_name}.weight": down,
                f"{name}.{up_name}.weight": up * (ALPHA / RANK if alpha == "nowhere" else 1),
            }
            tensors |= {f"{name}.alpha": torch.tensor(ALPHA)} if alpha == "tensor" else {}
    beside = {
        "beside": {"lora_alpha": ALPHA},
        "beside, by the root": {"lora_alpha": ALPHA / math.sqrt(RANK), "use_rslora": True},
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(beside.get(alpha, {})))
    header = {"lora_adapter_metadata": json.dumps({f"{folder}.lora_alpha": ALPHA})} if alpha == "header" else None
    adapters = read_adapters(saved(tensors, tmp_path / "adapter_model.safetensors", header), family.lora_keys)
    expected = {path: ALPHA / RANK * change(down, up) for down, ups in stacks.values() for path, up in ups.items()}
    torch.testing.assert_close(changes(adapters["denoiser"]), expected)


def test_what_peft_itself_saves(models, tmp_path):
    """With a rank and an alpha of their own for some modules, and pickled."""
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {r"transformer_blocks\.\d\.attn\.to_[kv]": 3}}
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False, **patterns
    )
    network = peft.get_peft_model(stock.load(models("klein")).transformer, config)
    network.save_pretrained(tmp_path, safe_serialization=False)
    layers = {p: m for p, m in network.base_model.model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
    adapters = read_adapters(tmp_path / "adapter_model.bin", open_model(models("klein")).lora_keys)
    torch.testing.assert_close(
        changes(adapters["denoiser"]), {p: m.get_delta_weight("default") for p, m in layers.items()}
    )


def test_stacking_grows_the_rank_only_as_it_must(models, tmp_path):
    keys, generator = open_model(models("flux1-dev")).lora_keys, torch.Generator().manual_seed(0)
    single, double = "single_transformer_blocks.0.", "transformer_blocks.0."
    adapter = {
        single + "attn.to_k": LoraFactors(*drawn((64, 64), generator, 2)),
        single + "proj_mlp": LoraFactors(*drawn((256, 64), generator, 3)),
    }
    down = drawn((64, 64), generator)[0]
    adapter |= {double + part: LoraFactors(down.clone(), drawn((64, 64), generator)[1]) for part in QKV}
    tensors = to_state_dict({"denoiser": adapter}, keys.lora_formats.kohya, keys)
    alphas = {"lora_unet_single_blocks_0_linear1.alpha": 5, "lora_unet_double_blocks_0_img_attn_qkv.alpha": RANK}
    assert {key: tensor.item() for key, tensor in tensors.items() if "alpha" in key} == alphas
    stack = change(*(tensors[f"lora_unet_single_blocks_0_linear1.lora_{part}.weight"] for part in ("down", "up")))
    zeros, each = torch.zeros(64, 64), changes(adapter)
    torch.testing.assert_close(stack, torch.cat([zeros, each[single + "attn.to_k"], zeros, each[single + "proj_mlp"]]))
    torch.testing.assert_close(
        pairs(read_adapters(saved(tensors, tmp_path / "a.safetensors"), keys)),
        pairs({"denoiser": adapter}),
        rtol=0,
        atol=0,
    )


CLIP_V, T5_V = "encoder.layers.2.self_attn.v_proj", "encoder.block.1.layer.0.SelfAttention.v"
TEXT = [  # A model, the role and path of one of its modules, and that module's formats.
    ("sd15", "text_encoder", CLIP_V, ["lora_te_text_model_{_}", "text_encoder.text_model.{}", "text_encoder.{}"]),
    ("sd15", "text_encoder", CLIP_V, ["text_encoder.text_model.encoder.layers.2.self_attn.to_v"]),
    ("sdxl", "text_encoder", CLIP_V, ["lora_te1_text_model_{_}", "text_encoders.clip_l.transformer.text_model.{}"]),
    (
        "sdxl",
        "text_encoder_2",
        f"text_model.{CLIP_V}",
        ["lora_te2_{_}", "text_encoder_2.{}", "text_encoders.clip_g.transformer.{}"],
    ),
    ("sdxl", "text_encoder_2", "text_projection", ["lora_te2_{_}"]),
    ("sdxl-refiner", "text_encoder_2", f"text_model.{CLIP_V}", ["lora_te_{_}", "lora_te2_{_}"]),
    ("flux1-dev", "text_encoder", CLIP_V, ["lora_te1_text_model_{_}"]),
    ("flux1-dev", "text_encoder_2", T5_V, ["lora_te3_{_}", "lora_te2_{_}", "text_encoders.t5xxl.transformer.{}"]),
    (
        "klein",
        "text_encoder",
        "layers.35.mlp.up_proj",
        ["lora_te_{_}", "lora_te1_model_{_}", "text_encoders.qwen3_4b.transformer.model.{}"],
    ),
    (
        "flux2-dev",
        "text_encoder",
        "layers.3.mlp.up_proj",
        ["text_encoder.model.language_model.{}", "text_encoder.language_model.model.{}"],
    ),
    (
        "sd15",
        "denoiser",
        f"mid_block.{ATTENTION}.attn1.to_out.0",
        [f"unet.mid_block.{ATTENTION}.attn1.processor.to_out"],
    ),
]


@pytest.mark.parametrize(("name", "role", "path", "lora_formats"), TEXT)
def test_text_encoders_and_older_names(models, tmp_path, name, role, path, lora_formats):
    keys = open_model(models(name)).lora_keys
    down, up = drawn(keys.shapes(role)[path], torch.Generator().manual_seed(0))
    modules = [lora_format.format(path, _=path.replace(".", "_")) for lora_format in lora_formats]
    files = [{f"{module}_lora.down.weight": down, f"{module}_lora.up.weight": up} for module in modules]
    files += [
        to_state_dict({role: {path: LoraFactors(down, up)}}, lora_format, keys)
        for lora_format in keys.lora_formats[1:3]
    ]
    for tensors in files:
        torch.testing.assert_close(
            pairs(read_adapters(saved(tensors, tmp_path / "a.safetensors"), keys)), {role: {path: (down, up)}}
        )


def test_layers_that_are_never_loaded_may_be_adapted_but_must_exist(models, tmp_path):
    def lora(*modules):
        down, up = drawn((32, 16), torch.Generator().manual_seed(0))
        tensors = {f"text_encoder.{m}.lora_{p}.weight": t * 4 for m in modules for p, t in (("A", down), ("B", up))}
        return saved(tensors, tmp_path / "a.safetensors")

    model, first = models("klein"), "model.layers.0.mlp.up_proj"
    image = ours(model, steps=1, guidance=1.0, lora=lora(first, "model.layers.30.mlp.up_proj", "lm_head"))
    assert (
        image.tobytes()
        == ours(model, steps=1, guidance=1.0, lora=lora(first)).tobytes()
        != ours(model, steps=1, guidance=1.0).tobytes()
    )
    with pytest.raises(LatentsmithError, match=r"no module .*layers\.36"):
        ours(model, lora=lora("model.layers.36.mlp.up_proj"))


@pytest.mark.parametrize("name", ["lcm", "sdxl", "flux1-schnell", "flux2-dev"])
def test_diffusers_loads_the_format_of_a_run(models, tmp_path, name):
    family, pipeline, generator = open_model(models(name)), stock.load(models(name)), torch.Generator().manual_seed(0)
    targets = "|".join(filter(None, (family.lora_targets, family.convolution_targets)))
    modules = {p: m for p, m in adaptable(stock.denoiser(pipeline)).items() if re.fullmatch(targets, p)}
    adapter = {
        path: LoraFactors(*(t.bfloat16() for t in drawn(m.weight.shape, generator, 2))) for path, m in modules.items()
    }
    write_lora(path := tmp_path / "lora.safetensors", adapter, family.lora_keys, {})
    assert {tensor.dtype for key, tensor in load_file(path).items() if "alpha" not in key} == {torch.bfloat16}
    pipeline.load_lora_weights(tmp_path, weight_name=path.name, adapter_name="a")
    theirs = {path: stock.denoiser(pipeline).get_submodule(path).get_delta_weight("a").flatten(1) for path in adapter}
    torch.testing.assert_close(theirs, changes({path: each.to(torch.float32) for path, each in adapter.items()}))
    torch.testing.assert_close(
        changes(read_lora(path, {"denoiser": family.empty_denoiser()}, family.lora_keys)["denoiser"]), theirs
    )


def pair(name, outputs=64, inputs=64):
    return {f"{name}.lora_down.weight": torch.ones(2, inputs), f"{name}.lora_up.weight": torch.ones(outputs, 2)}


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (pair("lora_unet_single_blocks_0_linear1", 21504, 3072), r"It fits flux1-dev and flux1-schnell\."),
        (pair("diffusion_model.single_blocks.0.linear1", 27648, 3072), r"It fits klein-4b \(flux2-klein\) and"),
        (pair("transformer.transformer_blocks.7.attn.add_q_proj", 6144, 6144), r"It fits flux2-dev\."),
        (pair("lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k", 640, 2048), r"It fits sdxl\."),
        (pair("lora_unet_down_blocks_0_attentions_0_proj_in", 320, 320), r"It fits sd15 and lcm\."),
        (pair("transformer.single_transformer_blocks.0.proj_mlp"), "names of flux1, at a size that was not released"),
        (pair("lora_unet_blocks_0_cross_attn_k"), "Use it with the model that it was trained on"),
        (pair("img_in", 64, 128) | pair("transformer.x_embedder", 64, 128), "adapts x_embedder twice"),
        (pair("img_in", 64, 128) | {"img_in.alpha": torch.ones(2)}, "damaged"),
        (pair("img_in", 64, 128) | {"img_in.lora_up.weight": torch.ones(64, 3)}, "damaged"),
        (pair("img_in", 64, 128) | {"img_in.dora_scale": torch.ones(63)}, "63 magnitudes, and the layer takes 64"),
        (pair("img_in", 64, 128) | {"img_in.diff": torch.ones(64, 128)}, "several adapters for img_in"),
        ({"img_in.hada_w1_a": torch.ones(64, 2)}, "incomplete"),
        ({"img_in.dora_scale": torch.ones(64, 1)}, "incomplete"),
        ({"img_in.lora_B.bias": torch.ones(64)}, "does not fit"),
        ({"img_in.lokr_w1": torch.ones(8, 8), "img_in.lokr_w2": torch.ones(8, 8)}, "does not fit"),
        ({"img_in.oft_blocks": torch.ones(8, 8, 8), "img_in.alpha": torch.ones(())}, "is an OFT adapter"),
        ({f"img_in.{part}.weight": torch.ones(2, 2) for part in ("a1", "a2", "b1", "b2")}, "is a GLoRA adapter"),
        ({"img_in.weight": torch.ones(64), "img_in.on_input": torch.ones(())}, "is an IA3 adapter"),
        ({f"img_in.lora_{part}": torch.ones(2, 2) for part in "ABE"}, "is an AdaLoRA adapter"),
        (pair("img_in", 64, 256) | {"single_blocks.0.norm.key_norm.scale": torch.ones(32)}, "control LoRAs.*key_norm"),
        (pair("img_in", 64, 128) | {"img_in.wobble": torch.ones(1)}, r"unknown kind: img_in\.wobble"),
        (pair("img_in", 64, 128) | pair("lora_te3_encoder_block_0_layer_0_SelfAttention_v"), "does not fit"),
        (pair("img_in", 64, 128) | pair("transformer.time_text_embed.guidance_embedder.linear_2"), "does not fit"),
    ],
)
def test_a_lora_that_does_not_fit_is_refused_saying_what_it_fits(models, tmp_path, tensors, words):
    with pytest.raises(LatentsmithError, match=words):
        latentsmith.export(
            models("klein"), to="comfy", out=tmp_path / "b.safetensors", lora=saved(tensors, tmp_path / "a.safetensors")
        )
