"""Single files as other programs write them: with no configs or tokenizers in the header."""

import json
import math
import struct

import torch
from safetensors.torch import load_file, save_file

import latentsmith


def exported(model, path, **options):
    latentsmith.export(model, to="single-file", out=path, no_verify=True, **options)
    return path


def plain_tensors(model, folder):
    """The tests of `export` show that diffusers' converters turn these back into the model's own."""
    return {key: tensor.clone() for key, tensor in load_file(exported(model, folder / "ours.safetensors")).items()}


def under(tensors, prefix, new=""):
    return {new + key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def saved(tensors, path, metadata=None):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, metadata)
    return path


def hollow(shapes, path):
    """A file of zeros that takes no room on disk, however large it is."""
    header, end = {}, 0
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        stream.truncate(8 + len(text) + end)
    return path


def scaled_fp8(tensors, scale_name="weight_scale", by_row=False):
    """Each layer's matrix in 8 bits with its scale, and the values that this stands for."""
    packed, values = dict(tensors), dict(tensors)
    for key, tensor in tensors.items():
        if tensor.ndim == 2 and ("block" in key or "layers" in key) and "relative_attention" not in key:
            scale = (tensor.abs().amax(1, keepdim=True) if by_row else tensor.abs().max()) / 448
            packed[key] = (tensor / scale).to(torch.float8_e4m3fn)
            packed[key.removesuffix("weight") + scale_name] = scale
            values[key] = packed[key].float() * scale
    return packed, values
