"""Reporting events to the listeners of the current job, and stopping it.

Both are context variables, so jobs on different threads are kept apart. A job's threads run in copies of its context.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from latentsmith.errors import LatentsmithError, StoppedError
from latentsmith.events.terminal import Terminal
from latentsmith.events.types import Event, FailureEvent, Listener, NoteEvent, ProgressEvent, StageEvent
from latentsmith.redaction import redact_causes, without_secrets

ShouldStop = Callable[[], bool]
_OUTSIDE_JOBS = (Terminal(),)
_LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=_OUTSIDE_JOBS)
_STOP: ContextVar[ShouldStop] = ContextVar("stop", default=bool)
STOPPED = "Stopped, as was asked. The same command goes on from there."


class StopRequested(KeyboardInterrupt):
    """It unwinds a job exactly as Ctrl-C does. The caller gets a `StoppedError`."""


def emit(event: Event) -> None:
    for listener in _LISTENERS.get():
        listener(event)


def note(message: str) -> None:
    emit(NoteEvent(message))


def check_stop() -> None:
    if _STOP.get()():
        raise StopRequested


@contextmanager
def stage(name: str) -> Iterator[None]:
    check_stop()
    emit(StageEvent(name, "started"))
    try:
        yield
    except BaseException:
        with suppress(LatentsmithError):  # A listener's full disk must not hide the cause.
            emit(StageEvent(name, "stopped"))
        raise
    emit(StageEvent(name, "finished"))


@dataclass
class ProgressCounter:
    stage: str
    total: int | None
    done: int

    def advance(self, count: int = 1, detail: str = "") -> None:
        self.done += count
        emit(ProgressEvent(self.stage, self.done, self.total, detail))
        check_stop()


@contextmanager
def progress_bar(name: str, total: int | None = None, done: int = 0) -> Iterator[ProgressCounter]:
    """A stage that counts its work, and can be stopped at any count."""
    with stage(name):
        emit(ProgressEvent(name, done, total))
        yield ProgressCounter(name, total, done)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It is given one event at a time, and a `FailureEvent` if the block raises."""
    lock = threading.RLock()

    def in_turn(event: Event) -> None:
        with lock:
            listener(event)

    try:
        with _set(_LISTENERS, (*_LISTENERS.get(), in_turn)):
            yield
    except BaseException as error:
        stopped = isinstance(error, KeyboardInterrupt)
        with suppress(LatentsmithError):
            in_turn(FailureEvent(STOPPED if stopped else str(error) or type(error).__name__, stopped))
        raise


@contextmanager
def job(on_event: Listener | None, stop: ShouldStop | threading.Event | None) -> Iterator[None]:
    """Around a whole call of a public function."""

    def outside(event: Event) -> None:  # So that a job which the listener starts is no part of this one.
        with only_to(*_OUTSIDE_JOBS), deferred_stop():
            if on_event:
                on_event(event)

    with ExitStack() as held:
        if _LISTENERS.get() == _OUTSIDE_JOBS:
            held.enter_context(_set(_LISTENERS, (Terminal(),)))
        if stop is not None:
            held.enter_context(_set(_STOP, getattr(stop, "is_set", stop)))
        try:
            with listening(outside):
                yield
        except StopRequested:
            raise StoppedError(STOPPED) from None
        except Exception as error:
            if without_secrets(str(error)) != str(error):  # A library's own, about a URL.
                raise LatentsmithError(f"{type(error).__name__}: {error}") from None
            redact_causes(error)
            raise


@contextmanager
def only_to(*listeners: Listener) -> Iterator[None]:
    """For work that is not the user's to see, or a process that would only repeat what another says."""
    with _set(_LISTENERS, listeners):
        yield


@contextmanager
def also_stopping(when: ShouldStop) -> Iterator[None]:
    outer = _STOP.get()
    with _set(_STOP, lambda: outer() or when()):
        yield


@contextmanager
def deferred_stop() -> Iterator[ShouldStop]:
    """For work that saves before it stops: nothing within this stops by itself, and the function says when to."""
    should_stop = _STOP.get()
    with _set(_STOP, bool):
        yield should_stop


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
