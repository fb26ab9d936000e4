"""The head of a run's report: whether it is training, and if not, why."""

import base64
import hashlib
import re
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from latentsmith.compute.devices import is_out_of_memory
from latentsmith.errors import NO_ROOM, DivergedError, LatentsmithError, explain_os_errors
from latentsmith.files import seals
from latentsmith.files.run_folder import SILENT_SECONDS
from latentsmith.reports.pages import RUN_PAGE, template

REFRESH_SECONDS = 30
STATUS = re.compile(rb"<!--status-->.*?<!--/status-->", re.DOTALL)
STATUS_BYTES = 2400  # It is padded to this, so that another fits in its place.
SAME_COMMAND = "The same command goes on from the last checkpoint."


class Ending(NamedTuple):
    """`why` is empty for a run that has finished."""

    why: str = ""
    message: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Ending":
        causes = [error]
        while (cause := causes[-1].__cause__) and cause not in causes:
            causes.append(cause)
        said = str(error) if isinstance(error, LatentsmithError) else f"{type(error).__name__}: {error}".rstrip(": ")
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return cls("interrupted", f"It was asked to stop, as by Ctrl-C or a scheduler. {SAME_COMMAND}")
        if isinstance(error, DivergedError):
            return cls("diverged", said)
        if any(map(is_out_of_memory, causes)):
            return cls("out of memory", f"The same command plans for the memory that is free by then. {said}")
        if "Make room" in said or any(isinstance(each, OSError) and each.errno in NO_ROOM for each in causes):
            return cls("disk full", said)
        return cls("failed", said)


def watcher() -> tuple[Markup, str]:
    """The script of a page that is still being written, and the digest by which the page allows it and no other."""
    script = resources.files("latentsmith.reports").joinpath("watcher.js").read_text("utf-8")
    return Markup(script), "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def render_status(**facts: object) -> Markup:
    shown = template("status.html").render(
        script=watcher()[0], refresh=REFRESH_SECONDS, silent=SILENT_SECONDS, same_command=SAME_COMMAND, **facts
    )
    padding = " " * (STATUS_BYTES - len(shown.encode(errors="backslashreplace")))
    return Markup(f"<!--status-->{shown}{padding}<!--/status-->")


def overwrite_status(path: Path, status: str) -> None:
    """In place, which needs no room on the disk. The rest of the page stays as it was last written."""
    RUN_PAGE.check(path)
    with explain_os_errors(f"write {path}"):
        page, new = path.read_bytes(), status.encode(errors="backslashreplace")
        if (seal := seals.find_seal(path)) and (old := STATUS.search(page)) and len(new) == len(old[0]):
            with path.open("rb+") as stream:
                stream.write(page[: seal.start] + seals.UNFILLED.encode() + page[seal.end : old.start()] + new)
            seals.seal(path)
