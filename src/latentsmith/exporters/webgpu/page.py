"""What an export's page says of its model: a title, trigger words and example prompts."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentsmith.data.caption_transforms import PLACEHOLDER
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.exporters.webgpu.manifest import SITE
from latentsmith.files.text import well_formed
from latentsmith.redaction import shareable

if TYPE_CHECKING:
    from latentsmith.exporters.common.source import Source

INDEX = "index.html"
MAX_TITLE, MAX_TRIGGER, MAX_EXAMPLE, MAX_EXAMPLES = 100, 200, 2000, 12
# Names of run folders and LoRA files that say nothing of the model.
NAMELESS = (
    r"(?i)(runs?|out(put)?s?|results?|train(ing)?|test|tmp|loras?|models?|last|final"
    r"|adapter_model|pytorch_lora_weights)?([-_. ]*(step)?\d+){0,3}"
)


def is_page_file(name: str) -> bool:
    """These are the user's to edit. No check runs them."""
    return name in (INDEX, "page.js", "page.css", "offline.js") or name.startswith("page/")


def page_fields(
    source: "Source", title: str | None = None, trigger: str | None = None, examples: Sequence[str] = ()
) -> dict[str, Any]:
    """For the manifest. What is given takes the place of what the runs and LoRAs say, and may be empty."""
    if title is not None and not 0 < len(title.strip()) <= MAX_TITLE:
        raise LatentsmithError(f"--title takes 1 to {MAX_TITLE} characters, not {len(title.strip())}.")
    if len(trigger or "") > MAX_TRIGGER:
        raise LatentsmithError(f"--trigger takes at most {MAX_TRIGGER} characters.")
    if len(examples) > MAX_EXAMPLES or any(len(each) > MAX_EXAMPLE for each in examples):
        raise LatentsmithError(f"Give at most {MAX_EXAMPLES} of --example, of at most {MAX_EXAMPLE} characters each.")
    triggers = _lines(source.triggers if trigger is None else [trigger], MAX_TRIGGER)
    if not triggers and any(PLACEHOLDER in each for each in examples):
        raise LatentsmithError(f"An --example has {PLACEHOLDER}, and no run or LoRA names a trigger. Give --trigger.")
    prompts = _lines([each.replace(PLACEHOLDER, ", ".join(triggers)) for each in examples] or source.examples)
    if prompts and not examples:
        note(
            f"The page shows {min(len(prompts), MAX_EXAMPLES)} of the run's preview prompts as examples. "
            'Give --example for others, or --example "" for none.'
        )
    [name] = _lines([title or default_title(source)], MAX_TITLE) or [source.base.name]
    return {"name": name, "triggers": triggers, "examples": prompts[:MAX_EXAMPLES]}


def default_title(source: "Source") -> str:
    """The names of its runs and LoRA files. If those say nothing, its triggers, or else the model's name."""
    names = [run.path.name for run in source.runs]
    names += [each.path.stem for each in source.loras if not any(each.path.is_relative_to(r.path) for r in source.runs)]
    telling = [name for name in names if not re.fullmatch(NAMELESS, name)]
    return " + ".join(telling or source.triggers) or str(source.description["base"])


def index_html(title: str) -> bytes:
    """The title is in the file itself, for previews of links and for a visitor whose scripts fail."""
    return (SITE / INDEX).read_bytes().replace(b"{title}", html.escape(title).encode(errors="backslashreplace"))


def write_index(folder: Path, title: str) -> None:
    (folder / INDEX).write_bytes(index_html(title))


def _lines(texts: Sequence[str], length: int = MAX_EXAMPLE) -> list[str]:
    lines = (" ".join(shareable(well_formed(text)).split())[:length] for text in texts)
    return list(dict.fromkeys(filter(None, lines)))
