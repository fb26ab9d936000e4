"""Taking many images through their steps: all the prompts are encoded, and then each contender has the denoiser."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from latentsmith.data.images import pixel_digest
from latentsmith.encoders.base import Conditioning, Illustrated, JoinedEncoder
from latentsmith.events.jobs import ProgressCounter, check_stop, only_to, progress_bar, stage
from latentsmith.families.base import Denoiser, with_references
from latentsmith.lora.adapter import Adapter
from latentsmith.lora.formats import read_lora
from latentsmith.lora.keys import DENOISER
from latentsmith.sampling.comparison import Shot
from latentsmith.sampling.contenders import Contender
from latentsmith.sampling.generation import encode_prompts, generate
from latentsmith.sampling.networks import Loras, Networks, adapted, text_files
from latentsmith.sampling.request import Request


class DenoisingPass(NamedTuple):
    """One model's share of the steps. A `refiner` takes the place of every contender."""

    request: Request
    refiner: Contender | None = None

    @property
    def owner(self) -> str:
        return "refiner's" if self.refiner else "model's"


class Given(NamedTuple):
    """The references as the denoiser gets them, and as the text encoder does if it sees them."""

    latents: Sequence[torch.Tensor]
    shown: Sequence[Image.Image]


class LoraFiles:
    """Each is read at the start, to refuse one that does not fit. Only one contender's are held at a time."""

    def __init__(self, contenders: Sequence[Contender]) -> None:
        self._held: dict[Path, dict[str, Adapter]] = {}
        self._text_versions: dict[Path, int] = {}  # When each was written, of those that adapt a text encoder.
        for each in contenders:
            self._read(each)

    def of(self, contender: Contender) -> Loras:
        with only_to():  # What there is to say of the files has been said.
            self._read(contender)
        return [(self._held[file], strength) for file, strength in contender.loras]

    def text_key(self, contender: Contender) -> Hashable:
        """Contenders with the same one encode a prompt alike."""
        versions, family = self._text_versions, contender.family
        loras = ((file, versions[file], strength) for file, strength in contender.loras if file in versions)
        return text_files(family), family.clip_skip, family.max_token_length, *loras

    def _read(self, contender: Contender) -> None:
        family, files = contender.family, dict(contender.loras)
        self._held = {file: adapters for file, adapters in self._held.items() if file in files}
        for file in (file for file in files if file not in self._held):
            check_stop()
            written, networks = file.stat().st_mtime_ns, family.text.meta_models() | {DENOISER: family.meta_denoiser()}
            self._held[file] = read_lora(file, networks, family.lora_keys)
            if any(adapter for role, adapter in self._held[file].items() if role != DENOISER):
                self._text_versions[file] = written


@dataclass
class Denoising:
    """`states` has each image's latents, on the CPU, and its generator. Each image is a batch of its own."""

    networks: Networks
    loras: LoraFiles
    references: Mapping[Contender, Given]
    states: dict[Shot, tuple[torch.Tensor, torch.Generator]]

    def run(self, passes: Sequence[DenoisingPass]) -> None:
        earlier, self.networks.encoded = self.networks.encoded, {}
        for current in passes:
            turns: dict[Contender, list[Shot]] = {each: [] for each in self.references}
            for shot in self.states:
                turns[shot.contender].append(shot)
            with stage("Encoding the prompt"):
                for contender, shots in turns.items():
                    self._encode(current, current.refiner or contender, shots, earlier)
            self._denoiser(current, current.refiner or next(iter(turns)))  # Before the bar begins to time the steps.
            with progress_bar("Sampling", len(self.states) * len(current.request.schedule.steps)) as bar:
                for contender, shots in turns.items():
                    self._denoise(current, current.refiner or contender, shots, bar)

    def _encode(
        self, current: DenoisingPass, contender: Contender, shots: list[Shot], earlier: dict[Hashable, Conditioning]
    ) -> None:
        family, encoded = contender.family, self.networks.encoded

        @cache
        def encoder() -> JoinedEncoder:
            joined = self.networks.text_encoder(family, current.owner)
            networks = {folder: each.network for folder, each in joined.encoders.items()}
            hooks.enter_context(adapted(family, networks, self.loras.of(contender)))
            return joined

        def encode(shot: Shot, text: str) -> Conditioning:
            check_stop()
            if (key := self._key(contender, shot, text)) not in encoded:
                prompt = Illustrated(text, shown) if (shown := self.references[shot.contender].shown) else text
                encoded[key] = earlier.get(key) or {name: t[0].cpu() for name, t in encoder().encode([prompt]).items()}
            return encoded[key]

        with ExitStack() as hooks:
            for shot in shots:
                encode_prompts(family, current.request, shot.settings, partial(encode, shot))

    def _key(self, contender: Contender, shot: Shot, text: str) -> Hashable:
        return self.loras.text_key(contender), text, *map(pixel_digest, self.references[shot.contender].shown)

    def _encoded(self, contender: Contender, shot: Shot, text: str) -> Conditioning:
        return self.networks.encoded[self._key(contender, shot, text)]

    def _denoiser(self, current: DenoisingPass, contender: Contender) -> Denoiser:
        references = max(sum(each.numel() for each in given.latents) for given in self.references.values())
        values = (math.prod(current.request.shape) + references) * (1 + current.request.uses_negative)
        return self.networks.denoiser(contender.family, current.owner, values)

    def _denoise(self, current: DenoisingPass, contender: Contender, shots: list[Shot], bar: ProgressCounter) -> None:
        family, request = contender.family, current.request
        denoiser, total = self._denoiser(current, contender), len(self.states)
        with adapted(family, {DENOISER: denoiser.network}, self.loras.of(contender)):
            for shot in shots:
                texts = encode_prompts(family, request, shot.settings, partial(self._encoded, contender, shot))
                prompt, negative = (with_references(each, self.references[shot.contender].latents) for each in texts)
                detail = f"image {bar.done // len(request.schedule.steps) + 1} of {total}" * (total > 1)
                for latents in generate(family, denoiser, request, prompt, negative, self.states[shot]):
                    self.states[shot] = latents.cpu(), self.states[shot][1]  # This waits, so the bar tells the truth.
                    bar.advance(detail=detail)
