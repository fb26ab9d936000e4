"""The models that `doctor` runs, in a form that can be sent to its worker."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from latentsmith.compute.cuda_memory import configure_allocator
from latentsmith.compute.devices import Placement
from latentsmith.data.buckets import Buckets
from latentsmith.diagnostics.random_models import open_random, write_configs
from latentsmith.errors import LatentsmithError, did_you_mean
from latentsmith.families.base import Family
from latentsmith.files.paths import PathLike, absolute
from latentsmith.models.registry import ALIASES, FAMILIES, open_model
from latentsmith.weights.modular import is_pipeline_folder


@dataclass(frozen=True)
class Workload:
    """A model on a device. The weights of a random one are not in its folder."""

    name: str
    folder: Path
    is_random: bool
    resolution: int
    device: str
    dtype: str | None

    def open(self) -> tuple[Family, Placement]:
        family = open_random(self.folder, torch.device(self.device)) if self.is_random else open_model(self.folder)
        placement = family.placement(self.device, self.dtype)
        if placement.device.type == "cuda":  # Streams, and kernels that are compiled, go to the current one.
            torch.cuda.set_device(placement.device.index or 0)
        configure_allocator(placement.device)
        return family, placement

    def on_cpu(self) -> "Workload":
        return replace(self, device="cpu", dtype="float32")


def find_workload(model: PathLike, scratch: Path, resolution: int | None, device: str, dtype: str | None) -> Workload:
    """A diffusers folder has its own weights. A released model, or a variant of one, gets random ones."""
    name, is_random = os.fspath(model).lower(), False
    known = [alias for family in FAMILIES for alias in family.aliases]
    if is_pipeline_folder(folder := Path(absolute(model))):
        name = folder.name
    elif name not in known:
        raise LatentsmithError(
            f"There is no model {os.fspath(model)!r} that needs no download.{did_you_mean(name, known)} "
            f"Give a diffusers folder, or one of these names: {', '.join(known)}."
        )
    elif os.path.isabs(ALIASES[name]):
        folder = Path(ALIASES[name])
    else:
        releases = next(family.releases for family in FAMILIES if name in family.aliases)
        release = max(releases, key=lambda each: len(each.alias) * name.startswith(each.alias))
        folder, is_random = write_configs(release, scratch / name), True
    family = open_model(folder)
    side = family.defaults.resolution if resolution is None else resolution
    Buckets(side, family.size_multiple, True)  # It refuses a size that the model cannot take.
    return Workload(name, folder, is_random, side, device, dtype)


def tiny_workloads(scratch: Path, device: str, dtype: str | None) -> list[Workload]:
    """A trained UNet, and each family's miniature, whose weights are still to be written."""
    releases = [kind.tiny_release for kind in FAMILIES if kind.tiny_release]
    made = [write_configs(release, scratch / release.alias) for release in releases]
    return [find_workload(model, scratch, None, device, dtype) for model in (Path(ALIASES["starter"]), *made)]
