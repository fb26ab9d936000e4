"""The VAEs of Qwen-Image and Qwen-Image 2.1, against diffusers' own, and their single files."""

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save_file
from support import stock

from latentsmith import LatentsmithError
from latentsmith.checkpoints import ldm, wan
from latentsmith.checkpoints.detection import open_checkpoint
from latentsmith.compute.devices import Placement
from latentsmith.encoders.qwen_autoencoder import QwenImage21Autoencoder, QwenImageAutoencoder
from latentsmith.files.state_dict import shapes_of
from latentsmith.precompute.autotuner import AutotunedEncoder
from latentsmith.weights.component import Component
from latentsmith.weights.key_conversion import original_shapes, to_original
from latentsmith.weights.loader import read_weights, stock_meta_model
from latentsmith.weights.repository import Folder
from latentsmith.weights.single_file import SingleFile

CPU = Placement(torch.device("cpu"), torch.float32)
KINDS = {
    "Qwen-Image": (QwenImageAutoencoder, wan.QWEN_IMAGE_VAE, {"dim_mult": [1, 2, 2, 2]}),
    "2.1": (QwenImage21Autoencoder, wan.QWEN_IMAGE_21_VAE, {"dim_mult": [1, 1, 2, 2, 2], "decoder_base_dim": 6}),
}


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    """Ours, its adapter and diffusers'."""
    (kind, adapter, sizes), folder = KINDS[request.param], tmp_path_factory.mktemp("vae")
    torch.manual_seed(0)
    vae = getattr(diffusers, kind.class_name)(base_dim=4, num_res_blocks=1, **sizes).requires_grad_(False)
    for gamma in (tensor for key, tensor in vae.state_dict().items() if key.endswith("gamma")):
        gamma.uniform_(0.6, 1.4)
    vae.save_pretrained(folder)
    return kind(Component(Folder(folder), "")), adapter, vae


def released_names(kind, adapter):
    shapes = shapes_of(stock_meta_model({"_class_name": kind.class_name}, kind).state_dict())
    return shapes, original_shapes(shapes, adapter.naming(shapes))


def test_memory_is_planned_for_the_decoders_own_width(saved):
    ours, _, vae = saved
    assert ours.decoder_width == vae.decoder.conv_out.in_channels


@pytest.mark.parametrize("tile", [None, 64])
def test_both_halves_match(saved, tile):
    ours, _, vae = saved
    vae.enable_tiling(64, 64, 48, 48) if tile else vae.disable_tiling()
    pixels = torch.rand(2, 3 + ours.has_alpha, 64, 96, generator=torch.Generator().manual_seed(0)) * 2 - 1
    mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
    posterior = vae.encode(pixels[:, :, None]).latent_dist
    expected = {"mean": (posterior.mean[:, :, 0] - mean) / std, "std": posterior.std[:, :, 0] / std}
    latents = AutotunedEncoder(ours.tiled(tile).load_encoder(CPU), CPU.device, may_split=False)(pixels)
    torch.testing.assert_close(latents, expected, rtol=0, atol=1e-5)
    assert latents["mean"].shape == (2, ours.channels, 64 // ours.reduction, 96 // ours.reduction)
    decoded = ours.tiled(tile).load_decoder(CPU)(latents["mean"])
    torch.testing.assert_close(decoded, vae.decode(posterior.mean).sample[:, :, 0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("saved", ["2.1"], indirect=True)
def test_rgb_is_opaque(saved):
    encoder, pixels = saved[0].load_encoder(CPU), torch.rand(1, 3, 32, 32)
    opaque, clear = (encoder(torch.cat([pixels, torch.full((1, 1, 32, 32), a)], 1))["mean"] for a in (1.0, -1.0))
    assert encoder(pixels)["mean"].equal(opaque)
    assert not opaque.allclose(clear, atol=1e-4)


@pytest.mark.parametrize("is_renamed", [True, False])
def test_a_single_file_is_read_without_its_config(saved, is_renamed, tmp_path):
    ours, adapter, _ = saved
    weights = read_weights(ours.component)
    stored = to_original(weights, adapter.naming(weights)) if is_renamed else weights
    save_file({key: tensor.read() for key, tensor in stored.items()}, tmp_path / "vae.safetensors")
    file = SingleFile("vae", Folder(tmp_path), "vae.safetensors")
    [network] = open_checkpoint(file, [ldm.VAE, wan.QWEN_IMAGE_VAE, wan.QWEN_IMAGE_21_VAE]).networks
    read, pixels = type(ours)(network.part("vae", network.described().config)), torch.rand(1, 3, 32, 32)
    latents = ours.load_encoder(CPU)(pixels)["mean"]
    assert read.load_encoder(CPU)(pixels)["mean"].equal(latents)
    assert read.load_decoder(CPU)(latents).equal(ours.load_decoder(CPU)(latents))


def test_qwen_images_released_names_are_those_that_diffusers_converts():
    shapes, theirs = released_names(QwenImageAutoencoder, wan.QWEN_IMAGE_VAE)
    naming = wan.QWEN_IMAGE_VAE.naming(shapes)
    assert convert_wan_vae_to_diffusers({name: name for name in theirs}) == {key: naming(key).name for key in shapes}
    config, is_released = wan.describe_qwen_image(theirs)
    assert is_released
    assert shapes_of(stock_meta_model(config, "it").state_dict()) == shapes


def test_qwen_image_21_has_comfyuis_shapes_at_its_released_size():
    shapes, theirs = released_names(QwenImage21Autoencoder, wan.QWEN_IMAGE_21_VAE)
    expected = {
        "conv1.weight": (128, 128, 1, 1, 1),
        "encoder.conv1.weight": (96, 4, 1, 3, 3),
        "encoder.downsamples.1.downsamples.0.shortcut.weight": (192, 96, 1, 1, 1),
        "encoder.downsamples.1.downsamples.2.resample.1.weight": (192, 192, 3, 3),
        "decoder.middle.1.to_qkv.weight": (3456, 1152, 1, 1),
        "decoder.upsamples.0.upsamples.0.residual.2.weight": (1152, 1152, 1, 3, 3),
        "decoder.upsamples.0.upsamples.3.time_conv.weight": (2304, 1152, 1, 1, 1),
        "decoder.head.0.gamma": (144, 1, 1, 1),
        "decoder.head.2.weight": (4, 144, 1, 3, 3),
    }
    assert {name: theirs[name] for name in expected} == expected
    config, is_released = wan.describe_qwen_image_21(theirs)
    assert is_released
    assert shapes_of(stock_meta_model(config, "it").state_dict()) == shapes


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"latents_std": [1.0]}, "numbers each"),
        ({"latents_mean": None}, "numbers each"),
        ({"input_channels": 12, "in_channels": 12}, "channels must be"),
        ({"dim_mult": "wide"}, "dim_mult cannot be"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(saved, changes, words, tmp_path):
    saved[2].save_config(tmp_path)
    stock.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LatentsmithError, match=words):
        type(saved[0])(Component(Folder(tmp_path), ""))
