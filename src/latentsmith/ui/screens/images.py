"""Images for the pages, made when a browser asks: a thumbnail, or the crop that the model sees."""

import io
import os
import threading

from PIL import Image
from pydantic import TypeAdapter
from starlette.responses import RedirectResponse, Response

from latentsmith.data import images
from latentsmith.data.crops import CropConfig
from latentsmith.data.files import File, UnusableError
from latentsmith.files.paths import open_filesystem
from latentsmith.reports.gallery import LOSSLESS_SIDE, reduced
from latentsmith.ui.routing import Asked, page, whole_number
from latentsmith.ui.studio import Studio

MAX_SIDE = 2048
CROPS = TypeAdapter(CropConfig)
DECODERS = threading.Semaphore(min(os.cpu_count() or 1, 4))  # Each may hold a gigabyte.


def image(studio: Studio, asked: Asked) -> Response:
    """With `crops`, `file` is a target, or is the reference or the mask of the target that `of` names."""

    def read(name: str) -> bytes:
        path = studio.workspace.admit(os.fsdecode(asked.query.get(name, "").encode("latin-1")))
        return File(*open_filesystem(path)).read(images.MAX_BYTES)

    side = min(whole_number(asked.query, "side") or MAX_SIDE, MAX_SIDE)
    try:
        with DECODERS:
            data = read("file")
            if "crops" in asked.query:
                size, is_reference = images.upright_size(data), asked.query.get("role") == "reference"
                target = images.upright_size(read("of")) if "of" in asked.query else size
                crop = CROPS.validate_json(asked.query["crops"]).largest(target, [size] * is_reference)[-1]
                picture = images.decode_crop(data, reduced(crop, side))
            else:
                picture = images.decode(data, at_least=(side, side))
                picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    except (UnusableError, ValueError):  # A check of its dataset says why.
        return RedirectResponse("/static/unreadable.svg")
    kind, stream = "png" if max(picture.size) <= LOSSLESS_SIDE or side == MAX_SIDE else "jpeg", io.BytesIO()
    picture.save(stream, kind, quality=85, compress_level=1)
    return Response(stream.getvalue(), headers={"Cache-Control": "private, max-age=604800"}, media_type=f"image/{kind}")


ROUTES = [page("/image", image)]
