"""One picture of many images: rows under their headings, and a numbered caption under each image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from latentsmith.data.colour import to_srgb
from latentsmith.errors import some
from latentsmith.events.jobs import note
from latentsmith.sampling.lettering import Lettering

PAPER, INK, BLANK = "#faf9f6", "#282632", "#dddbd6"
SMALLEST = 192  # The width that a caption needs. Narrower images are enlarged by a whole number.
GRID_PIXELS, GRID_SIDE = 40_000_000, 8192  # Of the images together. With labels, Pillow still opens it with no warning.
WIDEST, TALLEST = 12, 16  # Images across before a row is folded, and rows before the next go beside them.
HEADING_LINES, CAPTION_LINES = 3, 5


class GridRow(NamedTuple):
    heading: Sequence[str]  # Each starts a line.
    captions: Sequence[str]
    images: Sequence[Image.Image | None]


def draw_grid(rows: Sequence[GridRow], size: tuple[int, int]) -> Image.Image:
    """The rows are of one length, and their images of one `size`."""
    count = len(rows[0].images)
    columns = count if count <= (WIDEST if rows[1:] else WIDEST // 2) else math.ceil(math.sqrt(count))
    folds = math.ceil(count / columns)
    panels = min(math.ceil(len(rows) * folds / TALLEST), len(rows))
    down = math.ceil(len(rows) / panels)
    width, height = _shown_size(size, panels * columns, down * folds)
    slot = max(width, SMALLEST)
    letters, gap = Lettering(max(min(width, height) // 20, 14)), max(min(width, height) // 40, 8)
    panel = columns * (slot + gap) - gap

    headings = [[line for text in row.heading for line in letters.wrap(text, panel, HEADING_LINES)] for row in rows]
    texts = (text for row in rows for text in row.captions)
    captions = [letters.wrap(f"{number}. {text}", slot, CAPTION_LINES) for number, text in enumerate(texts, 1)]
    above = max(map(len, headings)) * letters.line_height + gap // 2
    fold = height + max(map(len, captions)) * letters.line_height + gap
    across, pitch = panel + 4 * gap, above + folds * fold + gap

    grid = Image.new("RGB", (panels * across - 2 * gap, gap + down * pitch), PAPER)
    pen = ImageDraw.Draw(grid)
    for number, row in enumerate(rows):
        left, top = gap + number // down * across, gap + number % down * pitch
        letters.draw(
            pen, (left, top + above - gap // 2 - len(headings[number]) * letters.line_height), headings[number], INK
        )
        for place, image in enumerate(row.images):
            x, y = left + place % columns * (slot + gap), top + above + place // columns * fold
            resampling = Image.Resampling.NEAREST if width > size[0] else Image.Resampling.LANCZOS
            shown = to_srgb(image.resize((width, height), resampling)) if image else BLANK
            grid.paste(shown, (x, y, x + width, y + height))
            letters.draw(pen, (x, y + height + gap // 4), captions[number * count + place], INK)
    if letters.missing:
        note(
            f"No font here has {some(letters.missing)}, so the grid gives their code points. "
            "Install the Noto fonts, such as Debian's fonts-noto-core and fonts-noto-cjk."
        )
    return grid


def _shown_size(size: tuple[int, int], across: int, down: int) -> tuple[int, int]:
    width, height = size[0] * across, size[1] * down
    most = min(GRID_SIDE / max(width, height), math.sqrt(GRID_PIXELS / (width * height)))
    scale = min(math.ceil(SMALLEST / size[0]), most if most < 1 else math.floor(most))
    return max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)
