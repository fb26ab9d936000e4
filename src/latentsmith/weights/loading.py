"""Building a network empty, and filling it tensor by tensor. A missing, unknown or misshapen tensor is an error."""

import pickle
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from latentsmith.errors import LatentsmithError, some
from latentsmith.runtime.devices import Placement, explain_out_of_memory
from latentsmith.runtime.tensor_files import open_tensors
from latentsmith.weights.component import Component

LOADING = threading.Lock()  # Building a network without weights patches how every thread assigns parameters.
Network = TypeVar("Network", bound=nn.Module)
Rename = Callable[[str], str | None]  # From a tensor's name on disk to its name in the network; None leaves it out.


def build_empty(component: Component, build: Callable[[], Network]) -> Network:
    """Build with parameters on the meta device. Buffers are real, since some are computed and never saved."""
    from accelerate import init_empty_weights

    try:
        with LOADING, init_empty_weights(include_buffers=False):
            return build()
    except Exception as error:  # Each library, and each version, has errors of its own for a bad config.
        raise LatentsmithError(f"The config of {component} describes no network that can be built: {error}") from error


def fill(network: Network, component: Component, placement: Placement, rename: Rename = lambda key: key) -> Network:
    """Each tensor goes straight to its device, so the peak is the network plus one tensor. Buffers stay float32."""
    expected, buffers = network.state_dict(), dict(network.named_buffers())
    # Layers that overflow float16, such as T5's last in each block, are named by their class.
    wide = set(getattr(network, "_keep_in_fp32_modules", None) or ()) if placement.dtype == torch.float16 else set()
    state, unknown = {}, []
    with explain_out_of_memory(f"loading {component}", "Try --dtype bfloat16, or a device with more memory."):
        for file in component.weight_files(lambda key: rename(key) is not None):
            for key, read in _tensors(component.fetch(file)):
                if (name := rename(key)) is None:
                    continue
                if name not in expected:
                    unknown.append(key)
                    continue
                tensor = read()
                if tensor.shape != expected[name].shape:
                    raise LatentsmithError(
                        f"In {component}, {key} has shape {list(tensor.shape)}, but its config.json calls for "
                        f"{list(expected[name].shape)}. The weights and the config are from different models."
                    )
                dtype = placement.dtype if wide.isdisjoint(name.split(".")) else torch.float32
                dtype = expected[name].dtype if name in buffers else dtype
                # Always a copy: CPU kernels round differently with alignment, which only torch's allocator fixes.
                state[name] = tensor.to(placement.device, dtype, copy=True)
    missing = [name for name in expected if name not in state]
    if missing or unknown:
        faults = [f"{what} {some(keys, 3)}" for what, keys in (("lack", missing), ("have unknown", unknown)) if keys]
        raise LatentsmithError(f"The weights of {component} do not fit its config.json: they {'; they '.join(faults)}.")
    with LOADING:
        network.load_state_dict(state, assign=True)
    return network.to(placement.device).eval().requires_grad_(False)


def _tensors(path: Path) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    if path.suffix == ".safetensors":
        with open_tensors(path) as file:
            for key in file.offset_keys():
                yield key, lambda key=key: file.get_tensor(key)  # type: ignore[misc]
        return
    try:  # Older Hub models have only this format. `weights_only` admits tensors and runs no code.
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise LatentsmithError(f"{path} is damaged, or holds more than tensors. Use a safetensors copy.") from error
    for key in list(state):
        yield key, lambda key=key: state.pop(key)  # type: ignore[misc]


def load_tokenizer(component: Component, pad_with_end: bool = False) -> Any:
    """`pad_with_end` is for language models that were never trained on padding, and so name no pad token."""
    from transformers import AutoTokenizer

    folder = [component.fetch(name) for name in component.tokenizer_files()][-1].parent
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        raise LatentsmithError(f"Cannot load the tokenizer in {component}: {error}") from error
    if tokenizer.pad_token is None and pad_with_end:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise LatentsmithError(f"The tokenizer in {component} has no pad token. Use the model's original tokenizer.")
    return tokenizer
