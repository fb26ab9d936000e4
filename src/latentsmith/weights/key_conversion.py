"""Other programs' names for a network's tensors. One description serves reading, writing and LoRA keys."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, Literal, NamedTuple

import torch

from latentsmith.errors import LatentsmithError
from latentsmith.files.state_dict import Shapes, Weights, shapes_of
from latentsmith.files.tensor_files import LazyTensor
from latentsmith.weights.loader import VARIANT, check_complete

Form = Literal["same", "halves swapped", "transposed", "1x1 kernel", "one frame", "flattened"]


class OriginalKey(NamedTuple):
    """Where another program keeps one of diffusers' tensors. Those that share a name are stacked, in `order`."""

    name: str
    order: int = 0
    form: Form = "same"


Naming = Callable[[str], OriginalKey]
Table = Mapping[str, str | OriginalKey]


def look_up(table: Table, key: str) -> OriginalKey:
    """Replace the first entry of `table` that `key` starts with, in whole dotted words. Other keys are unchanged."""
    for start, entry in table.items():
        if f"{key}.".startswith(f"{start}."):
            place = OriginalKey(entry) if isinstance(entry, str) else entry
            return place._replace(name=place.name + key[len(start) :])
    return OriginalKey(key)


def stacked(name: str, *parts: str) -> dict[str, OriginalKey]:
    return {part: OriginalKey(name, order) for order, part in enumerate(parts)}


def under(prefix: str, place: OriginalKey) -> OriginalKey:
    return place._replace(name=f"{prefix}.{place.name}")


def count(keys: Iterable[str], prefix: str) -> int:
    """How many numbered blocks there are under `prefix`, by the highest number."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d{{1,3}})\.")
    return max((int(match[1]) + 1 for key in keys if (match := pattern.match(key))), default=0)


def stacks(keys: Iterable[str], naming: Naming) -> dict[str, list[tuple[str, Form]]]:
    """For each of their tensors, ours that make it up."""
    found: dict[str, dict[int, tuple[str, Form]]] = defaultdict(dict)
    for key in keys:
        name, order, form = naming(key)
        if found[name].setdefault(order, (key, form))[0] != key:
            raise LatentsmithError(f"This network has {key}, for which single files have no name. Use --to diffusers.")
    return {name: [parts[order] for order in sorted(parts)] for name, parts in found.items()}


def to_original(weights: Weights, naming: Naming) -> Weights:
    shapes, theirs = shapes_of(weights), {}
    for name, parts in stacks(weights, naming).items():
        pieces = [(weights[key], form) for key, form in parts]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor, _ in pieces))
        shape = _their_shape(parts, shapes)
        theirs[name] = LazyTensor(shape, dtype, partial(_stack, pieces, shape))
    return theirs


def original_shapes(shapes: Shapes, naming: Naming) -> dict[str, tuple[int, ...]]:
    return {name: _their_shape(parts, shapes) for name, parts in stacks(shapes, naming).items()}


def to_diffusers(theirs: Weights, shapes: Shapes, naming: Naming, whose: str) -> Weights:
    """The tensors of a network that has these `shapes`. Theirs must be exactly the ones that it takes."""
    wanted, ours = stacks(shapes, naming), {}
    check_complete(whose, [name for name in wanted if name not in theirs], [n for n in theirs if n not in wanted])
    read_stack = lru_cache(maxsize=1)(lambda name: theirs[name].read())  # Its parts are asked for one after another.
    for name, tensor in theirs.items():
        parts, start = wanted[name], 0
        [(first, form), *_], shape = parts, _their_shape(parts, shapes)
        has_shape = shape in (tensor.shape, (1, *tensor.shape))  # GGUF drops a first axis of one.
        if not has_shape and not (form == "1x1 kernel" and tensor.shape == shapes[first]):
            raise LatentsmithError(
                f"In {whose}, {name} has shape {list(tensor.shape)}, but the other tensors call for {list(shape)}. "
                f"{VARIANT}"
            )
        for key, form in parts:
            rows = slice(start, start := start + shapes[key][0]) if len(parts) > 1 else ...
            read = partial(read_stack, name) if len(parts) > 1 else tensor.read
            ours[key] = LazyTensor(shapes[key], tensor.dtype, partial(_unstack, read, rows, form, shapes[key]))
    return ours


def unfused(weights: Weights, fused: Mapping[str, Sequence[str]]) -> Weights:
    """With the weight of each layer that `fused` names cut into those of its equal parts."""
    result, read_whole = {}, lru_cache(maxsize=1)(lambda key: weights[key].read())
    for key, tensor in weights.items():
        block, _, layer = key.removesuffix(".weight").rpartition(".")
        if layer not in fused or not tensor.shape or tensor.shape[0] % len(fused[layer]):
            result[key] = tensor
            continue
        shape = (tensor.shape[0] // len(fused[layer]), *tensor.shape[1:])
        for index, part in enumerate(fused[layer]):
            read = partial(_unstack, partial(read_whole, key), slice(index * shape[0], (index + 1) * shape[0]))
            result[f"{block}.{part}.weight"] = LazyTensor(shape, tensor.dtype, partial(read, "same", shape))
    return result


def _their_shape(parts: Sequence[tuple[str, Form]], shapes: Shapes) -> tuple[int, ...]:
    (first, form), *others = parts
    if others:
        return sum(shapes[key][0] for key, _ in parts), *shapes[first][1:]
    if form == "1x1 kernel" and len(shapes[first]) == 2:
        return *shapes[first], 1, 1
    if form == "one frame":  # A video network's kernel.
        return *shapes[first][:2], 1, *shapes[first][2:]
    if form == "flattened":
        return (math.prod(shapes[first]),)
    return shapes[first][::-1] if form == "transposed" else shapes[first]


def _turned(tensor: torch.Tensor, form: Form) -> torch.Tensor:
    """Swapping and transposing are each their own inverse."""
    if form == "halves swapped":
        return torch.cat(tensor.chunk(2)[::-1])
    return tensor.T.contiguous() if form == "transposed" else tensor


def _stack(pieces: Sequence[tuple[LazyTensor, Form]], shape: tuple[int, ...]) -> torch.Tensor:
    tensors = [_turned(tensor.read().to(tensor.dtype), form) for tensor, form in pieces]
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0].reshape(shape)


def _unstack(read: Callable[[], torch.Tensor], rows: Any, form: Form, shape: tuple[int, ...]) -> torch.Tensor:
    return _turned(read()[rows], form).reshape(shape)
