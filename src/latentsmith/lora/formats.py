"""LoRA files: reading the formats that people have, and writing the ones that other programs load."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import nn

from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note
from latentsmith.files.state_dict import open_state_dict
from latentsmith.files.tensor_files import write_tensors
from latentsmith.lora.adapter import BIAS, Adapter, ModuleAdapter, changeable
from latentsmith.lora.comfy_dora import unet_dora_tensors
from latentsmith.lora.decomposed import Decomposed
from latentsmith.lora.fused import Share, can_fuse, fused, spread
from latentsmith.lora.keys import DENOISER, KeyMap, LoraFormat
from latentsmith.lora.metadata import BLANK_HASHES, fill_hashes, network_tags
from latentsmith.lora.names import find_targets, fits, flat, split_name
from latentsmith.lora.reader import find_adapters, load_adapters


def read_lora(path: Path, networks: Mapping[str, nn.Module], keys: KeyMap) -> dict[str, Adapter]:
    """The file's adapter for each of `networks`, which need no weights, less the layers that were cut from them."""
    adapters = read_adapters(path, keys)
    present = {role: changeable(network) for role, network in networks.items()}
    used = {role: {p: f for p, f in adapters.get(role, {}).items() if p in present[role]} for role in networks}
    if unused := [role for role in adapters if not used.get(role)]:
        note(f"{path} adapts layers of the {' and '.join(unused)} that are not used here.")
    return used


def read_adapters(path: Path, keys: KeyMap) -> dict[str, Adapter]:
    """For each whole network that the file adapts. Every key must meet a module that it fits, or is named."""
    tensors, metadata = open_state_dict(path)
    found = find_adapters(path, tensors)
    sizes = {name: each.size[:2] for name, each in found.items()}
    targets = find_targets(sizes, keys)
    strangers = [name for name in found if name not in targets or not fits(sizes[name], targets[name], keys)]
    absent = [name for name, target in targets.items() if not target.modules]
    if strangers := strangers or (absent if len(absent) == len(found) else []):
        denoisers = {name: size for name, size in sizes.items() if split_name(name)[0] == DENOISER}
        hint = keys.suggest(denoisers, metadata) if keys.suggest and denoisers.keys() & strangers else ""
        raise LatentsmithError(
            f"The LoRA {path} does not fit this model: there is no module of the right size for {some(strangers, 3)}. "
            f"{hint or 'Use it with the model that it was trained on.'}"
        )
    if absent:
        note(f"{path} also adapts parts that this model lacks or never runs, which are left out: {some(absent, 3)}.")
    adapters: dict[str, Adapter] = {}
    for name, whole in load_adapters(path, {n: f for n, f in found.items() if targets[n].modules}, metadata).items():
        role, modules, swaps_halves = targets[name]
        try:
            parts = spread(whole, modules, [keys.shapes(role)[each] for each in modules], swaps_halves)
        except LatentsmithError as error:
            raise LatentsmithError(f"In the LoRA {path}, {name} cannot be used: {error}") from error
        for module, part in parts.items():
            if isinstance(part, Share) and list(part.paths) != keys.stacks[keys.original[module].name]:
                raise LatentsmithError(f"In {path}, {name} is a {part.title} of part of a layer. Only a LoRA may be.")
            if adapters.setdefault(role, {}).setdefault(module, part) is not part:
                raise LatentsmithError(f"The LoRA {path} adapts {module} twice, under two names. Keep one of them.")
    return adapters


def write_lora(
    path: Path, adapter: Adapter, keys: KeyMap, metadata: dict[str, str], text: Mapping[str, Adapter] = {}
) -> None:
    """A denoiser's adapter and its `text` encoders', as ComfyUI and diffusers both load them.

    Only ComfyUI's format has fused layers.
    """
    is_fused = any(isinstance(each, Share) for each in adapter.values())
    lora_format = (is_fused and keys.lora_formats.comfy) or keys.lora_formats.portable
    adapters = {DENOISER: adapter, **text}
    is_dora = all(isinstance(each, Decomposed) and each.is_pefts for own in adapters.values() for each in own.values())
    is_unet_dora = is_dora and keys.prefix == "unet"
    tensors = unet_dora_tensors(adapters) if is_unet_dora else to_state_dict(adapters, lora_format, keys)
    write_tensors(path, tensors, metadata | network_tags(tensors) | BLANK_HASHES)
    fill_hashes(path)


def to_state_dict(adapters: Mapping[str, Adapter], lora_format: LoraFormat, keys: KeyMap) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for role, adapter in adapters.items():
        for module, each, own_format in _named(adapter, role, lora_format, keys):
            if role not in own_format.prefixes:
                raise LatentsmithError(f"This format has no names for a LoRA of the {role}. Use --to diffusers.")
            # CLIP's layers are under `text_model` in every file, though not in every class. Its projection never is.
            name = own_format.prefixes[role] + module.removeprefix("text_model.").removesuffix(BIAS)
            name = name.replace("text_model.text_projection", "text_projection")
            name = name.replace("encoder.embed_tokens", "shared")
            name = flat(name) if own_format.style == "kohya" else name
            tensors |= {f"{name}.{ending}": tensor for ending, tensor in each.state_dict(own_format.style).items()}
    return tensors


def _named(
    adapter: Adapter, role: str, lora_format: LoraFormat, keys: KeyMap
) -> Iterator[tuple[str, ModuleAdapter, LoraFormat]]:
    """What cannot be fused, or taken apart, goes by the other names. ComfyUI reads both in one file."""
    for paths, swaps_halves in keys.layers(role, adapter):
        parts = [adapter.get(path) for path in paths]
        is_renamed = role == DENOISER and lora_format.has_original_names
        if isinstance(parts[0], Share) or (is_renamed and can_fuse(parts, swaps_halves)):
            whole = fused(parts, [keys.shapes(role)[path] for path in paths], swaps_halves)
            for_whole = keys.lora_formats.fused or keys.lora_formats.comfy
            yield keys.original[paths[0]].name, whole, (not is_renamed and for_whole) or lora_format
        else:
            own_format = keys.lora_formats.portable if is_renamed else lora_format
            yield from ((path, adapter[path], own_format) for path in paths if path in adapter)
