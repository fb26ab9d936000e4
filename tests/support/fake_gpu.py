"""The meta device as a GPU: it has CUDA's attention operator, and refuses a tensor that was left on the CPU.

A CPU build of torch cannot differentiate fake CUDA tensors, so the device cannot have CUDA's name.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META, aten = torch.device("meta"), torch.ops.aten


def tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


def flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if not torch.compiler.is_compiling() and has_torch_function(
        (query,)
    ):  # So that it can be replaced, as torch's can.
        return handle_torch_function(flash_attention, (query,), query, key, value, attn_mask, scale=scale)
    return aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]


class FakeGpu(TorchDispatchMode):
    """Whatever is read back from it is all ones."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if operator is aten.copy_.default:
            return args[0] if args[1].is_meta else operator(*args, **kwargs)
        devices = {each.device for each in tensors(args, kwargs) if each.ndim}
        if len(devices) > 1 and not (operator is aten.index.Tensor and args[0].is_meta):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        return operator(*args, **kwargs)


@contextmanager
def fake_gpu(mode=None, has_fused_attention=True):
    """Without it, attention keeps every score for the backward pass, as on a Mac."""
    attention = flash_attention if has_fused_attention else functional.scaled_dot_product_attention
    with (
        mode or FakeGpu() as entered,
        patch("torch.optim.adam._device_dtype_check_for_fused"),
        patch.object(functional, "scaled_dot_product_attention", attention),
    ):
        yield entered
