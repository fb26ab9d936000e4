"""`caption`: a caption file for each image that lacks one."""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image
from xxhash import xxh3_128_hexdigest

from latentsmith.captioning.network import TRY_SMALLER, Answer, Captioner, default_model
from latentsmith.captioning.plan import CaptionPlan, CaptionTask, plan_captions
from latentsmith.captioning.settings import CaptionSettings
from latentsmith.captioning.styles import CaptionPrompt, caption_prompt
from latentsmith.compute import devices
from latentsmith.compute.threads import map_ahead
from latentsmith.data import images
from latentsmith.data.files import UnusableError
from latentsmith.data.records import Skipped
from latentsmith.errors import explain_os_errors
from latentsmith.events.jobs import note, progress_bar, stage
from latentsmith.files.atomic import write_atomically, writing
from latentsmith.files.paths import absolute, cache_home
from latentsmith.settings import command

MAX_ASPECT = 100  # Qwen's processor raises at 200:1, which would lose the whole batch.
Decoded = tuple[CaptionTask, Image.Image]


@command(CaptionSettings, "source")
def caption(settings: CaptionSettings) -> dict[str, Any]:
    """Write a caption beside each image that lacks one. The result has the new `captions`, by their images' names."""
    return write_captions(settings, {})


def write_captions(settings: CaptionSettings, written: dict[Path, bytes]) -> dict[str, Any]:
    """The files that it made are added to `written`, even if it is stopped or fails."""
    prompt = caption_prompt(settings)
    with stage("Looking for images"):
        plan = plan_captions(settings)
    job = CaptionJob(settings, prompt, plan)
    try:
        job.run()
    finally:
        written |= {t.target: f"{job.captions[t.name]}\n".encode() for t in plan.tasks if t.name in job.captions}
        devices.release_memory()
    if not (job.captions or plan.kept):
        raise plan.dataset.nothing_usable(plan.skipped)
    notes = plan.remarks.sentences()
    for line in (*(f"Skipped {each.name}: {each.reason}" for each in plan.skipped), *notes):
        note(line)
    skipped = [{"name": each.name, "reason": each.reason} for each in plan.skipped]
    counts = {"written": len(job.captions), "kept": plan.kept, "skipped": skipped, "notes": notes}
    return {"model": job.model, "style": prompt.style, **counts, "captions": job.captions}


class CaptionJournal:
    """The captions that an unfinished --overwrite has replaced, which its files cannot tell from the old ones."""

    def __init__(self, settings: CaptionSettings) -> None:
        job = settings.model_dump(exclude={"batch_size"}) | {"source": absolute(settings.source)}
        name = xxh3_128_hexdigest(json.dumps(job).encode())
        self._path = cache_home() / "captioning" / name if settings.overwrite else None
        self._done = set(self._path.read_text().split()) if self._path and os.path.isfile(self._path) else set()

    def has(self, target: Path) -> bool:
        return xxh3_128_hexdigest(bytes(target)) in self._done and target.exists()

    def add(self, target: Path) -> None:
        if self._path:
            with explain_os_errors(f"write {self._path}"):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a") as stream:
                    stream.write(f"\n{xxh3_128_hexdigest(bytes(target))}")

    def finish(self) -> None:
        if self._path and os.path.isfile(self._path):
            self._path.unlink(missing_ok=True)


class CaptionJob:
    """It adds to the plan's counts. `model` stays None if no image needed one."""

    def __init__(self, settings: CaptionSettings, prompt: CaptionPrompt, plan: CaptionPlan) -> None:
        self._settings, self._prompt, self._plan, self._journal = settings, prompt, plan, CaptionJournal(settings)
        self._batch_size = 0
        self.model: str | None = None
        self.captions: dict[str, str] = {}

    def run(self) -> None:
        tasks = [task for task in self._plan.tasks if not self._journal.has(task.target)]
        if earlier := len(self._plan.tasks) - len(tasks):
            note(f"Going on from the {earlier} caption(s) that this command replaced before it was stopped.")
            self._plan.kept += earlier
        if tasks:
            self._caption(tasks)
        self._journal.finish()

    def _caption(self, tasks: list[CaptionTask]) -> None:
        settings, skipped_before = self._settings, len(self._plan.skipped)
        devices.check_devices(settings.device)
        placement = devices.choose_placement(settings.device, settings.dtype, devices.DTYPES["bfloat16"])
        is_cpu = placement.device.type == "cpu"
        max_size = settings.max_size or (512 if is_cpu else 1024)
        self._batch_size = settings.batch_size or (4 if is_cpu else 8)
        with closing(map_ahead(partial(_decode, max_size), tasks)) as decoded:
            usable = self._usable(decoded)
            if not (first := list(islice(usable, 1))):
                return
            devices.start_on(placement)
            self.model = settings.model or default_model(placement)
            note(f"Captioning {len(tasks)} image(s) with {self.model}.")
            with stage("Loading the model"):
                captioner = Captioner(self.model, placement, max_size)
            waiting, kept_before = chain(first, usable), self._plan.kept
            with progress_bar("Captioning", len(tasks)) as progress:
                while batch := list(islice(waiting, self._batch_size)):
                    for task, answer in self._answers(captioner, batch):
                        self._write(task, self._prompt.caption(*answer))
                    others = len(self._plan.skipped) - skipped_before + self._plan.kept - kept_before
                    progress.advance(len(self.captions) + others - progress.done)

    def _usable(self, decoded: Iterator[Decoded | Skipped]) -> Iterator[Decoded]:
        for each in decoded:
            if isinstance(each, Skipped):
                self._plan.skipped.append(each)
            else:
                yield each

    def _answers(self, captioner: Captioner, batch: list[Decoded]) -> Iterator[tuple[CaptionTask, Answer]]:
        prompt = self._prompt
        while batch:
            tasks, pictures = zip(*batch[: self._batch_size], strict=True)
            with devices.explain_out_of_memory(f"captioning {tasks[0].name}", f"{TRY_SMALLER} Or lower --max-size."):
                try:
                    answers = captioner.answer(pictures, prompt.instruction, prompt.opening, prompt.max_tokens)
                except (RuntimeError, MemoryError) as error:
                    if len(tasks) == 1 or not devices.is_out_of_memory(error):
                        raise
                    answers = []
            if answers:
                yield from zip(tasks, answers, strict=True)
                batch = batch[len(tasks) :]
            else:  # Only now has the error let go of the tensors.
                devices.release_memory()
                self._batch_size = len(tasks) // 2
                note(f"Out of memory with {len(tasks)} images at once. Going on with {self._batch_size}.")

    def _write(self, task: CaptionTask, text: str) -> None:
        if not text:
            self._plan.skipped.append(Skipped(task.name, "got no caption from the model; try another --model"))
            return
        with writing(task.target):
            if os.path.lexists(task.target) and not self._settings.overwrite:  # It was written meanwhile.
                self._plan.keep(task.name)
                return
            write_atomically(task.target, text + "\n")
        self._journal.add(task.target)
        self.captions[task.name] = text


def _decode(max_size: int, task: CaptionTask) -> Decoded | Skipped:
    try:
        image = images.decode(task.image.read(images.MAX_BYTES), at_least=(max_size, max_size))
    except UnusableError as error:
        return Skipped(task.name, str(error))
    if max(image.size) > MAX_ASPECT * min(image.size):
        return Skipped(task.name, f"is {image.width}x{image.height}, longer than the limit of {MAX_ASPECT}:1")
    image.thumbnail((max_size, max_size), Image.Resampling.LANCZOS)
    return task, image
