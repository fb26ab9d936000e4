"""A whole model with its LoRAs merged, as a diffusers folder."""

from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.exporters.destination import check_destination
from latentsmith.exporters.source import Source
from latentsmith.families.saving import save_model
from latentsmith.runtime.files import atomic
from latentsmith.weights.loading import read_weights


def export_diffusers(source: Source, out: Path, *, verify: bool) -> dict[str, Any]:
    if verify or source.adapters.keys() - {"denoiser"}:
        raise LatentsmithError("--to diffusers needs --no-verify, and LoRAs that change only the denoiser.")
    check_destination(out, source, 0, lambda path: False)
    with atomic(out) as scratch:
        scratch.mkdir()
        save_model(scratch, source.family, read_weights(source.family.denoiser_files))
    return {"verified": False}
