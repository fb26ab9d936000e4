"""Ranking a dataset's images by their loss, so that a wrong caption stands out.

It is measured before training, since a model soon learns a wrong caption by heart. Each loss is divided by that of the
same image with no caption, since some images are harder whatever is said of them. docs/figures.md has the figures.
"""

import math
import statistics
from collections.abc import Callable, Iterable
from functools import partial

from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note, progress_bar
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_scores import IMAGE_LOSSES, ImageLoss, ImageLosses
from latentsmith.precompute.manifest import Indices, Manifest
from latentsmith.redaction import without_secrets
from latentsmith.training.batches import Batch, Batches

QUANTILES = (0.7, 0.8, 0.9)  # Under less noise, the model reads the image and not the caption.
FEWEST, MOST = 32, 256  # Between these, an image for every `SAMPLES_EACH` that the run trains on.
SAMPLES_EACH = 8  # An image takes six passes, which cost about as much as training on two samples.
STANDS_OUT = 1.5  # Times the median. On the starter, a right caption has reached 1.4.


def one_row_each(manifest: Manifest, rows: Indices) -> list[int]:
    """An image has a row for each resolution. This gives its smallest, in the order of `rows`."""
    names, pixels = manifest.table["name"].take(rows).to_pylist(), manifest.column("pixels")
    chosen: dict[tuple[int, str], int] = {}
    for row, key in zip(rows.tolist(), zip(manifest.column("subset")[rows].tolist(), names, strict=True), strict=True):
        if key not in chosen or pixels[row] < pixels[chosen[key]]:
            chosen[key] = row
    return list(chosen.values())


def measure_images(
    batches: Batches, loss: Callable[[Iterable[Batch]], float], step: int, steps: int, should_stop: Callable[[], object]
) -> ImageLosses | None:
    """`loss` sums over batches. None if it was stopped, or if no two images can be compared."""
    order = batches.order
    rows, held_out = one_row_each(order.manifest, order.subject), set(order.held_out.tolist())
    if len(rows) < 2:
        return None
    affordable = int(steps * order.mean_batch * batches.settings.accumulate) // SAMPLES_EACH
    chosen, measured = rows[: min(max(affordable, FEWEST), MOST)], {}

    def both_losses(row: int) -> tuple[float, float]:
        captioned, blank = (list(batches.for_image(row, QUANTILES, is_captioned)) for is_captioned in (True, False))
        return loss(captioned), loss(blank)

    with progress_bar("Ranking the images", len(chosen)) as bar:
        for row in chosen:
            if any(batches.dist.gather(should_stop())):
                return None
            own, bare = batches.dist.on_all(partial(both_losses, row))
            if 0 < own < math.inf and 0 < bare < math.inf:  # A mask may hide all of an image.
                measured[row] = own, own / bare
            bar.advance()
    return ImageLosses(step=step, total=len(rows), images=_ranked(order.manifest, measured, held_out))


def _ranked(manifest: Manifest, measured: dict[int, tuple[float, float]], held_out: set[int]) -> list[ImageLoss]:
    """`measured` has each row's loss, and its ratio to the loss with no caption."""
    rows = {index: manifest[index] for index in measured}
    median = statistics.median([ratio for _, ratio in measured.values()] or [1])
    captions_differ = len({row.captions[0].text for row in rows.values()}) > 1
    images = [
        ImageLoss(
            name=without_secrets(rows[index].name),
            subset=rows[index].subset,
            caption=rows[index].captions[0].text,
            loss=loss,
            relative=ratio / median,
            stands_out=captions_differ and ratio > max(1, STANDS_OUT * median),
            is_held_out=index in held_out,
        )
        for index, (loss, ratio) in measured.items()
    ]
    return sorted(images, key=lambda each: -each["relative"])


def record_images(run: RunFolder, losses: ImageLosses) -> None:
    if names := [each["name"] for each in losses["images"] if each["stands_out"]]:
        note(f"Check the captions of {some(names)}: the model does better on these with no caption at all.")
    try:
        IMAGE_LOSSES.write_json(run.image_losses, losses)
    except LatentsmithError as error:
        note(f"The images' losses were not saved. {error}")
