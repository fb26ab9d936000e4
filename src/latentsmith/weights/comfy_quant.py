"""ComfyUI's quantized layers: a `weight` of codes, scales beside it, and a description of their form."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch

from latentsmith.errors import LatentsmithError
from latentsmith.files.state_dict import BETTER_FILE, FP8, LazyStateDict, Weights
from latentsmith.files.tensor_files import CHUNK_VALUES, Decoder, LazyTensor

Description = dict[str, Any]

DESCRIPTION, HEADER_KEY, MAX_DESCRIPTION_BYTES = "comfy_quant", "_quantization_metadata", 2**16
SCALES = ("weight_scale", "scale_weight")  # ComfyUI's name, and its older one.
TENSOR_SCALE, INPUT_SCALE = "weight_scale_2", "pre_quant_scale"
# What the files carry for products in few bits, which a weight that has been dequantized has no use for.
UNUSED = rf"(.+\.)?(input_scale|scale_input|{DESCRIPTION}|scaled_fp8|comfy_attention\.config)"
FORMATS = {  # To the forms here.
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "float8_e5m2_rowwise"), "fp8"),
    **dict.fromkeys(("int8_tensorwise", "int8_rowwise", "int8"), "int8"),
    "convrot_w4a4": "int4",
    "nvfp4": "nvfp4",
    "mxfp8": "mxfp8",
}
CODES = {"fp8": FP8, "int8": (torch.int8,), "int4": (torch.int8,), "nvfp4": (torch.uint8,), "mxfp8": FP8[:1]}
# How many values share a scale, and that scale's dtype. Files may hold it as plain bytes.
BLOCKS = {"nvfp4": (16, torch.float8_e4m3fn), "mxfp8": (32, torch.float8_e8m0fnu)}
TILE_ROWS, TILE_COLUMNS = 128, 4  # cuBLAS keeps block scales in tiles of this size.
# Those that are followed, and those that say what the tensors show or how to multiply. Any other may change a weight.
SETTINGS = {"format", "params", "convrot", "convrot_groupsize", "orig_shape"}
SETTINGS |= {"full_precision_matrix_mult", "linear_dtype", "orig_dtype", "storage_dtype", "is_weight"}
SETTINGS |= {"per_row", "per_channel", "group_size", "block_size", "quant_group_size"}
ROTATION, ROTATIONS = 256, (4, 16, 64, 256, 1024, 4096)  # ConvRot's usual group of inputs, and those that it can have.
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # A 4-bit float's magnitudes. Its top bit is the sign.
OTHER_QUANTIZERS = {  # By the end of a key that each writes.
    r"quant_state\.bitsandbytes__\w+|SCB": "bitsandbytes",
    r"wscales|smooth_factor": "SVDQuant, for Nunchaku",
    r"qzeros": "GPTQ or AWQ",
    r"weight\._data(\._data)?": "Quanto",
    r"_weight_qdata": "torchao",
    r"weight_packed": "compressed-tensors",
    r"weight_scale_inv": "blocks of fp8",
    r"encoded_exponent": "DFloat11",
    r"(weight_)?zero_point|biases": "integers with an offset, as in SDNQ and MLX",
}


@dataclass(frozen=True)
class _QuantizedLayer:
    """`rotation` is the size of the groups of inputs that were rotated, or 0."""

    form: str
    rotation: int
    shape: tuple[int, ...]
    codes: LazyTensor
    scale: LazyTensor | None
    tensor_scale: LazyTensor | None
    input_scale: LazyTensor | None

    def read(self) -> torch.Tensor:
        """In float32. A few rows are worked on at a time, so that little is held but the codes and the result."""
        codes, scales = self.codes.read(), self._scales()
        inputs = self.input_scale.read().float().flatten() if self.input_scale else None
        result = torch.empty(self.shape[0], math.prod(self.shape[1:]))
        step = max(CHUNK_VALUES // max(result.shape[1], 1), 1)
        for start in range(0, len(result), step):
            rows = slice(start, min(start + step, len(result)))
            values = _values(codes[rows].reshape(rows.stop - start, -1), self.form)
            values = (values.unflatten(1, (scales.shape[1], -1)) * scales[rows, :, None]).flatten(1)
            if self.rotation:
                values = (values.unflatten(1, (-1, self.rotation)) @ _hadamard(self.rotation)).flatten(1)
            result[rows] = values[:, : result.shape[1]]
        return (result if inputs is None else result.mul_(inputs)).view(self.shape)

    def _scales(self) -> torch.Tensor:
        """One for each block of each row. Most forms have one block."""
        stored, rows = self.scale.read() if self.scale else torch.ones(()), self.codes.shape[0]
        if self.form not in BLOCKS:
            return stored.float().reshape(-1, 1).expand(rows, 1)
        size, dtype = BLOCKS[self.form]
        blocks = _unpacked_shape(self.codes, self.form)[1] // size
        # Tiles follow one another by rows. Within one, rows r, r + 32, r + 64 and r + 96 lie side by side.
        tiles = stored.view(dtype).float().reshape(math.ceil(rows / TILE_ROWS), -1, 32, 4, TILE_COLUMNS)
        scales = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[:rows, :blocks]
        return scales * self.tensor_scale.read().float().reshape(()) if self.tensor_scale else scales


def _values(codes: torch.Tensor, form: str) -> torch.Tensor:
    """Two 4-bit floats share a byte with the first in its high half, and two integers with the first in its low."""
    if form == "nvfp4":
        table = torch.tensor([*E2M1, *(-each for each in E2M1)])
        return table[torch.stack([codes >> 4, codes & 15], -1).flatten(1).int()]
    if form == "int4":
        return torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(1).float()
    return codes.float()


def _unpacked_shape(codes: LazyTensor, form: str) -> tuple[int, ...]:
    return (*codes.shape[:-1], 2 * codes.shape[-1]) if form in ("nvfp4", "int4") else codes.shape


@cache
def _hadamard(size: int) -> torch.Tensor:
    """ConvRot's regular Hadamard matrix, which is its own inverse: a Kronecker power of the one of size 4."""
    smallest = 0.5 - torch.eye(4).flip(0)
    return reduce(torch.kron, [smallest] * (ROTATIONS.index(size) + 1))


def dequantized(stored: LazyStateDict, name: object, is_here: bool = True) -> Weights:
    """Each quantized layer becomes a weight whose dtype is bfloat16. A form that is not known is refused by name.

    Unless the file `is_here`, the result is good only for its shapes, and no tensor is read that those can do without.
    """
    tensors, listed = stored.tensors, _listed_in_header(stored.metadata, name)
    for ending, quantizer in OTHER_QUANTIZERS.items():
        if any(map(re.compile(rf"\.({ending})$").search, tensors)):
            raise LatentsmithError(
                f"{name} is quantized by {quantizer}, which latentsmith does not read. {BETTER_FILE}"
            )
    weights = {key: tensor for key, tensor in tensors.items() if not re.fullmatch(UNUSED, key)}
    for key, codes in tensors.items():
        module, _, last = key.rpartition(".")
        beside = (*SCALES, TENSOR_SCALE, INPUT_SCALE) if last == "weight" else ()
        parts = {each: tensors[f"{module}.{each}"] for each in beside if weights.pop(f"{module}.{each}", None)}
        is_coded = codes.dtype in FP8 or not codes.dtype.is_floating_point
        if parts or (last == "weight" and is_coded):
            description = _description(module, tensors, listed, name, is_here)
            layer = _layer(codes, parts, description, bool(listed), f"In {name}, {module}")
            sources = {key: codes} | {f"{module}.{each}": part for each, part in parts.items()}
            # Scaled fp8 is told by its tensors alone.
            form = f"{layer.form} {layer.rotation} {layer.shape}" if layer.form != "fp8" or layer.rotation else ""
            decoder = Decoder(layer.read if parts or layer.rotation else codes.read, sources, form)
            weights[key] = LazyTensor(layer.shape, torch.bfloat16 if is_coded else codes.dtype, decoder)
        elif codes.dtype in FP8 and key in weights:
            weights[key] = LazyTensor(codes.shape, torch.bfloat16, Decoder(codes.read, {key: codes}, ""))
    return weights


def _listed_in_header(metadata: Mapping[str, str], name: object) -> dict[str, Description]:
    """By their modules, less the prefix that a file may or may not give a denoiser's."""
    if HEADER_KEY not in metadata:
        return {}
    layers = _parsed(metadata[HEADER_KEY], f"the {HEADER_KEY} of {name}").get("layers")
    if not isinstance(layers, dict):
        raise LatentsmithError(f"The {HEADER_KEY} of {name} lists no layers, as ComfyUI's does. {BETTER_FILE}")
    return {_bare(module): each if isinstance(each, dict) else {"format": each} for module, each in layers.items()}


def _bare(module: str) -> str:
    return re.sub(r"^((model\.)?diffusion_model|text_encoders\.\w+\.transformer)\.", "", module)


def _parsed(text: str | bytes, what: str) -> Description:
    try:
        if isinstance(description := json.loads(text), dict):
            return description
    except (ValueError, RecursionError):
        pass
    raise LatentsmithError(f"Cannot tell how weights are quantized: {what} is not a JSON object. {BETTER_FILE}")


def _description(
    module: str, tensors: Weights, listed: Mapping[str, Description], name: object, is_here: bool
) -> Description | None:
    """From the tensor beside the weight and from the header, which prevails. Some writers nest the settings."""
    description, own = listed.get(_bare(module)), tensors.get(f"{module}.{DESCRIPTION}")
    scale = tensors.get(f"{module}.{SCALES[0]}")
    may_be_int4 = tensors[f"{module}.weight"].dtype == torch.int8 and scale is not None and len(scale.shape) == 1
    if own is not None:
        is_text = own.dtype == torch.uint8 and math.prod(own.shape) <= MAX_DESCRIPTION_BYTES
        text = own.read().numpy().tobytes().rstrip(b"\0") if is_text and (is_here or may_be_int4) else b""
        said = _parsed(text, f"{module}.{DESCRIPTION} in {name}") if text or not is_text else {}
        description = said | (description or {})
    if description and isinstance(nested := description.get("params"), dict):
        return nested | description
    return description


def _layer(
    codes: LazyTensor, parts: Weights, description: Description | None, has_list: bool, where: str
) -> _QuantizedLayer:
    """`has_list` says that the header describes layers, so that one which it leaves out cannot be trusted."""

    def refusal(what: str) -> LatentsmithError:
        return LatentsmithError(f"{where} is quantized {what}, which latentsmith does not read. {BETTER_FILE}")

    scale = next((parts[each] for each in SCALES if each in parts), None)
    settings, shown = description or {}, _shown_form(codes, scale, TENSOR_SCALE in parts)
    said = str(settings.get("format") or shown)
    if (form := FORMATS.get(said) if settings.get("format") else shown) is None:
        raise refusal(f"as {said:.60}")
    if unknown := [key for key, value in settings.items() if value and key not in SETTINGS]:
        raise refusal(f"as {said} with {unknown[0]:.60}")
    # NVIDIA's own tools use the same names for another order of bits and scales.
    if description is None and (form in BLOCKS or (form == "int8" and has_list)):
        raise refusal(f"as {form} without ComfyUI's description of its layout")
    is_wide = form == "fp8" and codes.dtype.is_floating_point  # Some layers keep 16 bits, and a scale all the same.
    if not (is_wide or codes.dtype in CODES[form]) or not codes.shape:
        raise refusal(f"as {said} in a tensor of {codes.dtype}")
    whole = _unpacked_shape(codes, form)
    if not _scales_fit(form, whole, scale, parts.get(TENSOR_SCALE)):
        raise refusal(f"as {said} with {f'scales of shape {list(scale.shape)}' if scale else 'no scale'}")
    is_rotated = bool(settings.get("convrot")) or form == "int4"
    rotation = settings.get("convrot_groupsize", ROTATION) if is_rotated else 0
    if is_rotated and (rotation not in ROTATIONS or len(whole) != 2 or whole[1] % rotation):
        raise refusal(f"with a rotation of {rotation!r:.20} inputs at a time for the shape {list(whole)}")
    shape = _unpadded(whole, settings.get("orig_shape")) if form in BLOCKS else whole
    if (inputs := parts.get(INPUT_SCALE)) and (math.prod(inputs.shape),) != shape[1:]:
        raise refusal(f"with a {INPUT_SCALE} of shape {list(inputs.shape)}")
    return _QuantizedLayer(form, int(rotation), shape, codes, scale, parts.get(TENSOR_SCALE), inputs)


def _shown_form(codes: LazyTensor, scale: LazyTensor | None, has_tensor_scale: bool) -> str:
    """For a layer whose description names none."""
    if has_tensor_scale:
        return "nvfp4"
    if not codes.dtype.is_floating_point:
        return "int8"
    return "mxfp8" if scale and scale.dtype in (torch.uint8, torch.float8_e8m0fnu) else "fp8"


def _scales_fit(form: str, shape: tuple[int, ...], scale: LazyTensor | None, tensor_scale: LazyTensor | None) -> bool:
    if (math.prod(tensor_scale.shape) if tensor_scale else None) != (1 if form == "nvfp4" else None):
        return False
    if scale is None:
        return form == "fp8"
    if form not in BLOCKS:
        is_by_row = scale.shape[:1] == shape[:1] and math.prod(scale.shape) == shape[0]
        return scale.dtype.is_floating_point and (is_by_row or math.prod(scale.shape) == 1)
    size, dtype = BLOCKS[form]
    if len(shape) != 2 or shape[1] % size or scale.dtype not in (dtype, torch.uint8):
        return False
    rows, blocks = shape[0], shape[1] // size
    return math.prod(scale.shape) == (rows + -rows % TILE_ROWS) * (blocks + -blocks % TILE_COLUMNS)


def _unpadded(shape: tuple[int, ...], original: Any) -> tuple[int, ...]:
    """Both sides are padded to whole blocks, which every released layer fills."""
    is_shape = isinstance(original, list) and [type(side) for side in original] == [int, int]
    fits = is_shape and all(0 < side <= padded for side, padded in zip(original, shape, strict=True))
    return tuple(original) if fits else shape
