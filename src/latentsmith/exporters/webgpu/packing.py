"""The files of site/ as an export has them. Every visitor downloads them, so all but the page's are made small."""

import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from rjsmin import jsmin

from latentsmith.exporters.webgpu.manifest import SHADERS, SITE


@cache
def site_files() -> dict[str, bytes]:
    """By their paths in an export. The kernels are not among them."""
    files = {path.relative_to(SITE).as_posix(): path.read_bytes() for path in SITE.rglob("*") if path.is_file()}
    readable = {name: data for name, data in files.items() if not name.startswith(("kernels/", "runtime/"))}
    return readable | {name: jsmin(data) for name, data in files.items() if re.fullmatch(r"runtime/.*\.js", name)}


def write_site(folder: Path) -> None:
    for name, data in site_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def write_shaders(folder: Path, shaders: Iterable[dict[str, Any]]) -> None:
    """All of the WGSL is in one file, where its repetitions compress. It is `Shaders` of site/runtime/types.d.ts."""
    kernels = {f"kernels/{path.name}": _bare(path.read_text("utf-8")) for path in sorted(SITE.glob("kernels/*.wgsl"))}
    write_compact(folder / SHADERS, {"kernels": kernels, "shaders": list(shaders)})


def write_compact(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")


def _bare(wgsl: str) -> str:
    """WGSL has no strings, so `//` always begins a comment."""
    return "\n".join(filter(None, (line.partition("//")[0].strip() for line in wgsl.splitlines())))
