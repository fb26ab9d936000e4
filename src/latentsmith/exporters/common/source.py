"""What every export starts from: a model, with its LoRAs checked, and merged as each part loads."""

import json
import posixpath
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from latentsmith import __version__
from latentsmith.data.caption_transforms import PLACEHOLDER
from latentsmith.encoders.autoencoder import KLAutoencoder
from latentsmith.errors import LatentsmithError
from latentsmith.families.base import Family
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_weights import run_of
from latentsmith.files.state_dict import Weights, open_state_dict
from latentsmith.lora.adapter import Adapter
from latentsmith.lora.formats import read_adapters
from latentsmith.lora.merging import Stacked, combine, merged
from latentsmith.lora.metadata import TRIGGER, table_in
from latentsmith.models.lora_weights import applied, files_of
from latentsmith.models.registry import open_named
from latentsmith.sampling.request import choose_loras
from latentsmith.sampling.settings import ModelAndLoraSettings
from latentsmith.weights.repository import Folder


class Lora(NamedTuple):
    path: Path
    strength: float
    adapters: dict[str, Adapter]  # For each whole network that it adapts: the denoiser, or a text encoder's folder.


@dataclass(frozen=True)
class Source:
    """The model to export. `base` is without its LoRAs, and `family` has them merged.

    So `family.text.load`, `family.load_denoiser` and `family.autoencoder.load_decoder` each give one finished part.
    Sums are in float32, and are rounded once, to the dtype that the part is loaded in.
    """

    base: Family
    loras: tuple[Lora, ...]
    _settled: dict[str, Adapter] = field(default_factory=dict, init=False, compare=False)

    def stacked(self, role: str) -> Stacked:
        return [(lora.adapters.get(role, {}), lora.strength) for lora in self.loras]

    def settled(self, role: str) -> Adapter:
        """What is merged into one network. The weights that a DoRA adapts are read for it, once."""
        if role not in self._settled:
            self._settled[role] = applied(self.base, role, [(lora.adapters, lora.strength) for lora in self.loras])
        return self._settled[role]

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """All the LoRAs as one, for each network that any of them changes."""
        roles = dict.fromkeys(role for lora in self.loras for role, adapter in lora.adapters.items() if adapter)
        return {role: combine(self.stacked(role)) for role in roles}

    @cached_property
    def family(self) -> Family:
        def edit(role: str, tensors: Weights) -> Weights:
            return merged(tensors, self.settled(role), files_of(self.base, role)[1])

        parts = dict(self.base.model_files.parts)
        for role in self.adapters:
            files, _ = files_of(self.base, role)
            parts[files.folder] = replace(files, edit=partial(edit, role))
        return type(self.base)(replace(self.base.model_files, parts=parts, loras=()))

    @cached_property
    def description(self) -> dict[str, Any]:
        """What the export was made from, as JSON. It names no paths, since exports get shared."""
        loras = [
            {"name": path.name, "strength": strength, "sha256": Folder(path.parent).digest(path.name)}
            for path, strength, _ in self.loras
        ]
        return {
            "software": {"name": "latentsmith", "version": __version__},
            "family": self.base.name,
            "base": posixpath.basename(self.base.model_files.repository.name.replace("\\", "/")),
            "loras": loras,
        }

    @cached_property
    def runs(self) -> list[RunFolder]:
        """The runs that it comes from: a full fine-tune, and then those of its LoRAs."""
        paths = [Path(self.base.model_files.named["model"]), *(lora.path for lora in self.loras)]
        return list({run.path: run for path in paths if path.is_absolute() and (run := run_of(path))}.values())

    @cached_property
    def triggers(self) -> list[str]:
        """Those of its runs, and those that other LoRAs name in their headers."""
        found = [trigger for run in self.runs for trigger in _run_triggers(run)]
        found += [_stated_trigger(lora.path) for lora in self.loras if not run_of(lora.path)]
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def examples(self) -> list[str]:
        """The prompts that its runs were given to preview. A default preview's is a caption, which is private."""
        found = []
        for run in self.runs:
            config, trigger = run.read_config() or {}, next(iter(_run_triggers(run)), "")
            prompts = [*config.get("preview_prompt", ()), *(table["prompt"] for table in config.get("previews", ()))]
            found += [prompt.replace(PLACEHOLDER, trigger).strip() for prompt in prompts]
        return list(dict.fromkeys(filter(None, found)))

    def check_compilable(self, target: str, takes_masks: bool = False, with_text: bool = True) -> None:
        """The runtimes of compiled exports know only text of one length, or masked to one, and the usual VAEs."""
        is_fixed = not self.base.text.varies_in_length or (takes_masks and self.base.masked_denoiser_class)
        if not is_fixed or not isinstance(self.base.autoencoder, KLAutoencoder):
            raise LatentsmithError(f"{self.base.name} cannot be exported to {target}. Use --to diffusers.")
        if self.base.text.is_chunked:
            raise LatentsmithError(
                f"An export to {target} reads 75 tokens of a prompt, and this model is set to read "
                f"{self.base.max_token_length}. Give --max-token-length 75 to export it all the same."
            )
        self.base.check_configs(with_text)

    @property
    def unread_elsewhere(self) -> list[str]:
        """What only its configs say, where other programs would assume the released model's."""
        base, spacing = self.base, self.base.model_files.named.get("spacing")
        settings = [f"CLIP skip {base.clip_skip}"] * (base.clip_skip > 1) + [f"{spacing} spacing"] * bool(spacing)
        settings += [f"prompts of {base.max_token_length} tokens"] if base.text.is_chunked else []
        is_usual = not base.model_files.is_from_fallback("vae") and isinstance(base.autoencoder, KLAutoencoder)
        is_standardised = is_usual and base.model_files.vae.config.get("latents_mean")
        return settings + ["the VAE's latents_mean and latents_std"] * bool(is_standardised)

    @property
    def metadata(self) -> dict[str, str]:
        """The description, for a safetensors header."""
        return {
            key if key == "software" else f"latentsmith.{key}": value if isinstance(value, str) else json.dumps(value)
            for key, value in self.description.items()
        }

    @property
    def inputs(self) -> list[Path]:
        """The files and folders on this machine that it is read from, which an export must not replace."""
        named = self.base.model_files.named
        names = [named["model"], named["vae"], named["model_yaml"], *(named["text_encoder"] or ())]
        return [Path(name) for name in names if name and Path(name).is_absolute()] + [each.path for each in self.loras]


def _run_triggers(run: RunFolder) -> list[str]:
    config = run.read_config() or {}
    return [each for table in (config, *config.get("datasets", ())) if (each := table.get("trigger", "").strip())]


def _stated_trigger(lora: Path) -> str:
    """ai-toolkit states it as the one tag of a dataset of that name. Other tags are the words of captions."""
    metadata = open_state_dict(lora).metadata
    tags = table_in(metadata, "ss_tag_frequency")
    word = next(iter(tags), "").removeprefix("1_")
    return (metadata.get(TRIGGER) or word * (tags == {f"1_{word}": {word: 1}})).strip()


def open_source(settings: ModelAndLoraSettings) -> Source:
    """Only configs and the LoRAs are read."""
    base = open_named(settings)
    files = choose_loras(base, settings)
    return Source(base, tuple(Lora(file, strength, read_adapters(file, base.lora_keys)) for file, strength in files))
