"""Reading and writing safetensors files, with errors that name the file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from latentsmith.errors import LatentsmithError, explain_os_errors


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a file to read tensor by tensor. Nothing is mapped, so a tensor that was cast costs no memory twice."""
    try:
        with explain_os_errors(f"read {path}"), safe_open(path, "pt", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise LatentsmithError(
            f"{path} is not a whole safetensors file ({error}). If it was downloaded or copied, get it again."
        ) from error


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes files private; a web UI run by another user could not read them.
    try:
        plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(plain, path, {"format": "pt"} | (metadata or {}))
    except SafetensorError as error:
        raise OSError(str(error)) from error
    os.chmod(path, mode)
