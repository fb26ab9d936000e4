"""The families, and finding a model's family from its configs."""

from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.families.flux2_klein import Flux2Klein
from latentsmith.families.sd15 import StableDiffusion
from latentsmith.runtime.files import PathLike
from latentsmith.weights.component import Component
from latentsmith.weights.locating import locate

FAMILIES: tuple[type[Family], ...] = (Flux2Klein, StableDiffusion)
ALIASES = {alias: target for family in FAMILIES for alias, target in family.aliases.items()}
NETWORK_FOLDERS = ("unet", "transformer", "text_encoder", "text_encoder_2")


def open_model(model: PathLike, vae: PathLike | None = None) -> Family:
    """Open an alias, a Hub id, a diffusers folder or a run folder. Only configs are read."""
    located = locate(model, ALIASES, vae)
    index = located.repository.read_json("model_index.json")
    folders = [folder for folder in NETWORK_FOLDERS if any(index.get(folder) or ())]
    configs = {folder: Component(located.repository, folder).config for folder in folders}
    for family in FAMILIES:
        if family.recognises(configs):
            return family(located)
    raise LatentsmithError(
        f"{located.repository.name} ({index.get('_class_name', 'an unknown pipeline')}) is not of a family that "
        f"latentsmith knows: {', '.join(family.name for family in FAMILIES)}."
    )
