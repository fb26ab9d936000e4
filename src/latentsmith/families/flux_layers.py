"""Training with fewer passes over memory: FLUX's norms, FLUX.2's single blocks and FLUX.3's modulation.

The modules and their weights stay diffusers' own, and so do the results, up to rounding.
"""

from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from torch.nn import functional

from latentsmith.compute.gradient_checkpointing import outside_checkpoint

Rotation = tuple[torch.Tensor, torch.Tensor]  # Cosines and sines, each repeated for the two values of a pair.


def use_lean_norms(network: Any) -> None:
    for module in network.modules():
        if type(module).__name__ == "RMSNorm":
            module.forward = MethodType(_rms_norm, module)


def use_lean_flux2_blocks(network: Any) -> None:
    use_lean_norms(network)
    for module in network.modules():
        if type(module).__name__ == "Flux2SwiGLU":
            module.forward = _swiglu
    for block in network.single_transformer_blocks:
        block.forward = MethodType(_single_block, block)


def use_lean_flux3_layers(network: Any) -> None:
    """diffusers modulates token by token, though all the tokens of one input are modulated alike."""
    use_lean_norms(network)
    forwards: dict[str, Any] = {"Flux3Modulation": _modulation, "Flux3Attention": _attention}
    for module in network.modules():
        if (kind := type(module).__name__) in forwards:
            module.forward = MethodType(forwards[kind], module)
        elif kind == "Flux3SwiGLU":
            module.forward = _swiglu
    network.register_forward_pre_hook(_note_references, with_kwargs=True)


def _note_references(network: Any, _: Any, inputs: dict[str, Any]) -> None:
    """The joint blocks take an image and its references as one sequence, which then needs a row for each token."""
    for mode in ("image", "image_cond"):
        network.single_stream_modulations[mode].is_joined = inputs.get("image_cond_hidden_states") is not None


def _modulation(module: Any, embedding: torch.Tensor) -> torch.Tensor:
    row: torch.Tensor = module.linear(embedding[:, :1])
    return row.expand(-1, embedding.shape[1], -1) if getattr(module, "is_joined", False) else row


def _attention(attention: Any, hidden_states: torch.Tensor, image_rotary_emb: Rotation) -> torch.Tensor:
    layers = attention.to_q, attention.to_k, attention.to_v
    query, key, value = (layer(hidden_states).unflatten(-1, (attention.heads, -1)) for layer in layers)
    query = rotated(attention.norm_q(query.float()), image_rotary_emb).to(value.dtype)
    key = rotated(attention.norm_k(key.float()), image_rotary_emb).to(value.dtype)
    attended = functional.scaled_dot_product_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    )
    result: torch.Tensor = attention.to_out[0](attended.transpose(1, 2).flatten(2))
    return result


def _swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, value = both.chunk(2, dim=-1)  # The gradient of a slice would be padded with zeros, and then added.
    return functional.silu(gate) * value


def _rms_norm(norm: Any, values: torch.Tensor) -> torch.Tensor:
    """The fused kernel needs a weight of the input's dtype. A CPU has none, and a length takes it one pass."""
    if values.is_cpu and values.dtype == torch.float32 and not torch.compiler.is_compiling():
        squares = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square() / values.shape[-1]
        return torch.mul(values * (squares + norm.eps).rsqrt(), norm.weight)
    return functional.rms_norm(values, norm.weight.shape, norm.weight.to(values.dtype), norm.eps)


def rotated(values: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    if torch.compiler.is_compiling():  # It has no complex numbers, and makes one pass of this.
        first, second = values.float().unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = (each[:, None, ::2] for each in rotation)
        return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2).to(values.dtype)
    turns = torch.complex(rotation[0][:, None, ::2], rotation[1][:, None, ::2])
    pairs = torch.view_as_complex(values.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(values.dtype)


def _single_block(
    block: Any,
    hidden_states: torch.Tensor,
    encoder_hidden_states: None,
    temb_mod: torch.Tensor,
    image_rotary_emb: Rotation,
    joint_attention_kwargs: None,
) -> torch.Tensor:
    (shift, scale, gate), attention = temb_mod[:, None].chunk(3, dim=-1), block.attn
    projected = attention.to_qkv_mlp_proj(torch.addcmul(shift, block.norm(hidden_states), 1 + scale))
    *heads, mlp_gate, mlp_value = projected.split([attention.inner_dim] * 3 + [attention.mlp_hidden_dim] * 2, dim=-1)
    query, key, value = (each.unflatten(-1, (-1, attention.head_dim)) for each in heads)
    query, key = rotated(attention.norm_q(query), image_rotary_emb), rotated(attention.norm_k(key), image_rotary_emb)
    attended = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, key, value)))  # type: ignore[arg-type]
    change = attention.to_out(
        torch.cat([attended.transpose(1, 2).flatten(2), functional.silu(mlp_gate) * mlp_value], -1)
    )
    with nullcontext() if gate.requires_grad else outside_checkpoint():
        result: torch.Tensor = hidden_states + gate * change
    return result.clip(-65504, 65504) if result.dtype == torch.float16 else result
