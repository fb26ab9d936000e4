"""The templates. Whatever is put into one is escaped, and no Hub token leaves in a page or a message."""

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from huggingface_hub import constants
from rich.filesize import decimal

from latentsmith import __version__
from latentsmith.files.run_choice import SCORES
from latentsmith.files.text import well_formed
from latentsmith.redaction import REDACTED
from latentsmith.ui.logs import modified

HUB_TOKEN = r"hf_(?:(?:oauth|jwt)_[A-Za-z0-9._-]{30,}|[A-Za-z0-9]{30,})"  # Not hf_20260131_cat.png.


def link(path: str, /, **query: Any) -> str:
    """Without what is blank. A list is a name that is repeated."""
    given = {name: value if isinstance(value, list) else str(value) for name, value in query.items() if value}
    return f"{path}?{urlencode(given, doseq=True, safe='/@', errors='replace')}".removesuffix("?")


def image_link(path: Path, side: int = 0, **query: Any) -> str:
    """It changes with the file, so a browser may keep what it gets."""
    return link("/image", file=as_sent(path), side=side, at=modified(path), **query)


def as_sent(path: Path) -> str:
    """A name need not be UTF-8, so each of its bytes goes as a character."""
    return os.fsencode(path).decode("latin-1")


def hub_tokens() -> list[str]:
    """Those that a job could use. The library's own `get_token` may go online."""
    found = [os.environ.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")]
    with suppress(OSError, ValueError):
        found.append(Path(constants.HF_TOKEN_PATH).read_text())
    return [token.strip() for token in found if token.strip()]


def without_tokens(text: str) -> str:
    known = (re.escape(token) for token in hub_tokens() if len(token) >= 8)
    return re.sub("|".join([*known, HUB_TOKEN]), REDACTED, well_formed(text))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours // 24} days" if hours >= 72 else f"{hours} h {minutes} min" if hours else f"{minutes} min"


def ago(moment: float) -> str:
    return "just now" if (seconds := time.time() - moment) < 90 else f"{duration(seconds)} ago"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def render(name: str, /, **facts: Any) -> str:
    return without_tokens(_templates().get_template(name).render(facts))


@cache
def _templates() -> jinja2.Environment:
    folders = [jinja2.PackageLoader("latentsmith.ui"), jinja2.PackageLoader("latentsmith.reports", "")]
    pages = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    pages.filters |= {"number": "{:,}".format, "bytes": decimal, "duration": duration, "ago": ago, "counted": counted}
    pages.globals |= {"link": link, "image_link": image_link, "as_sent": as_sent, "now": time.time}
    pages.globals |= {"SCORES": SCORES, "version": __version__}
    return pages
