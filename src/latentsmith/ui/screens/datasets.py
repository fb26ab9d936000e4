"""The first screen: the datasets that were found, and ways to make one."""

import io
import os
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path

from PIL import Image
from starlette.responses import Response

from latentsmith.data import names
from latentsmith.demo.dataset import SHOWN, TRAINING, sample_dataset, write_dataset
from latentsmith.files.paths import file_stem
from latentsmith.ui.forms import as_form
from latentsmith.ui.pages import link
from latentsmith.ui.routing import Asked, Reply, action, page, whole_number
from latentsmith.ui.screens.dataset import VIEW
from latentsmith.ui.studio import Studio
from latentsmith.ui.survey import MAX_DEPTH, MAX_FOLDERS, survey
from latentsmith.ui.uploads import MAX_BYTES, upload

DATASET_FILES = (*names.IMAGES, *names.CAPTIONS, *names.TABLES)
SAMPLE, SAMPLES = "datasets/sample-cats", 6  # Its folder, and how many of its images an empty screen shows.


def datasets(studio: Studio, asked: Asked) -> Response:
    found = survey(studio.workspace)
    # Each opens as it was last looked at.
    views = {job.spec.subject: job.spec.keywords for job in studio.jobs.all("check")}
    views = {path: as_form({name: given.get(name) for name in VIEW}) for path, given in views.items()}
    is_empty = not (found.datasets or found.runs or studio.jobs.all("train"))
    limits = {"folders": MAX_FOLDERS, "depth": MAX_DEPTH, "bytes": MAX_BYTES}
    return asked.show("datasets.html", found=found, views=views, is_empty=is_empty, limits=limits)


def numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))


def name_one(studio: Studio, asked: Asked) -> Reply:
    """A folder that is not there yet, for what is about to be uploaded."""
    wanted = studio.workspace.folder / "datasets" / file_stem(asked.form.get("name") or "photos")
    folder = studio.workspace.shown(next(each for each in numbered(wanted) if not os.path.lexists(each)))
    return {"folder": folder}


def sample_image(studio: Studio, asked: Asked) -> Response:
    images, stream = _sample_images(), io.BytesIO()
    images[whole_number(asked.query, "number") % len(images)].save(stream, "png")
    return Response(stream.getvalue(), media_type="image/png")


@cache
def _sample_images() -> list[Image.Image]:
    return [each for each in sample_dataset(SAMPLES).values() if not isinstance(each, str)]


def try_starter(studio: Studio, asked: Asked) -> Reply:
    write_dataset(studio.workspace.admit(SAMPLE), sample_dataset())
    settings = TRAINING | {"source": SAMPLE, "model": "starter", "preview_prompt": [s.caption for s in SHOWN[:3]]}
    settings |= {"device": "cpu"} if studio.machine()["problem"] else {}
    return {"go": link("/new", **as_form(settings))}


ROUTES = [
    page("/", datasets),
    page("/datasets/sample", sample_image),
    action("/datasets/name", name_one),
    action("/datasets/starter", try_starter),
    upload(
        "/datasets/file", DATASET_FILES, "is not an image or a caption", lambda n: names.has_suffix(n, names.IMAGES)
    ),
]
