"""Random LoRAs: any layers, ranks, alphas and dtype. peft says what each means, and every format must agree."""

import json
import random
import re
from functools import cache

import peft
import pytest
import torch
from support import stock
from support.single_files import saved

from latentsmith.lora.adapter import adaptable
from latentsmith.lora.formats import read_adapters, to_state_dict
from latentsmith.lora.merging import combine
from latentsmith.models.registry import open_model


@cache
def opened(model):
    return open_model(model), stock.denoiser(stock.load(model))


def random_lora(chance, network, folder):
    """peft's settings, its tensors as diffusers names them, and the change that it makes to each weight."""
    paths, dtype = list(adaptable(network)), chance.choice([torch.float32, torch.float16, torch.bfloat16])
    start = chance.randrange(len(paths))  # Neighbours, so that q, k and v come together, or some of them do.
    chosen = sorted({*chance.sample(paths, 3), *(path for path in paths[start : start + 12] if chance.random() < 0.7)})
    settings = {
        "r": 4,
        "lora_alpha": chance.choice([1, 4, 32]),
        "use_rslora": chance.random() < 0.3,
        "target_modules": "|".join(map(re.escape, chosen)),
        "rank_pattern": {f"^{path}": chance.randint(1, 9) for path in chosen if chance.random() < 0.5},
        "alpha_pattern": {f"^{path}": chance.choice([0.5, 3, 128]) for path in chosen if chance.random() < 0.5},
    }
    torch.manual_seed(chance.getrandbits(32))
    holder = peft.get_peft_model(network, peft.LoraConfig(init_lora_weights=False, **settings))
    tensors, changes = {}, {}
    for path in chosen:
        layer = network.get_submodule(path)
        for part in ("lora_A", "lora_B"):
            weight = getattr(layer, part)["default"].weight.data
            tensors[f"{folder}.{path}.{part}.weight"] = weight.copy_(weight.to(dtype)).to(dtype)
        changes[path] = layer.get_delta_weight("default").detach()
    holder.unload()
    return {f"{folder}.{key}": value for key, value in settings.items()}, tensors, changes


def changes_of(adapter, like):
    assert adapter.keys() == like.keys()
    return {path: factors.apply(torch.zeros_like(like[path])) for path, factors in adapter.items()}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["sd15", "sdxl", "flux1-dev", "klein"])
def test_a_random_lora_means_the_same_in_every_format(models, tmp_path, name, seed):
    (family, network), chance = opened(models(name)), random.Random(f"{name} {seed}")
    keys, adapters, expected = family.lora_keys, [], {}
    for number in range(chance.randint(1, 3)):
        settings, tensors, changes = random_lora(chance, network, family.denoiser_folder)
        path = saved(tensors, tmp_path / f"{number}.safetensors", {"lora_adapter_metadata": json.dumps(settings)})
        adapter, strength = read_adapters(path, keys)["denoiser"], chance.uniform(-2, 2)
        torch.testing.assert_close(changes_of(adapter, changes), changes)
        adapters.append((adapter, strength))
        expected |= {path: expected.get(path, 0) + strength * change for path, change in changes.items()}
    adapter = combine(adapters)
    for number, lora_format in enumerate(
        chance.sample(keys.lora_formats[:3], 3)
    ):  # Each is written from what the last one read.
        path = saved(
            to_state_dict({"denoiser": adapter}, lora_format, keys), tmp_path / f"spelled-{number}.safetensors"
        )
        adapter = read_adapters(path, keys)["denoiser"]
        torch.testing.assert_close(changes_of(adapter, expected), expected, atol=1e-4, rtol=1e-5)
