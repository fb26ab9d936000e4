"""How many reference images an export takes. Each has the size of the image, and each number of them has a program."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.exporters.common.source import Source
from latentsmith.exporters.webgpu.limits import SAFE_PIXELS, key_bytes
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.sampling.references import most_references

MAX_REFERENCES = 8


class ReferencePlan(NamedTuple):
    most: int = 0
    is_edit: bool = False  # Whether the model was trained to work from them.


def choose_references(source: Source, sizes: Sequence[tuple[int, int]], asked: int | None) -> ReferencePlan:
    """By default as many as any sample of its runs had, or else one if there is room for it."""
    family = source.base
    if not family.takes_references:
        if asked:
            raise LatentsmithError(f"{family.name} takes no reference images, so leave out --references.")
        return ReferencePlan()
    if (asked or 0) > MAX_REFERENCES:
        raise LatentsmithError(f"An export takes at most {MAX_REFERENCES} reference images, not {asked}.")
    trained = max((most_references(run) or 0 for run in source.runs), default=0)
    most = min(trained or 1, MAX_REFERENCES) if asked is None else asked
    width, height = size = max(sizes, key=math.prod)
    if most and (1 + most) * width * height > SAFE_PIXELS and key_bytes(family, size, most) > BINDING_BYTES:
        reason = f"At {width}x{height}, this model's attention has no room in WebGPU for {_images(most)}"
        if asked or trained:
            raise LatentsmithError(f"{reason}. Give a smaller --size, or fewer --references.")
        note(f"{reason}, so the page takes none. It would at a smaller --size.")
        return ReferencePlan()
    if most < trained:
        note(f"The run was trained with up to {_images(trained)}, and the page takes {most or 'none'}.")
    return ReferencePlan(most, is_edit=bool(most and trained))


def _images(count: int) -> str:
    return f"{count} reference image{'s' * (count > 1)}"
