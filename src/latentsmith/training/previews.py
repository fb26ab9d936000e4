"""Pictures from the model as it trains: the same prompts and seeds each time, and step 0 for the base model."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from latentsmith.families.base import Denoiser, Family
from latentsmith.precompute.job import CacheJob
from latentsmith.runtime.devices import Placement, release_memory
from latentsmith.runtime.files import atomic
from latentsmith.runtime.progress import note
from latentsmith.sampling.generate import decode, generate
from latentsmith.sampling.request import make_request
from latentsmith.store.entries import DamagedEntryError
from latentsmith.training.settings import TrainSettings


class Previews:
    """Prompts come from the store, so no text encoder is loaded. The VAE's decoder is held only while it decodes."""

    def __init__(
        self, folder: Path, prompts: Sequence[str], job: CacheJob, placement: Placement, settings: TrainSettings
    ) -> None:
        self.folder, self.prompts = folder, list(prompts)
        self._family: Family = job.family
        self._placement = placement
        self._captions, self._entries = job.caption_reader(), {text: job.prompt(text) for text in ("", *prompts)}
        steps = min(settings.preview_steps, self._family.spec.steps)
        self._request = make_request(self._family, settings.seed, (settings.resolution or [0])[0], steps)

    def paths(self, step: int) -> list[Path]:
        return [self.folder / f"step-{step:06d}-{index}.png" for index in range(len(self.prompts))]

    def steps(self) -> list[int]:
        return sorted({int(m[1]) for path in self.folder.glob("*.png") if (m := re.match(r"step-(\d+)-", path.name))})

    def forget_after(self, resumed_step: int | None) -> None:
        self.folder.mkdir(exist_ok=True)
        for step in self.steps():
            if resumed_step is None or step > resumed_step:
                for path in self.folder.glob(f"step-{step:06d}-*.png"):
                    path.unlink()

    def draw(self, denoiser: Denoiser, step: int, should_stop: Callable[[], bool]) -> None:
        """A preview that fails, for want of memory or anything else, costs only itself."""
        if all(path.exists() for path in self.paths(step)):
            return
        try:
            self._draw(denoiser, step, should_stop)
        except DamagedEntryError:
            raise
        except Exception as error:
            note(f"The preview at step {step} failed, and training goes on: {error}")
        release_memory()

    def _draw(self, denoiser: Denoiser, step: int, should_stop: Callable[[], bool]) -> None:
        negative = self._captions.read(self._entries[""])
        results: list[torch.Tensor] = []
        for index, prompt in enumerate(self.prompts):
            request = replace(self._request, seed=self._request.seed + index)
            for latents in generate(
                self._family, denoiser, request, self._captions.read(self._entries[prompt]), negative
            ):
                if should_stop():
                    return
                results[index:] = [latents]
        for path, image in zip(self.paths(step), decode(self._family, self._placement, results), strict=True):
            with atomic(path) as scratch:
                image.save(scratch, "PNG")
