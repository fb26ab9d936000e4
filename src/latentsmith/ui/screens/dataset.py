"""One dataset: its images as the model sees them, what `check` finds, and editing its captions."""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from starlette.responses import HTMLResponse, Response

from latentsmith.captioning.settings import CaptionSettings
from latentsmith.data import layouts
from latentsmith.data.settings import Preprocessing
from latentsmith.errors import LatentsmithError, some
from latentsmith.training.config.settings import TrainSettings
from latentsmith.ui.curation import ChangedMeanwhileError, Curation
from latentsmith.ui.dataset_view import DatasetView
from latentsmith.ui.edits import EditHistory
from latentsmith.ui.forms import as_form, checked, fields_of, read_form
from latentsmith.ui.listing import ListedImage, Listing
from latentsmith.ui.pages import render
from latentsmith.ui.routing import BUSY_POLL, Asked, Reply, action, page, whole_number
from latentsmith.ui.studio import Studio
from latentsmith.ui.survey import folders_in
from latentsmith.ui.uploads import MAX_BYTES
from latentsmith.ui.workspace import Workspace

VIEW = ("model", "trigger", "resolution", "references", "masks", "caption_extension")  # What decides how it looks.
CAPTIONING = ("trigger", "subject", "style", "model", "instruction", "device")
BLOCK = 60  # The images that a page asks for at once. They fill the rows of up to six columns.
MAX_IMAGES = 100_000  # A browser limits how long a page may be.


@dataclass
class Visit:
    """An image stays in its filter while the user works through that, so `chosen` is kept."""

    listing: Listing
    chosen: dict[tuple[str, ...], list[ListedImage]] = field(default_factory=dict)


@lru_cache(maxsize=4)
def _visit(workspace: Workspace, source: str, reading: str, *renewed_by: object) -> Visit:
    return Visit(Listing(workspace, source, Preprocessing.given(**json.loads(reading)), MAX_IMAGES))


class OpenDataset:
    """The dataset that a page's address names, with the settings and the filter that it gives."""

    def __init__(self, studio: Studio, asked: Asked) -> None:
        workspace, self._query = studio.workspace, asked.query
        self.path = workspace.admit(asked.query.get("path", ""))
        self.settings = checked(TrainSettings, read_form(TrainSettings, asked.query, VIEW), workspace.admit_setting)
        self.captioning = studio.jobs.latest("caption", self.path)
        ended = self.captioning.id if self.captioning and not self.captioning.is_live else None
        reading = json.dumps({name: value for name, value in self.settings.items() if name != "model"})
        self._visit = _visit(workspace, str(self.path), reading, asked.visit, ended)
        self.listing, self.curation = self._visit.listing, Curation(workspace, self._visit.listing)
        # An image with no caption is looked at too. A GPU is left to the runs.
        self.keywords = self.settings | {"source": str(self.path), "default_caption": "", "device": "cpu"}
        self.checks = [job for job in studio.jobs.all("check", self.path) if job.spec.keywords == self.keywords]
        self.view = DatasetView(self.listing, next((j for j in reversed(self.checks) if j.state == "finished"), None))

    @property
    def chosen(self) -> list[ListedImage]:
        key, words = self._query.get("show", ""), self._query.get("search", "").strip()
        asked = (key, words, self.view.check.id if self.view.check else "")
        if (chosen := self._visit.chosen.get(asked)) is None:
            self._visit.chosen = {asked: (chosen := self.view.chosen(key, words))}
        return chosen


def dataset(studio: Studio, asked: Asked) -> Response:
    opened = OpenDataset(studio, asked)
    chosen, check, captioning = opened.chosen, next(reversed(opened.checks), None), opened.captioning
    described = studio.jobs.latest("describe", state="finished")
    first = [opened.view.card(each) for each in chosen[:3]]
    return asked.show(
        "dataset.html",
        poll=BUSY_POLL * any(job and job.is_live for job in (check, captioning)),
        path=opened.path,
        listing=opened.listing,
        values=as_form(opened.settings),
        fields=fields_of(TrainSettings),
        caption_fields=[fields_of(CaptionSettings)[name] for name in CAPTIONING],
        known=described.result if described else None,
        filters=opened.view.filters,
        count=len(chosen),
        block=BLOCK,
        are_out=all(map(opened.view.is_out, chosen)),
        has_pairs=any(role == "reference" for card in first for role, _ in card.controls),
        check=check,
        summary=opened.view.check.result if opened.view.check else None,
        is_checked=bool(check and (check.spec.stamp == opened.listing.stamp or check.is_live)),
        captioning=captioning,
        undoable=EditHistory(studio.workspace, opened.path).last(),
        references=None if opened.settings.get("references") else _likely_references(studio.workspace, opened.path),
        max_bytes=MAX_BYTES,
    )


def _likely_references(workspace: Workspace, path: Path) -> Path | None:
    """A folder such as `control`, within the dataset or beside it."""
    near = [*folders_in(path), *(folders_in(path.parent) if path.parent in workspace else ())]
    return next((each for each in near if each != path and layouts.CONTROL_FOLDER.fullmatch(each.name.lower())), None)


def cards(studio: Studio, asked: Asked) -> Response:
    opened, start = OpenDataset(studio, asked), whole_number(asked.query, "start")
    shown = [opened.view.card(each) for each in opened.chosen[start : start + BLOCK]]
    return HTMLResponse(render("cards.html", cards=shown, crops=opened.view.crops))


def check(studio: Studio, asked: Asked) -> Reply:
    opened = OpenDataset(studio, asked)
    studio.ask("check", "Checking the images", opened.path, stamp := opened.listing.stamp_now(), **opened.keywords)
    return {"anew": stamp != opened.listing.stamp}


def write_caption(studio: Studio, asked: Asked) -> Reply:
    opened, (name, was, text) = OpenDataset(studio, asked), (asked.form.get(key, "") for key in ("name", "was", "text"))
    try:
        return {"caption": opened.curation.write_caption(opened.listing.named(name), was, text)}
    except ChangedMeanwhileError as error:
        return {"error": str(error), "caption": error.caption}


def replace(studio: Studio, asked: Asked) -> Reply:
    opened, form = OpenDataset(studio, asked), asked.form
    if not (find := form.get("find", "")):
        raise LatentsmithError("Say what to find.")
    start, end = (r"\b" if "words" in form and re.match(r"\w", edge) else "" for edge in (find[0], find[-1]))
    pattern = re.compile(start + re.escape(find) + end, 0 if "case" in form else re.IGNORECASE)
    return {"message": opened.curation.replace(opened.chosen, pattern, form.get("new", ""))}


def leave_out(studio: Studio, asked: Asked) -> Reply:
    """One image, or all that are shown."""
    opened = OpenDataset(studio, asked)
    images = [opened.listing.named(asked.form["name"])] if "name" in asked.form else opened.chosen
    return {"message": opened.curation.leave_out(images, is_out="back" not in asked.form)}


def undo(studio: Studio, asked: Asked) -> Reply:
    what, left = EditHistory(studio.workspace, studio.workspace.admit(asked.query.get("path", ""))).undo()
    kept = f" Changed on the disk since, and left so: {some(left, 3)}." * bool(left)
    return {"message": f"Undid {what}.{kept}", "anew": True}


def caption_the_rest(studio: Studio, asked: Asked) -> Reply:
    opened = OpenDataset(studio, asked)
    studio.refuse_if_busy("caption", opened.path, "These images are being captioned already.")
    given: dict[str, Any] = {
        n: v for n, v in opened.settings.items() if n in ("references", "masks", "caption_extension")
    }
    given |= read_form(CaptionSettings, asked.form, CAPTIONING) | {"source": str(opened.path)}
    keywords = checked(CaptionSettings, given, studio.workspace.admit_setting)
    for earlier in studio.jobs.all("caption", opened.path):
        studio.jobs.discard(earlier)
    studio.start("caption", f"Captioning {opened.path.name}", opened.path, keywords)
    return {}


ROUTES = [
    page("/dataset", dataset),
    page("/dataset/cards", cards),
    action("/dataset/check", check),
    action("/dataset/caption", write_caption),
    action("/dataset/replace", replace),
    action("/dataset/leave-out", leave_out),
    action("/dataset/undo", undo),
    action("/dataset/caption-the-rest", caption_the_rest),
]
