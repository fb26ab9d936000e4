"""The tensors of a weights file, each read only when it is asked for."""

import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.runtime.tensor_files import DTYPE_CODES, Lazy

Weights = dict[str, Lazy]
Shapes = Mapping[str, tuple[int, ...]]

DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALES = ("weight_scale", "scale_weight")  # ComfyUI's name, and its older one.
# What fp8 files carry for fp8 matrix products, which a weight that has been scaled back has no use for.
FP8_EXTRAS = r"(.+\.)?(input_scale|scale_input|comfy_quant|scaled_fp8)"
UNPICKLING = threading.Lock()  # The names that PyTorch admits are one list for all threads.
BETTER_FILE = "Use the model's bf16, fp16 or fp8 safetensors file; --quantize makes it small as it loads."


class Stored(NamedTuple):
    tensors: Weights
    metadata: dict[str, str]


def open_stored(path: Path) -> Stored:
    """The format is read from the first bytes, and not from the name."""
    with explain_os_errors(f"read {path}"), path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"GGUF"):
        raise LatentsmithError(f"{path} is a GGUF file, which latentsmith does not read. {BETTER_FILE}")
    if start.startswith(b"version https://git-lfs"):
        raise LatentsmithError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if start[8:9] != b"{" and start.startswith((b"PK\x03\x04", pickle.PROTO)):
        return Stored(_open_pickle(path), {})
    if start[8:9] != b"{" and path.suffix not in (".safetensors", ".sft"):
        raise LatentsmithError(f"{path} holds no weights: it is neither a safetensors file nor a PyTorch checkpoint.")
    return _open_safetensors(path)


def shapes_of(tensors: Mapping[str, Lazy] | Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        with explain_os_errors(f"read {path}"):
            yield
    except SafetensorError as error:
        raise LatentsmithError(
            f"{path} is not a whole safetensors file ({error}). If it was downloaded or copied, get it again."
        ) from error


def _open_safetensors(path: Path) -> Stored:
    """The file stays open for as long as any of its tensors can be asked for. Nothing is mapped."""

    def read(key: str) -> torch.Tensor:
        with _explained(path):
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor

    with _explained(path):
        file: Any = safe_open(path, "pt", backend="pread")
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
    for key, part in slices.items():
        if part.get_dtype() not in DTYPES:
            raise LatentsmithError(f"{path} holds {key} as {part.get_dtype()}, which is not read. {BETTER_FILE}")
    tensors = {key: Lazy(tuple(s.get_shape()), DTYPES[s.get_dtype()], partial(read, key)) for key, s in slices.items()}
    return Stored(tensors, file.metadata() or {})


class _Inert:
    """Stands in for whatever a checkpoint names besides tensors, such as its trainer's callbacks. It does nothing."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _InertDict:
    """The same, for a kind of dict. PyTorch lets a pickle put items only into the standard ones."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _open_pickle(path: Path) -> Weights:
    """`weights_only` runs no code. Only PyTorch's zip format, the default since 2020, can be mapped."""
    refusal = f"{path} is damaged, or holds more than tensors. Get it again, or use a safetensors copy."
    is_zip = zipfile.is_zipfile(path)
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        stand_ins = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in foreign]
        with UNPICKLING, torch.serialization.safe_globals(list(stand_ins)):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise LatentsmithError(refusal) from error
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    if not isinstance(state, dict):
        raise LatentsmithError(refusal)
    # Trainers leave their step beside the tensors, and merging tools an empty second `state_dict`.
    tensors = {k: v for k, v in state.items() if k != "state_dict" and not isinstance(v, int | float | str | None)}
    if not all(isinstance(key, str) and torch.is_tensor(value) for key, value in tensors.items()):
        raise LatentsmithError(refusal)
    return {key: Lazy(tuple(tensor.shape), tensor.dtype, tensor.detach) for key, tensor in tensors.items()}


def scaled_back(tensors: Weights, path: Path) -> Weights:
    """Multiply each fp8 weight by its scale, which is one number or one for each row. Other packings are refused."""
    if any(key.endswith(".weight_scale_2") for key in tensors):
        raise LatentsmithError(f"{path} is quantized to nvfp4, which latentsmith does not read. {BETTER_FILE}")
    if any(".quant_state.bitsandbytes" in key for key in tensors):
        raise LatentsmithError(f"{path} is quantized by bitsandbytes, which latentsmith does not read. {BETTER_FILE}")
    plain = {key: tensor for key, tensor in tensors.items() if not re.fullmatch(FP8_EXTRAS, key)}
    for key, scale in tensors.items():
        module, _, last = key.rpartition(".")
        if last not in SCALES or (weight := plain.get(f"{module}.weight")) is None:
            continue
        is_by_row = scale.shape in ((), (1,), (1, 1), weight.shape[:1], (*weight.shape[:1], 1))
        if not (weight.dtype.is_floating_point and scale.dtype.is_floating_point and is_by_row):
            raise LatentsmithError(
                f"{path} packs {module} as integers or in blocks, as int8, nvfp4 and mxfp8 files do, "
                f"and latentsmith does not read those. {BETTER_FILE}"
            )
        plain[f"{module}.weight"] = weight._replace(read=partial(_scale, weight.read, scale.read))
        del plain[key]
    return {key: each._replace(dtype=torch.bfloat16) if each.dtype in FP8 else each for key, each in plain.items()}


def _scale(read_weight: Callable[[], torch.Tensor], read_scale: Callable[[], torch.Tensor]) -> torch.Tensor:
    weight = read_weight().to(torch.float32, copy=True)
    return weight.mul_(read_scale().float().reshape(-1, *[1] * (weight.ndim - 1)))
