"""Compiling a network's repeated blocks. Blocks of one kind share their code, and so do all sizes of image."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from latentsmith.compute.devices import Placement, is_out_of_memory
from latentsmith.compute.kernels import why_no_compile
from latentsmith.events.jobs import note
from latentsmith.weights.quantized_linear import repeated_blocks

# Every kind of block, in every run of this process, counts as a recompilation of `_run`.
# Adapters are hooks. With no guard on those, a block would run the code of another that has none.
DYNAMO = {"recompile_limit": 256, "optimize_ddp": False, "skip_nnmodule_hook_guards": False}
# The backward pass is compiled with the forward, so a failure comes while the block can still be run without.
# Merging common subexpressions would keep each unpacked weight from the one to the other.
AUTOGRAD = {"force_non_lazy_backward_lowering": True, "cse": False}
# It would make `addmm` of the sum of a LoRA's input gradient and its layer's, which first copies the whole of one.
INDUCTOR = {"pattern_matcher": False}


def _run(forward: Callable[..., Any], block: nn.Module, is_checkpointed: bool, args: Any, kwargs: Any) -> Any:
    """Checkpointing is compiled too, so that the backward pass repeats only what it reads."""
    if is_checkpointed and torch.is_grad_enabled():
        return checkpoint(forward, block, *args, use_reentrant=False, **kwargs)
    return forward(block, *args, **kwargs)


def _like_any_other(tensor: torch.Tensor) -> torch.Tensor:
    """Leave nothing about a block's input that would call for code of its own, but its last dimension."""
    is_tokens = tensor.ndim == 3 and tensor.is_floating_point()
    tensor = tensor.contiguous()
    if is_tokens and tensor.stride(0) != tensor[0].numel():  # A slice of a batch of one counts as contiguous.
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if is_tokens and torch.is_grad_enabled() and not tensor.requires_grad:  # As those of a network's first block.
        tensor = tensor.detach().requires_grad_()
    axes = range(tensor.ndim if tensor.dtype == torch.bool else tensor.ndim - 1)  # A mask ends with the tokens.
    torch._dynamo.maybe_mark_dynamic(tensor, [axis for axis in axes if tensor.shape[axis] > 1])
    return tensor


class BlockCompiler:
    """The compiled code of one network's blocks. From its first `failure` on, it runs them eagerly."""

    def __init__(self, for_inference: bool) -> None:
        self._compiled = torch.compile(_run, fullgraph=True)
        self._for_inference, self._has_begun = for_inference, False
        self.failure: str | None = None

    def __call__(
        self, forward: Callable[..., Any], block: nn.Module, is_checkpointed: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.failure or not (self._for_inference or torch.is_grad_enabled()):
            return _run(forward, block, is_checkpointed, args, kwargs)
        if not self._has_begun:
            self._has_begun = True
            note("Compiling the denoiser's blocks, which takes a minute or two unless it has been done before.")
        try:
            inputs = tree_map_only(torch.Tensor, _like_any_other, (args, kwargs))
            with (
                torch._dynamo.config.patch(DYNAMO),
                torch._functorch.config.patch(AUTOGRAD),
                torch._inductor.config.patch(INDUCTOR),
            ):
                return self._compiled(forward, block, is_checkpointed, *inputs)
        except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have errors of their own.
            if is_out_of_memory(error):
                raise
            cause = getattr(error, "inner_exception", error)
            self.failure = str(cause).strip().partition("\n")[0] or type(cause).__name__
        note(f"Compiling failed, so the run goes on without it: {self.failure}")
        return _run(forward, block, is_checkpointed, args, kwargs)


class CompilePlan(NamedTuple):
    """Whether to compile. `obstacle` is why not, where that was asked for or would have been worth it."""

    is_on: bool = False
    obstacle: str | None = None

    def __str__(self) -> str:
        return f"The denoiser's blocks are not compiled: {self.obstacle}." if self.obstacle else ""


def plan_compile(mode: str, placement: Placement, repays: bool) -> CompilePlan:
    if mode == "off" or (mode == "auto" and not (repays and placement.device.type == "cuda")):
        return CompilePlan()
    obstacle = why_no_compile(placement.device, placement.dtype, placement.quantize)
    return CompilePlan(obstacle is None, obstacle)


def compile_blocks(network: nn.Module, checkpointed: Collection[str] = (), for_inference: bool = True) -> None:
    """Hooks on a block stay outside its compiled code. Passes without gradients need code of their own."""
    compiler = BlockCompiler(for_inference)
    for path, block in repeated_blocks(network).items():
        method: Any = block.forward
        block.forward = partial(compiler, method.__func__, block, path in checkpointed)


def is_compiled(network: nn.Module) -> bool:
    """Whether its blocks are set to be compiled, and that has not failed."""
    runners = [getattr(block.forward, "func", None) for block in repeated_blocks(network).values()]
    return any(isinstance(each, BlockCompiler) and not each.failure for each in runners)
