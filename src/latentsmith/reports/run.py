"""A run's report.html: one page that needs no other file."""

import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import deferred_stop, listening, note
from latentsmith.events.types import Event, MetricEvent, PreviewEvent, ScoreEvent
from latentsmith.files.ownership import OccupiedError
from latentsmith.files.run_choice import SCORES
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_scores import ImageLosses, read_image_losses, read_scores
from latentsmith.reports import status
from latentsmith.reports.charts import line_chart, spread
from latentsmith.reports.gallery import Card, Gallery, Place, data_uri
from latentsmith.reports.pages import RUN_PAGE, template, write_page
from latentsmith.reports.status import REFRESH_SECONDS, Ending

PREVIEW_SIDE = 384
MAX_PREVIEW_STEPS = 16
MAX_SKIPPED = 2000
RANKED_CARDS = 6  # The images with the highest loss are shown, with any more that stand out, and the others listed.
PACE_STEPS = 100  # The time left is judged by so many of the latest steps.
SLOW_SECONDS = 300  # A wait for the next step that is worth a mention.


@dataclass
class RunReport:
    """It listens to a run. `metrics` and `previews`, which are by step, start as what earlier jobs left.

    `references` has the images that each prompt's previews edit. `find_cards` crops samples that `gallery` lacks.
    """

    path: Path
    settings: Mapping[str, Any]
    trained: str
    prompts: Sequence[str]
    gallery: Gallery
    step: int
    metrics: list[dict[str, Any]]
    previews: dict[int, list[Path]]
    references: Sequence[Sequence[str]]
    find_cards: Callable[[Collection[Place]], dict[Place, Card]]

    def __post_init__(self) -> None:
        self._run, self._lock, self._stepped = RunFolder(self.path.parent), threading.Lock(), time.monotonic()
        self._uris: dict[Path, str] = {}
        self._cards: dict[Place, Card | None] = dict(self.gallery.cards)
        self._told: set[str] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep the page up to date through the block, and then say how that ended.

        A thread rewrites it however long a step or a preview takes, which is how the page knows that the job lives.
        """
        has_ended = threading.Event()

        def keep_fresh() -> None:
            while not has_ended.wait(REFRESH_SECONDS):
                with suppress(LatentsmithError):  # The job's own writes tell of it.
                    self._write(None)

        self.write(None)
        thread, ending = threading.Thread(target=keep_fresh, daemon=True), Ending()
        thread.start()
        try:
            with listening(self):
                yield
        except BaseException as error:
            ending = Ending.of(error)
            raise
        finally:
            has_ended.set()
            thread.join()
            with deferred_stop():
                self.write(ending)

    def __call__(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, MetricEvent):
                self.step, self._stepped = max(event.step, self.step), time.monotonic()
                self.metrics.append({"step": event.step, **event.values})
            elif isinstance(event, PreviewEvent):
                self.previews[event.step] = list(map(Path, event.paths))
        if isinstance(event, PreviewEvent | ScoreEvent):
            self.write(None)

    def write(self, ending: Ending | None) -> None:
        """With no `ending`, the run is still training. A report is not worth a run, so a failure is only noted."""
        try:
            self._crop_ranked()
            self._write(ending)
        except LatentsmithError as error:
            if str(error) not in self._told:
                self._told.add(str(error))
                note(str(error) if isinstance(error, OccupiedError) else f"The report was not refreshed. {error}")

    def _write(self, ending: Ending | None) -> None:
        with self._lock:
            now, steps = time.time(), self.settings["steps"]
            clock = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(now))
            head = status.render_status(
                ending=ending, step=self.step, steps=steps, written=now, clock=clock, pace=self._pace()
            )
            try:
                write_page(self.path, self._page(head), RUN_PAGE)
            except LatentsmithError:
                with suppress(LatentsmithError):
                    status.overwrite_status(self.path, head)
                raise

    def _page(self, head: str) -> str:
        scores, last = read_scores(self._run), max(self.step, 1)
        best, losses = scores["best"], read_image_losses(self._run)
        steps = spread(sorted(self.previews), best, MAX_PREVIEW_STEPS)
        return template("run.html").render(
            title=self._run.path.resolve().name,
            status=head,
            script_digest=status.watcher()[1],
            trained=self.trained,
            settings=self.settings,
            scores=scores,
            files={
                each["step"]: Path(each["file"]).relative_to(self._run.path).as_posix()
                for each in scores["checkpoints"]
            },
            columns={
                k: v for k, v in SCORES.items() if any(dict(each)[k] is not None for each in scores["checkpoints"])
            },
            charts={name: line_chart(self._series(name), last, name == "loss", best) for name in ("loss", *SCORES)},
            meanings=SCORES,
            previews=[
                (prompt, [(each, uri) for each in steps if (uri := self._uri(self.previews[each][index]))])
                for index, prompt in enumerate(self.prompts if steps else ())
            ],
            references=self.references,
            losses=losses,
            ranked=list(map(self._cards.get, _highest(losses))),
            gallery=self.gallery,
            held_out=set(self.gallery.held_out),
            max_skipped=MAX_SKIPPED,
        )

    def _crop_ranked(self) -> None:
        """Once for each image, and never on the thread that keeps the page fresh, since it may be slow."""
        if lacking := set(_highest(read_image_losses(self._run))) - self._cards.keys():
            self._cards = self._cards | dict.fromkeys(lacking) | self.find_cards(lacking)

    def _pace(self) -> str:
        if (waited := time.monotonic() - self._stepped) > SLOW_SECONDS:
            return f"The job is alive, and has finished no step for {_duration(waited)}."
        seconds = [row["seconds"] for row in self.metrics[-PACE_STEPS:] if row.get("seconds")]
        left = statistics.median(seconds or [0]) * (self.settings["steps"] - self.step)
        return f"The steps that are left take about {_duration(left)}." if left else ""

    def _series(self, name: str) -> list[tuple[int, float]]:
        return [(row["step"], row[name]) for row in self.metrics if row.get(name) is not None]

    def _uri(self, path: Path) -> str | None:
        if path not in self._uris:
            try:
                with Image.open(path) as image:
                    self._uris[path] = data_uri(image, PREVIEW_SIDE)
            except OSError:
                return None
        return self._uris[path]


def _highest(losses: ImageLosses | None) -> list[Place]:
    ranked = losses["images"] if losses else []
    count = min(max(RANKED_CARDS, sum(each["stands_out"] for each in ranked)), 4 * RANKED_CARDS)
    return [(each["subset"], each["name"]) for each in ranked[:count]]


def _duration(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes / 60:.1f} hours" if minutes >= 100 else f"{minutes} minute{'s' * (minutes > 1)}"
