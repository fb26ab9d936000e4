"""The events that a job reports to `on_event`. A line of a run's events.jsonl has an event's `kind` and its fields."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from latentsmith.redaction import without_secrets


@dataclass(frozen=True)
class Event:
    kind: ClassVar[str]
    time: float = field(default_factory=time.time, kw_only=True)

    def __post_init__(self) -> None:
        for name in vars(self).keys() & {"name", "stage", "detail", "message"}:
            object.__setattr__(self, name, without_secrets(getattr(self, name)))


@dataclass(frozen=True)
class StageEvent(Event):
    """A part of the job, such as "Encoding images", has started or ended. Stages may nest."""

    kind = "stage"
    name: str
    state: Literal["started", "finished", "stopped"]


@dataclass(frozen=True)
class ProgressEvent(Event):
    kind = "progress"
    stage: str
    done: int
    total: int | None
    detail: str = ""


@dataclass(frozen=True)
class NoteEvent(Event):
    kind = "note"
    message: str


@dataclass(frozen=True)
class MetricEvent(Event):
    """A step's `loss`, `lr`, `grad_norm`, `seconds` and bytes of `memory`, or its scores. None is an overflow."""

    kind = "metric"
    step: int
    values: dict[str, float | None]


@dataclass(frozen=True)
class PreviewEvent(Event):
    """An image for each prompt has been written. `references` has how many each was drawn from."""

    kind = "preview"
    step: int
    paths: list[str]
    prompts: list[str]
    references: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class CheckpointEvent(Event):
    """`path` is a folder that is now whole."""

    kind = "checkpoint"
    step: int
    path: str


@dataclass(frozen=True)
class ScoreEvent(Event):
    """The checkpoint at `step` has been scored. `best` is the step that is now recommended, for `reason`."""

    kind = "score"
    step: int
    best: int | None
    reason: str


@dataclass(frozen=True)
class FailureEvent(Event):
    """The last event of a job that raises. `stopped` says that it was asked to stop, and nothing went wrong."""

    kind = "failure"
    message: str
    stopped: bool


Listener = Callable[[Event], object]
