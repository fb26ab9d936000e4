"""Images from the model as it trains: the same prompts and seeds each time, and step 0 for the base model."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from latentsmith.compute.devices import Placement, release_memory
from latentsmith.data.buckets import Buckets
from latentsmith.data.caption_transforms import PLACEHOLDER
from latentsmith.encoders.base import Conditioning, Prompt
from latentsmith.errors import explain_os_errors
from latentsmith.events.jobs import emit, note
from latentsmith.events.types import PreviewEvent
from latentsmith.families.base import Denoiser, Family, with_references
from latentsmith.files import unsealed
from latentsmith.files.ownership import FileOutput, leaving_alone
from latentsmith.files.run_folder import PREVIEW_NAME, RunFolder
from latentsmith.precompute.captions import Captions
from latentsmith.precompute.job import CacheJob
from latentsmith.precompute.manifest import Caption, ManifestRow
from latentsmith.sampling.generation import decode, generate
from latentsmith.sampling.images import save_image
from latentsmith.sampling.references import References
from latentsmith.sampling.request import Request, make_request
from latentsmith.store.entries import DamagedEntryError
from latentsmith.training.config.settings import DataSettings, MemorySettings, PreviewPrompt, PreviewSettings
from latentsmith.training.distributed import DistributedContext
from latentsmith.training.preview_model import PreviewModel
from latentsmith.training.training_adapter import FrozenLora

DEFAULT_PREVIEWS = 2
PREVIEW = FileOutput("preview", "", "preview")


class Preview(NamedTuple):
    prompt: Caption
    negative: Caption
    references: list[torch.Tensor]
    request: Request
    reference_images: Sequence[Image.Image] = ()  # For the report, if they came from the settings.
    sample: tuple[int, str] | None = None  # The subset and name of the row that it was made from.


def both_sides(family: Family, captions: Captions, prompt: Caption, negative: Caption) -> list[Conditioning]:
    """The conditioning of each. Some models are guided against zeros where there is no negative prompt."""
    sides = list(map(captions.conditioning, (prompt, negative)))
    if family.defaults.zero_negative and not negative.text:
        sides[1] = {name: torch.zeros_like(tensor) for name, tensor in sides[1].items()}
    return sides


class PreviewRequests:
    """The previews that the settings ask for, checked before anything is encoded. Any `other` model draws them."""

    def __init__(
        self, family: Family, settings: PreviewSettings, data: DataSettings, seed: int, other: Family | None = None
    ) -> None:
        self._family, self._settings, self._dataset, self._seed = family, settings, data.all_datasets[0], seed
        self._drawing = other or family
        trigger = next(iter(data.triggers), PLACEHOLDER)
        tables = [*(PreviewPrompt(prompt=prompt) for prompt in settings.preview_prompt or ()), *settings.previews]
        self._tables = [
            table.model_copy(update={"prompt": table.prompt.replace(PLACEHOLDER, trigger)}) for table in tables
        ]
        self._shared = References.read(family, settings.preview_reference or ())
        self._references = [
            self._shared if t.references is None else References.read(family, t.references) for t in tables
        ]
        self._requests = list(map(self._request, range(len(tables)), tables, (each.size for each in self._references)))
        self.prompts = [text for table in self._tables for text in (table.prompt, table.negative or "")]
        family.text.point_out_cut("preview prompt", self.prompts)

    def _request(
        self, index: int, table: PreviewPrompt, shape: tuple[int, int] | None, largest: float = math.inf
    ) -> Request:
        """By default it has the first dataset's largest resolution, and the shape of its first reference."""
        family, settings = self._drawing, self._settings
        side = int(min(max(self._dataset.resolution or [family.defaults.resolution]), largest))
        size = table.size or (Buckets(side, family.size_multiple).crop(*shape).size if shape else side)
        steps = table.steps or min(settings.preview_steps, family.defaults.steps)
        return make_request(
            family, self._seed + index if table.seed is None else table.seed, size, steps, table.guidance
        )

    def _from_rows(self, rows: Sequence[ManifestRow]) -> Iterator[tuple[ManifestRow, Request]]:
        """Nobody asked for these, so they are small, and take little of the run's time."""
        distinct = {(row.captions[0].text, *(e.key for e in row.views[0].references)): row for row in rows}
        for index, row in enumerate([] if self._tables else list(distinct.values())[:DEFAULT_PREVIEWS]):
            shape = self._shared.size or ((row.width, row.height) if row.views[0].references else None)
            # An edit must match its reference.
            largest = math.inf if shape else self._family.defaults.preview_resolution
            yield row, self._request(index, PreviewPrompt(prompt=""), shape, largest)

    def sizes(self, rows: Sequence[ManifestRow]) -> list[tuple[int, int]]:
        """Of the previews that `resolve` would give. Nothing is read or loaded."""
        return [request.size for request in (*self._requests, *(request for _, request in self._from_rows(rows)))]

    def resolve(self, job: CacheJob, placement: Placement, rows: Sequence[ManifestRow]) -> list[Preview]:
        """With none asked for, some of `rows` are previewed, with their own references."""
        matches = self._dataset.match_target_size or self._family.scales_references

        def encode(references: References, request: Request) -> list[torch.Tensor]:
            return references.encode(job.images.autoencoder, placement, request.size if matches else None)

        def sides(prompt: str, negative: str, references: References, request: Request) -> list[Prompt]:
            return [references.prompt(text, request.size if matches else None) for text in (prompt, negative)]

        tables = zip(self._tables, self._references, self._requests, strict=True)
        chosen = list(self._from_rows(rows))
        asked = [(table.prompt, table.negative or "", references, request) for table, references, request in tables]
        asked += [(row.captions[0].text, "", self._shared, request) for row, request in chosen if self._shared.images]
        job.encode_illustrated(chain.from_iterable(sides(*each) for each in asked))
        previews, samples = [], [(row.subset, row.name) for row, _ in chosen]
        for number, (text, against, references, request) in enumerate(asked):
            prompt, negative = map(job.prompt, sides(text, against, references, request))
            latents, sample = encode(references, request), samples[number] if samples else None
            previews.append(Preview(prompt, negative, latents, request, references.images, sample))
        for row, request in () if self._shared.images else chosen:
            own = [job.latents.namespace.read(entry)["mean"] for entry in row.views[0].references]
            prompt, negative = map(row.views[0].caption, (row.captions[0], job.caption("")))
            previews.append(Preview(prompt, negative, own, request, (), (row.subset, row.name)))
        return previews


def _previews_in(folder: Path) -> dict[Path, int]:
    """With their steps. A file of any other name is the user's."""
    return {path: int(m[1]) for path in folder.glob("*.png") if (m := re.fullmatch(PREVIEW_NAME, path.name))}


def previewed_steps(folder: Path) -> list[int]:
    return sorted(set(_previews_in(folder).values()))


def forget_previews_after(folder: Path, resumed_step: int | None) -> None:
    """Unsealed previews have no mark at all, so they count as ours only beside an unsealed report."""
    with explain_os_errors(f"write to {folder}"):
        folder.mkdir(exist_ok=True)
        report = RunFolder(folder.parent).report
        is_unsealed_run = report.is_file() and unsealed.holds(unsealed.is_page, report)
        output = replace(PREVIEW, is_unsealed=lambda path: is_unsealed_run and not unsealed.png_text(path))
        for path, step in _previews_in(folder).items():
            if resumed_step is None or step > resumed_step:
                with leaving_alone():
                    output.discard(path)


@dataclass
class Previews:
    """The VAE's decoder is held only while it decodes. Under FSDP, every process takes part."""

    folder: Path
    previews: Sequence[Preview]
    every: int
    denoiser: Denoiser
    captions: Captions
    family: Family
    placement: Placement
    memory: MemorySettings
    dist: DistributedContext
    frozen: FrozenLora
    other: PreviewModel | None = None

    @property
    def prompts(self) -> list[str]:
        return [each.prompt.text for each in self.previews]

    def paths(self, step: int) -> list[Path]:
        return [self.folder / f"step-{step:06d}-{index}.png" for index in range(len(self.previews))]

    def render(self, step: int, should_stop: Callable[[], object]) -> None:
        if self.dist.on_main(lambda: all(path.exists() for path in self.paths(step))):
            return
        release_memory()  # What the steps freed would otherwise add to the decoder's peak.
        results = None
        if self.memory.parallel == "fsdp":  # A failure here must end the run: the others wait for this one's slices.
            results = self._generate(lambda: any(self.dist.gather(should_stop())))
        try:
            if self.dist.is_main:
                results = self._generate(should_stop) if results is None else results
                if self.other:  # Its networks refer to themselves, so only a collection frees them for the decoder.
                    release_memory()
                self._write(step, results)
        except DamagedEntryError:
            raise
        except Exception as error:  # For want of memory, or anything else. It costs only itself.
            note(f"The preview at step {step} failed, and training goes on: {error}")
        else:
            if results:
                references = [len(each.references) for each in self.previews]
                emit(PreviewEvent(step, list(map(str, self.paths(step))), self.prompts, references))
        release_memory()

    def _generate(self, should_stop: Callable[[], object]) -> list[torch.Tensor]:
        if self.other:
            with self.other.loaded(self.placement) as denoiser:
                return self._draw(self.other.family, denoiser, should_stop)
        with self.frozen.off():
            return self._draw(self.family, self.denoiser, should_stop)

    def _draw(self, family: Family, denoiser: Denoiser, should_stop: Callable[[], object]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        for index, preview in enumerate(self.previews):
            sides = both_sides(self.family, self.captions, preview.prompt, preview.negative)
            prompt, negative = (with_references(side, preview.references) for side in sides)
            for latents in generate(family, denoiser, preview.request, prompt, negative):
                if should_stop():
                    return []
                results[index:] = [latents]
        return results

    def decode(self, latents: Sequence[torch.Tensor], tile: int | None) -> list[Image.Image]:
        placed = [each.to(self.placement.device) for each in latents]
        return decode(self.family.autoencoder.tiled(tile), self.placement, placed) if placed else []

    def _write(self, step: int, results: list[torch.Tensor]) -> None:
        for path, image in zip(self.paths(step), self.decode(results, self.memory.vae_tile), strict=False):
            if not os.path.lexists(path):  # What is there is this step's already, or is the user's.
                save_image(image, path, PREVIEW)
