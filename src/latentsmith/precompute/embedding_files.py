"""Files of embeddings: safetensors, or the pickle that Cosmos loads. Both are written and read a caption at a time."""

import json
import math
import os
import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import torch
from rich.filesize import decimal

from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError, explain_os_errors
from latentsmith.runtime.files import PathLike, atomic, local_path, nearest_folder
from latentsmith.runtime.progress import progress_bar
from latentsmith.runtime.tensor_files import open_tensors
from latentsmith.runtime.tensor_pickles import TensorPickle, write_pickle

PICKLES, SAFETENSORS = (".pkl", ".pickle"), ".safetensors"
DTYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
MAX_HEADER = 10**8  # safetensors' own limit.
Shapes = Mapping[str, tuple[int, ...]]


def is_embeddings(location: PathLike) -> bool:
    return os.fspath(location).lower().endswith((*PICKLES, SAFETENSORS))


def _is_pickle(path: Path) -> bool:
    return path.suffix.lower() in PICKLES


def check_output(out: PathLike, force: bool) -> Path:
    path = local_path(out, "--out")
    if not is_embeddings(path) or os.path.isdir(path):
        raise LatentsmithError(f"Cannot write embeddings to {out}. Give a file name ending in .safetensors or .pkl.")
    if os.path.lexists(path) and not force:
        raise LatentsmithError(f"{out} exists. Pass --force to overwrite it, or choose another --out.")
    nearest_folder(path)
    return path


def check_fits(path: Path, shapes: Shapes, dtype: torch.dtype, captions: Sequence[str], reserved: int) -> None:
    """Fail before encoding. `reserved` is what the store is about to take from the same disk."""
    if _is_pickle(path) and set(shapes) != {"hidden"}:
        raise LatentsmithError(
            "A pickle holds one tensor for a caption, and this model also has a pooled one. Write .safetensors."
        )
    if not _is_pickle(path) and len(_header(captions, shapes, dtype)) > MAX_HEADER:
        raise LatentsmithError("So many captions do not fit the 100 MB header of a safetensors file. Split the list.")
    size = len(captions) * sum(map(math.prod, shapes.values())) * (2 if _is_pickle(path) else dtype.itemsize)
    if size > (free := shutil.disk_usage(nearest_folder(path)).free - reserved):
        raise LatentsmithError(f"{path} would take {decimal(size)}, but its disk will have {decimal(free)} free.")


def write(path: Path, embeddings: Mapping[str, Conditioning], shapes: Shapes, dtype: torch.dtype) -> None:
    with atomic(path) as scratch, scratch.open("wb") as stream, progress_bar("Writing", len(embeddings)) as bar:

        def each(dtype: torch.dtype) -> Iterator[tuple[str, Conditioning]]:
            for caption in embeddings:
                tensors = {name: tensor.to(dtype) for name, tensor in embeddings[caption].items()}
                if dtype == torch.float16 and not all(tensor.isfinite().all() for tensor in tensors.values()):
                    raise LatentsmithError(f"{caption!r} overflows float16. Use --dtype bfloat16.")
                yield caption, tensors
                bar.advance()

        if _is_pickle(path):
            write_pickle(stream, ((caption, tensors["hidden"][None]) for caption, tensors in each(torch.bfloat16)))
        else:
            _write_safetensors(stream, _header(list(embeddings), shapes, dtype), shapes, each(dtype))


def _header(captions: Sequence[str], shapes: Shapes, dtype: torch.dtype) -> bytes:
    """Caption n's tensors are `n.hidden` and `n.pooled`. The captions are a JSON list in the metadata."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", "captions": json.dumps(captions)}}
    end = 0
    for index in range(len(captions)):
        for name, shape in shapes.items():
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[f"{index}.{name}"] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def _write_safetensors(
    stream: IO[bytes], header: bytes, shapes: Shapes, items: Iterator[tuple[str, Conditioning]]
) -> None:
    """The library's own writer needs every tensor in memory at once."""
    stream.write(struct.pack("<Q", len(header)) + header)
    for _, tensors in items:
        for name in shapes:
            stream.write(tensors[name].contiguous().view(torch.uint8).numpy().data)


class EmbeddingFile(Mapping[str, Conditioning]):
    def __init__(self, path: Path) -> None:
        self._path, self._pickle = path, TensorPickle(path) if _is_pickle(path) else None
        self._numbers = {caption: number for number, caption in enumerate(self._pickle or self._listed())}

    def _listed(self) -> list[str]:
        if self._pickle is not None:
            return []
        with open_tensors(self._path) as file:
            try:
                return list(json.loads(file.metadata()["captions"]))
            except (TypeError, KeyError, ValueError) as error:
                raise LatentsmithError(
                    f"{self._path} was not written by `latentsmith embed`: it lists no captions."
                ) from error

    def __getitem__(self, caption: str) -> Conditioning:
        number = self._numbers[caption]
        if self._pickle is not None:
            tensor = self._pickle[caption]
            return {"hidden": tensor.squeeze(0) if tensor.ndim == 3 else tensor}
        with open_tensors(self._path) as file:
            present = set(file.keys())
            return {
                name: file.get_tensor(key) for name in ("hidden", "pooled") if (key := f"{number}.{name}") in present
            }

    def __contains__(self, caption: object) -> bool:
        return caption in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


def read_embeddings(path: PathLike) -> Mapping[str, Conditioning]:
    """A lazy view of a file that `embed` wrote, or of any Cosmos pickle. No code in the file is run."""
    with explain_os_errors(f"read {path}"):
        return EmbeddingFile(local_path(path, "A file of embeddings"))
