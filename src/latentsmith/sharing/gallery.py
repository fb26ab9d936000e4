"""Which of a run's previews may be published. One that could show a training image is not."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from latentsmith.errors import explain_os_errors
from latentsmith.events.jobs import note
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_scores import read_scores
from latentsmith.lora.metadata import last_part
from latentsmith.sampling.references import was_trained_on_references
from latentsmith.training.previews import PREVIEW

MAX_PREVIEWS = 16


class GalleryImage(NamedTuple):
    name: str  # In the repository.
    prompt: str
    png: bytes
    drawn_by: str = ""  # The run's preview model, if it has one.


def gather_previews(run: RunFolder, step: int) -> list[GalleryImage]:
    """Those that the run drew at that step, and that nobody has changed or replaced."""
    prompts, had_references = _drawn(run, step)
    if reason := _objection(run, step, had_references):
        note(f"No previews are uploaded, since {reason}.")
        return []
    if not prompts:
        note(f"The run recorded no previews of step {step}, so the card has no images.")
    elif len(prompts) > MAX_PREVIEWS:
        note(f"Only the first {MAX_PREVIEWS} of {len(prompts)} previews are uploaded.")
    images, other = [], last_part(str((run.read_config() or {}).get("preview_model", "")))
    for index, prompt in enumerate(prompts[:MAX_PREVIEWS]):
        path = run.previews / f"step-{step:06d}-{index}.png"
        if path.is_file() and path.stat().st_size and not PREVIEW.objection(path):
            images.append(GalleryImage(f"previews/{path.name}", prompt, _only_pixels(path), other))
        else:
            note(f"{path} is not uploaded, since it is missing, or is not as the run drew it.")
    return images


def _objection(run: RunFolder, step: int, had_references: bool) -> str | None:
    config = run.read_config() or {}
    if (
        had_references
        or config.get("preview_reference")
        or any(e.get("references") for e in config.get("previews", ()))
    ):
        return "they were drawn from reference images, and may repeat them"
    if (is_edit := was_trained_on_references(run)) is None:
        return f"{run.manifest} cannot be read, to tell whether they are edits of the dataset's images"
    if is_edit:
        return "an edit's previews may repeat the dataset's reference images"
    if any(each["step"] == step and each["copies"] for each in read_scores(run)["checkpoints"]):
        return f"--score found near-copies of training images at step {step}"
    return None


def _drawn(run: RunFolder, step: int) -> tuple[list[str], bool]:
    """The prompts of a step's last previews, and whether any had references. A resumed run may have changed both."""
    prompts, had_references = list[str](), False
    with explain_os_errors(f"read {run.events}"), suppress(FileNotFoundError), run.events.open("rb") as lines:
        for line in (each for each in lines if b'"preview"' in each):
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                if ((event := json.loads(line))["kind"], event["step"]) == ("preview", step):
                    prompts = list(map(str, event["prompts"]))
                    had_references |= any(event.get("references", ()))
    return prompts, had_references


def _only_pixels(path: Path) -> bytes:
    with explain_os_errors(f"read {path}"), Image.open(path) as image:
        mode = "RGBA" if image.mode == "RGBA" else "RGB"
        Image.frombytes(mode, image.size, image.convert(mode).tobytes()).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
