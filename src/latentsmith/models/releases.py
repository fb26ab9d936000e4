"""Which released model a denoiser is, when it comes without its pipeline. Shapes say, and `--release` for the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.families.base import Family, Release
from latentsmith.weights.single_file import Config

# These tell families, and their releases, apart.
KIND = ("guidance_embeds", "time_cond_proj_dim", "addition_embed_type", "flow_map")


class FamilyRelease(NamedTuple):
    family: type[Family]
    release: Release

    def is_like(self, config: Config) -> bool:
        own = self.release.denoiser
        is_alike = all(bool(config.get(key)) == bool(own.get(key)) for key in KIND)
        return is_alike and config.get("_class_name") == own["_class_name"]


def candidates(families: Sequence[type[Family]], config: Config) -> list[FamilyRelease]:
    """Those that take the same inputs, at any size. Those that also read text of its width, if there are any."""
    every = [FamilyRelease(family, release) for family in families for release in family.releases]
    like = [each for each in every if each.is_like(config)]
    return [e for e in like if e.family.text_width(e.release.denoiser) == e.family.text_width(config)] or like


def choose(name: str, found: Sequence[FamilyRelease], alias: str | None) -> FamilyRelease:
    """The one of that alias, or else the first. `name` is the file's, and decides nothing."""
    if chosen := next((each for each in found if alias in (None, each.release.alias)), None):
        return chosen
    aliases = " or ".join(each.release.alias for each in found)
    raise LatentsmithError(f"{name} cannot be the release {alias}: it has the shapes of {aliases}.")


def note_twins(name: str, chosen: FamilyRelease) -> None:
    for other in _twins(chosen)[1:]:
        note(
            f"{name} is taken for {chosen.release.alias}, whose shapes {other.alias} has too. "
            f"If it is that, give --release {other.alias}."
        )


def as_released(chosen: FamilyRelease, index: Config, scheduler: Config) -> tuple[Config, Config]:
    """A pipeline's index and scheduler, with all that tells this release from the others of its shapes."""
    own, twins = chosen.release.pipeline, _twins(chosen)
    marks = {key for twin in twins for key in twin.pipeline if any(key not in each.pipeline for each in twins)}
    index = {key: each for key, each in index.items() if key not in marks} | {k: own[k] for k in own if k in marks}
    return index, chosen.release.scheduler if len(twins) > 1 else scheduler


def _twins(chosen: FamilyRelease) -> list[Release]:
    return [each for each in chosen.family.releases if each.denoiser == chosen.release.denoiser]
