"""Models of their released sizes with random weights, and measuring a command's peak memory on Linux."""

import math
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from latentsmith.runtime.extras import bitsandbytes
from latentsmith.runtime.tensor_files import Lazy, write_tensors

bitsandbytes()
sys.path.append(str(Path(__file__).parents[1] / "tests"))
import diffusers  # noqa: E402
import transformers  # noqa: E402
from support import stock  # noqa: E402

KLEIN_4B = {"attention_head_dim": 128, "axes_dims_rope": [32] * 4, "num_attention_heads": 24}
KLEIN_4B |= {"num_layers": 5, "num_single_layers": 20, "guidance_embeds": False}
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True}
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "eos_token_id": 2}
SD_VAE = stock.VAE | {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32}
PEAK = """
import re
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], torch.cuda.max_memory_reserved())
"""
OUR_COMMAND = f"import sys, torch\nfrom latentsmith.cli.main import run\nassert not run(sys.argv[1:])\n{PEAK}"


class Measured(NamedTuple):
    resident: int
    on_gpu: int
    seconds: float
    lines: list[str]


def measure(script: str, *arguments) -> Measured:
    """`script` ends with `PEAK`."""
    started, command = time.perf_counter(), [sys.executable, "-c", script, *map(str, arguments)]
    *lines, last = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    resident, on_gpu = map(int, last.split())
    return Measured(resident * 1024, on_gpu, time.perf_counter() - started, lines)


def replace_network(folder: Path, build) -> None:
    """Write a network in bfloat16 without ever holding it. Its matrices are cut from one pool of random numbers."""
    with torch.device("meta"):
        network = build()
    pool = torch.randn(2**24, generator=torch.Generator().manual_seed(0))

    def values(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        scaled = (pool / math.sqrt(shape[1:].numel())).bfloat16()
        return scaled.repeat(math.ceil(shape.numel() / len(pool)))[: shape.numel()].view(shape)

    tensors = {k: Lazy(v.shape, torch.bfloat16, lambda v=v: values(v.shape)) for k, v in network.named_parameters()}
    write_tensors(next(folder.glob("*.safetensors")), tensors)
    network.save_config(folder) if hasattr(network, "save_config") else network.config.save_pretrained(folder)


def write_klein_4b(folder: Path) -> Path:
    """It takes 16 GB."""
    model = stock.write("klein", folder)
    replace_network(
        model / "transformer", lambda: diffusers.Flux2Transformer2DModel(**KLEIN_4B, joint_attention_dim=7680)
    )
    replace_network(model / "text_encoder", lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3_4B)))
    diffusers.AutoencoderKLFlux2().save_pretrained(model / "vae")
    return model


def write_sd15(folder: Path) -> Path:
    model = stock.write("sd15", folder)
    replace_network(model / "unet", lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768, sample_size=64))
    replace_network(model / "text_encoder", lambda: transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_L)))
    diffusers.AutoencoderKL(**SD_VAE | {"sample_size": 512}).save_pretrained(model / "vae")
    return model
