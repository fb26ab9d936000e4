"""Each family's key map for LoRA files, and telling what a LoRA that does not fit was made for."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

from torch import nn

from latentsmith.lora.keys import DENOISER, Foreign, KeyMap, Sizes
from latentsmith.lora.spellings import find_targets, fits
from latentsmith.weights.loading import build_stock
from latentsmith.weights.single_file import Scheme

if TYPE_CHECKING:
    from latentsmith.families.base import Family


def key_map(family: "type[Family]", builders: Mapping[str, Callable[[], nn.Module]]) -> KeyMap:
    return KeyMap(family.denoiser_folder, family.spellings, builders, partial(_name_modules, family.scheme), _suggest)


def _name_modules(scheme: Scheme, paths: list[str]) -> dict[str, Foreign]:
    """A module is named as single files name its weight."""
    keys = {path: f"{path}.weight" for path in paths}
    if scheme.naming is None:
        return {}
    naming = scheme.naming(keys.values())
    places = {path: naming(key) for path, key in keys.items()}
    return {
        path: Foreign(name.removesuffix(".weight"), order, form == "halves swapped")
        for path, (name, order, form) in places.items()
    }


@cache
def _released() -> dict[tuple[str, str], KeyMap]:
    """By the names of the family and of the model."""
    from latentsmith.families.registry import FAMILIES

    return {
        (family.name, release.alias): key_map(family, {DENOISER: partial(build_stock, release.denoiser, release.alias)})
        for family in FAMILIES
        for release in family.releases
    }


def _suggest(sizes: Sizes, metadata: Mapping[str, str]) -> str:
    """The released models that it fits. Failing that, what it says of itself, or whose module names it has."""
    targets = {names: find_targets(sizes, keys) for names, keys in _released().items()} if sizes else {}
    fitting = [
        f"{alias} ({family})" if not alias.startswith(family) else alias
        for (family, alias), found in targets.items()
        if all(name in found and fits(size, found[name], _released()[family, alias]) for name, size in sizes.items())
    ]
    if fitting:
        return f"It fits {' and '.join(fitting)}."
    if stated := metadata.get("latentsmith.family") or metadata.get("ss_base_model_version"):
        return f"It says that it is for a model of the family {stated[:60]}. Use it with the one it was trained on."
    most = max(map(len, targets.values()), default=0)
    if most * 2 <= len(sizes):
        return ""
    families = dict.fromkeys(family for (family, _), found in targets.items() if len(found) == most)
    return f"It has the names of {' or '.join(families)}, at a size that was not released. Use it with its own model."
