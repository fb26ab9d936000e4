"""`export --to webgpu`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.capture import latent_shape
from latentsmith.exporters.destination import check_destination
from latentsmith.exporters.source import Source
from latentsmith.exporters.webgpu.building import Builder
from latentsmith.exporters.webgpu.manifest import WEIGHTS, holds_only_an_export, write_manifest
from latentsmith.exporters.webgpu.matrices import BITS
from latentsmith.exporters.webgpu.verification import check_in_browser, not_verified, record
from latentsmith.families.base import Family
from latentsmith.runtime.devices import explain_out_of_memory
from latentsmith.runtime.files import atomic
from latentsmith.sampling.request import Size, make_request

MIN_LATENTS = 16  # PyTorch draws fewer numbers than this by another method.


def export_webgpu(
    source: Source,
    out: Path,
    *,
    verify: bool,
    size: Size | Sequence[Size] = (),
    bits: int = 16,
    weights_url: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    family = source.family
    if bits not in BITS:
        raise LatentsmithError(f"WebGPU weights have 16, 8 or 4 bits, not {bits}.")
    sizes, url, placement = _sizes(family, size), _folder_url(weights_url), family.placement(device, "float32")
    check_destination(out, source, _least_bytes(family, bits), holds_only_an_export)
    with atomic(out) as scratch:
        with explain_out_of_memory("exporting", "Try a smaller --size, or --device cpu."):
            manifest = Builder(scratch, family, sizes, bits, placement.device).build()
        write_manifest(scratch, source.description | {"weightsUrl": url} | manifest)
        verdict = check_in_browser(scratch) if verify else not_verified("--no-verify was given")
        if verdict["faults"]:
            raise LatentsmithError(
                f"The export failed its check in the browser, and was not kept. {verdict['faults'][0]}"
            )
        record(scratch, verdict)
        written = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
    losses = {
        name: each["quantizedDecibels"] for name, each in manifest["networks"].items() if "quantizedDecibels" in each
    }
    return {"sizes": [list(each) for each in sizes], "bits": bits, "bytes": written, "quantized_db": losses} | verdict


def _sizes(family: Family, chosen: Size | Sequence[Size]) -> list[tuple[int, int]]:
    is_one = isinstance(chosen, str | int) or (isinstance(chosen, tuple) and [type(n) for n in chosen] == [int, int])
    listed: list[Any] = [chosen] if is_one else list(chosen) or [None]  # type: ignore[arg-type]
    sizes = list(dict.fromkeys(make_request(family, 0, each).size for each in listed))
    for width, height in sizes:
        if math.prod(latent_shape(family, (width, height))) < MIN_LATENTS:
            raise LatentsmithError(f"{width}x{height} is too small to export. Give a larger --size.")
    return sizes


def _folder_url(url: str | None) -> str:
    if url is None:
        return f"{WEIGHTS}/"
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not url or not parts or parts.scheme not in ("", "http", "https") or parts.query or parts.fragment:
        raise LatentsmithError(
            f"--weights-url must be the address of a folder, such as https://example.com/cat/, not {url!r}."
        )
    return url.rstrip("/") + "/"


def _least_bytes(family: Family, bits: int) -> int:
    networks = [*family.text.empty_networks().values(), family.empty_denoiser()]
    return sum(parameter.numel() for network in networks for parameter in network.parameters()) * bits // 8
