"""Files of embeddings: safetensors, or the pickle that Cosmos loads. Both are written and read a caption at a time."""

import json
import math
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.events.jobs import progress_bar
from latentsmith.files.ownership import FileOutput
from latentsmith.files.paths import PathLike, check_room, local_path, nearest_folder
from latentsmith.files.tensor_files import LazyTensor, explain_damage, open_tensors, write_tensors
from latentsmith.files.tensor_pickles import PROTOCOL, TensorPickle, write_pickle
from latentsmith.settings import Location, of_type

PICKLES, SAFETENSORS = (".pkl", ".pickle"), ".safetensors"
MAX_HEADER = 10**8  # safetensors' own limit.
EMBEDDINGS = FileOutput("file of embeddings", "--out, or pass --force", "embeddings")
Shapes = Mapping[str, tuple[int, ...]]


def is_embeddings(location: PathLike) -> bool:
    return os.fspath(location).lower().endswith((*PICKLES, SAFETENSORS))


def _is_pickle(path: Path) -> bool:
    return path.suffix.lower() in PICKLES


def check_output(out: PathLike, force: bool) -> Path:
    path = local_path(out, "--out")
    if not is_embeddings(path) or os.path.isdir(path):
        raise LatentsmithError(f"Cannot write embeddings to {out}. Give a file name ending in .safetensors or .pkl.")
    nearest_folder(path)
    if not force:
        EMBEDDINGS.check(path)
    return path


def check_fits(
    path: Path, shapes: Shapes, dtype: torch.dtype, captions: Sequence[str], reserved: int, values: int | None = None
) -> None:
    """Fail before encoding. `reserved` is what the store is about to take from the same disk.

    `values` is the mean for a caption, where not all have those `shapes`.
    """
    if _is_pickle(path) and set(shapes) != {"hidden"}:
        raise LatentsmithError(
            "A pickle holds one tensor for a caption, and this model also has a pooled one. Write .safetensors."
        )
    size = (
        len(captions) * (values or sum(map(math.prod, shapes.values()))) * (2 if _is_pickle(path) else dtype.itemsize)
    )
    if not _is_pickle(path) and _most_header_bytes(captions, shapes, size) > MAX_HEADER:
        raise LatentsmithError("So many captions do not fit the 100 MB header of a safetensors file. Split the list.")
    what = f"{path}, with {decimal(reserved)} for the store," if reserved else path
    check_room(path, size + reserved, what, f"Make room, or choose another --out{' or --store' * bool(reserved)}.")


def shapes_of(conditioning: Conditioning) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in conditioning.items()}


def write(
    path: Path, embeddings: Mapping[str, Conditioning], shapes: Shapes | None, dtype: torch.dtype, force: bool = False
) -> None:
    """In safetensors, caption n's tensors are `n.hidden` and `n.pooled`, and the metadata lists the captions.

    Without the `shapes` that all have, each caption is read once more to learn its own.
    """
    dtype = torch.bfloat16 if _is_pickle(path) else dtype
    with EMBEDDINGS.replacing(path, force) as scratch, progress_bar("Writing", len(embeddings)) as bar:

        @lru_cache(maxsize=1)
        def tensors_of(caption: str) -> Conditioning:
            tensors = {name: tensor.to(dtype) for name, tensor in embeddings[caption].items()}
            if dtype == torch.float16 and not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise LatentsmithError(f"{caption!r} overflows float16. Use --dtype bfloat16.")
            bar.advance()
            return tensors

        def read(caption: str, name: str) -> torch.Tensor:
            return tensors_of(caption)[name]

        if _is_pickle(path):
            with scratch.open("wb") as stream:
                stream.write(pickle.dumps(EMBEDDINGS.blank, PROTOCOL)[:-1] + pickle.POP)  # It is dropped when loaded.
                write_pickle(stream, ((caption, read(caption, "hidden")[None]) for caption in embeddings))
        else:
            lazy = {
                f"{number}.{name}": LazyTensor(shape, dtype, partial(read, caption, name))
                for number, caption in enumerate(embeddings)
                for name, shape in (shapes or shapes_of(embeddings[caption])).items()
            }
            write_tensors(scratch, lazy, EMBEDDINGS.tag | {"captions": json.dumps(list(embeddings))})


def _most_header_bytes(captions: Sequence[str], shapes: Shapes, size: int) -> int:
    """As if every tensor had the longest name and the largest offsets."""
    last = {
        f"{len(captions)}.{name}": {"dtype": "BF16", "shape": shape, "data_offsets": [size, size]}
        for name, shape in shapes.items()
    }
    entries = len(json.dumps(last, separators=(",", ":")))
    return (
        len(json.dumps(EMBEDDINGS.tag))
        + (len(captions) + 1) * entries
        + sum(len(json.dumps(json.dumps(caption))) for caption in captions)
    )


class CaptionMapping(Mapping[str, Conditioning]):
    """A mapping that holds only where each caption's tensors are, and reads them when they are looked up."""

    _places: Mapping[str, Any]

    def __contains__(self, caption: object) -> bool:
        return caption in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class EmbeddingFile(CaptionMapping):
    """A file of embeddings. A safetensors file is held open, since its header lists every caption and is slow."""

    def __init__(self, path: Path) -> None:
        self._path, self._open = path, ExitStack()
        self._pickle = TensorPickle(path) if _is_pickle(path) else None
        listed = self._listed() if self._pickle is None else self._pickle
        self._places = {caption: number for number, caption in enumerate(listed)}

    def __reduce__(self) -> tuple[Any, ...]:
        return EmbeddingFile, (self._path,)

    def _listed(self) -> list[str]:
        self._file = self._open.enter_context(open_tensors(self._path))
        self._keys = set(self._file.keys())
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            captions = json.loads(self._file.metadata()["captions"])
            if isinstance(captions, list) and all(isinstance(caption, str) for caption in captions):
                return captions
        raise LatentsmithError(f"{self._path} was not written by `latentsmith embed`: it lists no captions.")

    def __getitem__(self, caption: str) -> Conditioning:
        number = self._places[caption]
        if self._pickle is not None:
            tensor = self._pickle[caption]
            return {"hidden": tensor.squeeze(0) if tensor.ndim == 3 else tensor}
        keys = {name: key for name in ("hidden", "pooled") if (key := f"{number}.{name}") in self._keys}
        with explain_damage(self._path):
            return {name: self._file.get_tensor(key) for name, key in keys.items()}


def read_embeddings(path: PathLike) -> Mapping[str, Conditioning]:
    """A lazy view of a file that `embed` wrote, or of any Cosmos pickle. No code in the file is run."""
    with explain_os_errors(f"read {path}"):
        return EmbeddingFile(local_path(of_type(Location, "path", path), "A file of embeddings"))
