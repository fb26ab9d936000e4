"""`embed`: text embeddings for a list of captions, kept in the store and never all in memory."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TypedDict

from latentsmith.data import captions as caption_limits
from latentsmith.data.paths import corrected_path
from latentsmith.data.prompts import read_prompts
from latentsmith.data.records import Skipped
from latentsmith.encoders.base import Conditioning
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import check_stop, note
from latentsmith.files.atomic import writing
from latentsmith.files.paths import PathLike, absolute
from latentsmith.files.text import well_formed
from latentsmith.models.registry import MODEL_SETTINGS, open_text_model
from latentsmith.precompute import embedding_files
from latentsmith.precompute.captions import CaptionReader
from latentsmith.precompute.dataset_scan import text_key
from latentsmith.precompute.embedding_files import CaptionMapping, is_embeddings, read_embeddings
from latentsmith.precompute.executors import Executor, check_stored, choose_executor, encode_all
from latentsmith.precompute.job import Counts, SkippedFile, check_disk
from latentsmith.precompute.settings import EmbedSettings, ExecutorSettings
from latentsmith.precompute.work import SHARED_ROWS, CaptionWork, MissingEntry
from latentsmith.settings import command
from latentsmith.store.entries import Entry, content_key
from latentsmith.store.index import Index
from latentsmith.store.namespace import Store
from latentsmith.store.pins import Owner, pin_keys


class EmbedSummary(TypedDict):
    captions: int
    duplicates: int
    skipped: list[SkippedFile]
    text: Counts
    shapes: dict[str, tuple[int, ...]]  # Of the longest caption, where lengths vary.
    out: str | None


class Embeddings(CaptionMapping):
    """A mapping from each caption to its `hidden`, and `pooled` where the model has it. A look-up reads the store."""

    def __init__(self, entries: dict[str, Entry], reader: CaptionReader, summary: EmbedSummary) -> None:
        self._places, self._reader, self.summary = entries, reader, summary

    def __getitem__(self, caption: str) -> Conditioning:
        return self._reader.read(self._places[caption])


@command(EmbedSettings, "captions", "model")
def embed(settings: EmbedSettings) -> Embeddings:
    """Embed a list of captions, or those of a file or dataset. `out` also gets them, as safetensors or a pickle."""
    captions, layers = settings.captions, _parse_layers(settings.layers)
    path = None if settings.out is None else embedding_files.check_output(settings.out, settings.force)
    distinct, duplicates, skipped = _gather(captions)
    open_executor = choose_executor(settings.group(ExecutorSettings))
    overrides = settings.model_dump(include={"pooling", "length", *MODEL_SETTINGS} - {"model"})
    text = open_text_model(settings.model, layers, **overrides)
    place = corrected_path(os.fspath(captions)) if isinstance(captions, str | os.PathLike) else path
    # The file is claimed before the work. That also gives back the disk space that a killed job's half of it took.
    with writing(path) if path else nullcontext():
        with open_executor(text.half_dtype) as executor:
            work = CaptionWork(Store(settings.store), executor.dtype, None, text)
            entries, reader, encoded = _encode(distinct, work, executor, place, path)
        # Some language models project their last layer to a width that their config does not give.
        longest = max(entries.values(), key=lambda entry: sum(math.prod(part.shape) for part in entry.parts))
        shapes = embedding_files.shapes_of(reader.read(longest))
        summary = EmbedSummary(
            captions=len(distinct),
            duplicates=duplicates,
            skipped=skipped,
            text=Counts(encoded=encoded, reused=len(distinct) - encoded),
            shapes=shapes,
            out=str(path) if path else None,
        )
        embeddings = Embeddings(entries, reader, summary)
        if path:
            embedding_files.write(
                path, embeddings, None if text.varies_in_length else shapes, work.dtype, settings.force
            )
    return embeddings


def _encode(
    captions: list[str], work: CaptionWork, executor: Executor, place: PathLike | None, out: Path | None
) -> tuple[dict[str, Entry], CaptionReader, int]:
    """Each caption's entry, their reader, and how many are new. `store gc` keeps them for as long as `place` exists."""
    store, keys = work.store, {caption: text_key(well_formed(caption)) for caption in captions}

    def fail(key: str, reason: str) -> None:
        caption = next((caption for caption in keys if keys[caption] == key), "")
        raise LatentsmithError(f"{caption!r} {reason.removeprefix('its caption ')}. Check the model's weights.")

    settings = [work.namespace.name, None if place else content_key(captions)]
    owner = Owner("captions", absolute(place) if place else None, settings)
    # Before the index is read, so that `store gc` cannot take an entry that is counted on.
    pin_keys(store, owner, {work.namespace.address: [*keys.values(), SHARED_ROWS]})
    with closing(Index(work.namespace)) as index:
        missing = [MissingEntry(key, well_formed(caption)) for caption, key in keys.items() if key not in index]
        size = work.stored_bytes((caption for _, caption in missing), len(missing))
        if out:
            reserved, values = size * store.shares_disk(out), work.mean_values(list(map(well_formed, captions)))
            embedding_files.check_fits(out, work.text.shapes, work.dtype, captions, reserved, values)
        check_disk(store, 0, size)
        if tasks := list(work.tasks(missing, index)):
            encode_all(executor, work, tasks, sum(len(task.wanted) for task in tasks), fail)
            check_stored(index, keys.values())
        return {caption: index[key] for caption, key in keys.items()}, CaptionReader.of(index), len(missing)


def _gather(captions: PathLike | Iterable[str]) -> tuple[list[str], int, list[SkippedFile]]:
    """The distinct captions in order, how many were repeats, and what could not be read."""
    source = os.fspath(captions) if isinstance(captions, str | os.PathLike) else None
    listed: Iterable[object] = captions  # type: ignore[assignment]
    if source is not None:
        listed = read_embeddings(source) if is_embeddings(source) else read_prompts(source)
    elif not isinstance(captions, Iterable):
        raise LatentsmithError(f"captions = {captions!r:.80}: it should be a path, or a list of captions.")
    distinct: dict[str, None] = {}
    count, skipped = 0, []
    for item in listed:
        check_stop()
        if isinstance(item, Skipped):
            note(f"Skipped {item.name}: {item.reason}")
            skipped.append(SkippedFile(name=item.name, reason=item.reason))
        elif not isinstance(item, str) or len(item.encode(errors="replace")) > caption_limits.MAX_BYTES:
            raise LatentsmithError(f"Caption {count + 1} must be a string of at most 1 MB, not {item!r:.60}.")
        else:
            distinct[item], count = None, count + 1
    if not distinct:
        raise LatentsmithError(f"There are no captions in {source or 'the list'}.")
    return list(distinct), count - len(distinct), skipped


def _parse_layers(layers: Sequence[int] | str | None) -> Sequence[int] | None:
    if not isinstance(layers, str):
        return layers
    try:
        return [int(word) for word in layers.replace(",", " ").split()]
    except ValueError as error:
        raise LatentsmithError(f"--layers takes numbers with commas, such as 9,18,27, not {layers!r}.") from error
