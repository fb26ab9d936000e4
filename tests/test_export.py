"""Merging LoRAs, and the exports that are files of weights."""

import torch
from safetensors.torch import save_file
from support import stock
from test_lora import FOREIGN, with_loras

from latentsmith.exporters.source import open_source
from latentsmith.runtime.devices import Placement

CPU = Placement(torch.device("cpu"), torch.float32)


def test_a_source_loads_the_weights_that_peft_fuses(models, tmp_path):
    save_file(FOREIGN["kohya, with text encoder and 3x3"][1], path := tmp_path / "a.safetensors")
    pipeline = with_loras(models("sd15"), (path, 0.7), (path, -0.2))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    source = open_source(models("sd15"), [f"{path}:0.7", (path, -0.2)])
    torch.testing.assert_close(source.family.load_denoiser(CPU).network.state_dict(), pipeline.unet.state_dict())
    torch.testing.assert_close(source.family.text.load(CPU).encode(["a"]), stock.conditioning(pipeline, ["a"]))
    assert not torch.allclose(*(f.text.load(CPU).encode(["a"])["hidden"] for f in (source.base, source.family)))
    assert str(tmp_path) not in str(source.metadata) and len(source.description["loras"]) == 2
