"""Counting what a step reads, writes and holds, by running it on fake tensors."""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from support.fake_gpu import FakeGpu, aten, fake_gpu, tensors
from torch._inductor import compile_fx, config
from torch._inductor.codegen.common import register_backend_for_device
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.nn import functional

import latentsmith.lora.layers  # noqa: F401

PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten._int_mm, aten._scaled_mm, aten.convolution}
PRODUCTS |= {aten.convolution_backward, torch.ops.latentsmith.add_product_}
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, torch.ops.prim.device}
RTX_4090 = DeviceProperties("cuda", 0, 128, 89, 8, 65536, 1536, 1024, 32)
THIN = 256  # A product with a side this short, as of a LoRA or a rotation, takes as long as moving its bytes.


def size(tensor):
    """An expanded tensor is read once."""
    return (
        tensor.element_size()
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
    )


def is_kernel(operator):
    return operator.overloadpacket in PRODUCTS or "attention" in operator.__name__


class Trace(FakeGpu):
    """`moved` has the bytes of "thin" products and of all "other" kernels but wide products and attention."""

    def __init__(self):
        super().__init__()
        self.moved, self.by_operator, self.is_fused = Counter(), Counter(), False
        self._alive, self.held, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        touched = tensors(args, kwargs, result)
        if is_kernel(operator):
            if all(each.ndim == 2 for each in touched[-3:]) and min(min(each.shape) for each in touched[-3:]) <= THIN:
                self.moved["thin"] += sum(map(size, touched)) + (size(args[0]) if result is None else 0)
            if operator is aten.addmm.default and args[0].shape == result.shape:  # cuBLAS adds to a copy.
                self.add("copy for addmm", 2 * result.nbytes)
        elif not (self.is_fused or operator.is_view or operator.overloadpacket in FREE):
            self.add(str(operator), sum(map(size, touched)) - (size(args[0]) if operator is aten.copy_.default else 0))
        for storage in (each.untyped_storage() for each in tensors(result) if each.is_meta):
            if storage not in self._alive:
                self._alive.add(storage)
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, change):
        self.held += change
        self.peak = max(self.peak, self.held)

    def add(self, name, moved):
        self.moved["other"] += moved
        self.by_operator[name] += moved

    def restart(self):
        self.moved, self.by_operator, self.peak = Counter(), Counter(), self.held

    def inductor(self, graph, inputs, **_):
        """In place of generating code: fuse as for a GPU, and at each call add Inductor's count for its kernels."""
        fake_mode = torch._guards.detect_fake_mode(inputs)
        compile_fx.view_to_reshape(graph)
        with V.set_fake_mode(fake_mode), patch.object(post_grad, "is_gpu", lambda _: True):
            compile_fx.fake_tensor_prop(graph, inputs)
            compile_fx.record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference=False)
            lowering = GraphLowering(graph, example_inputs=inputs, shape_env=fake_mode.shape_env)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]), DebugContext():
                lowering.run(*inputs)
                lowering._update_scheduler()
                counts = [
                    (
                        " ".join(sorted({str(each.target) for n in node.get_nodes() for each in n.node.origins})),
                        node.get_read_write_buffers_sizes(),
                    )
                    for node in lowering.scheduler.nodes
                    if not is_kernel(getattr(getattr(node, "node", None), "op_overload", None) or aten.add.Tensor)
                ]

        def run(arguments):
            self.is_fused = True
            results = torch.fx.Interpreter(graph).boxed_run(arguments)
            self.is_fused = False
            for name, moved in counts:
                self.add(name, moved)
            return results

        run._boxed_call = True
        return run


class FusedNorm(torch.autograd.Function):
    """CUDA has one kernel for each direction of an RMS norm, where the meta device would run several."""

    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def fused_rms_norm(values, *others):
    return torch.rms_norm(values, *others) if torch.compiler.is_compiling() else FusedNorm.apply(values)


@contextmanager
def tracing(attention=None, is_cuda=True):
    """`attention` is what the real device would have in place of torch's."""
    trace = Trace()
    backend = partial(compile_fx.compile_fx, inner_compile=trace.inductor)
    register_backend_for_device("meta", TritonScheduling, PythonWrapperCodegen)
    with (
        fake_gpu(trace, has_fused_attention=is_cuda),
        patch.object(torch, "compile", partial(torch.compile, backend=backend)),
        patch("latentsmith.training.networks.attention_for", lambda *_: attention),
        patch.object(functional, "rms_norm", fused_rms_norm) if is_cuda else nullcontext(),
        patch.object(DeviceProperties, "create", return_value=RTX_4090),
        # Attention draws no random numbers here, and the meta device has no generator to save.
        patch("torch._functorch.partitioners.has_recomputable_rng_ops", return_value=False),
        # Inductor would leave out all work on the meta device.
        config.patch(force_disable_caches=True, joint_graph_constant_folding=False),
        patch("torch._inductor.lowering.unsupported_input_tensor", return_value=False),
    ):
        yield trace
