"""Trainable adapters, through peft."""

import re

import torch
from torch import nn

from latentsmith.lora.adapter import Adapter, Factors, adaptable


def add_trainable(network: nn.Module, targets: str, rank: int, alpha: float, seed: int) -> None:
    """Adapt every module whose whole path matches `targets`. Adapters are float32 whatever the network is."""
    from peft import LoraConfig, inject_adapter_in_model

    pattern = "|".join(re.escape(path) for path in adaptable(network) if re.fullmatch(targets, path))
    with torch.random.fork_rng(devices=[]):  # peft draws from the global generator, on the CPU.
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern), network)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def trained_adapter(network: nn.Module) -> Adapter:
    from peft.tuners.lora import LoraLayer

    return {
        path: Factors(layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"])
        for path, layer in network.named_modules()
        if isinstance(layer, LoraLayer)
    }
