"""Keeping a run's earlier previews true: each number in their names stands for one prompt, drawn in one way."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from latentsmith.data.caption_transforms import PLACEHOLDER
from latentsmith.errors import explain_os_errors
from latentsmith.events.jobs import note
from latentsmith.files.atomic import atomic, rename
from latentsmith.files.ownership import free_name
from latentsmith.files.run_folder import PREVIEW_NAME, RunFolder
from latentsmith.training.config.settings import PreviewPrompt, TrainSettings


def _previews(run: RunFolder, last_step: int) -> dict[Path, int]:
    """With their numbers."""
    found = ((path, re.fullmatch(PREVIEW_NAME, path.name)) for path in sorted(run.previews.glob("*.png")))
    return {path: int(match[2]) for path, match in found if match and int(match[1]) <= last_step}


def copy_previews(old: RunFolder, new: RunFolder, last_step: int) -> None:
    for path in _previews(old, last_step):
        if not os.path.lexists(target := new.previews / path.name):
            with atomic(target) as scratch:
                shutil.copyfile(path, scratch)


def set_aside_changed(run: RunFolder, before: TrainSettings, now: TrainSettings, step: int, is_same_data: bool) -> None:
    """Move those that `now` would draw otherwise to a folder, lest they be shown under another's prompt."""
    previews = _previews(run, step)
    changed = {number for number in set(previews.values()) if not _is_same(before, now, number, is_same_data)}
    if not changed:
        return
    folder = run.previews / f"until-step-{step:06d}"
    with explain_os_errors(f"write {folder}"):
        folder.mkdir(exist_ok=True)
        for path in (path for path, number in previews.items() if number in changed):
            rename(path, free_name(target, "later") if os.path.lexists(target := folder / path.name) else target)
    note(f"The previews have changed, so the earlier images of those that differ are now in {folder}.")


def _is_same(before: TrainSettings, now: TrainSettings, number: int, is_same_data: bool) -> bool:
    (old, old_references), (new, new_references) = _asked(before, number), _asked(now, number)
    have_moved = len(old_references) == len(new_references) and not any(map(os.path.exists, old_references))
    is_own_caption = not (now.preview_prompt or now.previews)
    return old == new and (old_references == new_references or have_moved) and (is_same_data or not is_own_caption)


def _asked(settings: TrainSettings, number: int) -> tuple[list[Any], list[str]]:
    """All that decides a preview but the weights and the dataset, and apart from that its references' paths."""
    tables = [*(PreviewPrompt(prompt=prompt) for prompt in settings.preview_prompt or ()), *settings.previews]
    shared = [settings.preview_model, settings.preview_steps, settings.seed, settings.all_datasets[0].resolution]
    if number >= len(tables):
        return [*shared, bool(tables), settings.holdout], settings.preview_reference or []
    table = tables[number]
    prompt = table.prompt.replace(PLACEHOLDER, next(iter(settings.triggers), PLACEHOLDER))
    references = settings.preview_reference if table.references is None else table.references
    return [*shared, prompt, table.model_dump(exclude={"prompt", "references"})], references or []
