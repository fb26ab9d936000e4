"""What kind of model a file trains, which decides what its keys mean."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentsmith.errors import LatentsmithError
from latentsmith.families.job_names import JobNames

if TYPE_CHECKING:
    from latentsmith.families.base import Family

FLUX1 = JobNames(blocks=19 + 38 / 2, shift="flux_shift flux2_shift")  # A single block counts as half of one.


@dataclass(frozen=True)
class Arch:
    """Families state their own `names`, but for those that sd-scripts trains, which its keys tell apart."""

    is_flow: bool
    takes_negative: bool = True
    takes_guidance: bool = False
    names: JobNames = FLUX1

    @classmethod
    def of(cls, names: JobNames) -> "Arch":
        return cls(True, not names.takes_guidance, names.takes_guidance, names)


UNET, FLOW = Arch(is_flow=False), Arch(is_flow=True)
GUIDANCE_DISTILLED = Arch(is_flow=True, takes_negative=False, takes_guidance=True)


def job_names() -> list[JobNames]:
    from latentsmith.models.registry import FAMILIES  # It imports torch.

    return [names for family in FAMILIES for names in family.job_names]


def release_of(arch: str) -> str | None:
    """ai-toolkit's interface names it after a colon, as in `zimage:turbo`."""
    name, _, ending = arch.partition(":")
    if not ending:
        return None
    from latentsmith.models.registry import FAMILIES

    named = [family for family in FAMILIES if any(name in names.archs for names in family.job_names)]
    return next((e.alias for family in named for e in family.releases if e.alias.endswith(f"-{ending}")), None)


def trained_families() -> str:
    from latentsmith.models.registry import FAMILIES

    return ", ".join(family.name for family in FAMILIES)


def opened(location: str) -> "Family | None":
    """The model's configs. If they cannot be read, training says why, after what is wrong with the file."""
    from latentsmith.models.registry import open_model  # It imports torch.

    with suppress(LatentsmithError):
        return open_model(location) if location else None
    return None


def found_arch(location: str, is_flag: bool) -> Arch | None:
    """A file's own model is as its keys say, unless its folder shows otherwise. One from --model may be anything."""
    for folder, found in (("transformer", FLOW), ("unet", UNET)):
        if location and os.path.isdir(os.path.join(location, folder)):
            return found
    if is_flag and (family := opened(location)):
        return FLOW if "logit-normal" in family.process.timestep_samplings else UNET
    return None
