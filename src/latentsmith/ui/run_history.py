"""All that a run has logged, kept up to date by reading only what it adds."""

import re
import threading
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

import numpy as np

from latentsmith.files.run_choice import SCORES
from latentsmith.files.run_folder import RunFolder
from latentsmith.files.run_scores import RunScores, metrics_row, read_scores
from latentsmith.reports.charts import Chart, line_chart
from latentsmith.ui.logs import Follower, events_in, modified

# Parsing each line of a long run as JSON would take ten times as long.
LOSS = re.compile(rb'\{"step": (\d{1,18}), "loss": (-?\d+(?:\.\d+)?(?:e[-+]\d\d?)?)[,}]')
SCORED = re.compile(rb'\{"step": \d+, "(?:%b)".*' % "|".join(SCORES).encode())
TOLD = re.compile(rb'\{"kind": "(?:note|preview|checkpoint|score)".*')
MAX_NOTES = 40


class RunHistory:
    """`prompts` are those of the latest previews, and `references` how many each was drawn from."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._lock = run, threading.Lock()
        self._metrics, self._events = Follower(run.metrics), Follower(run.events)
        self._losses = np.empty((0, 2))
        self._scored = defaultdict[str, list[tuple[int, float]]](list)
        self._saved: list[float] | None = None
        self.scores: RunScores = RunScores(checkpoints=[], best=None, reason="")
        self.notes: list[str] = []
        self.prompts: list[str] = []
        self.references: list[int] = []

    def catch_up(self) -> None:
        with self._lock:
            lines, is_from_start = self._metrics.read()
            if is_from_start:
                self._losses, self._scored = self._losses[:0], defaultdict(list)
            self._losses = np.concatenate([self._losses, np.array(LOSS.findall(lines), float).reshape(-1, 2)])
            rows = list(filter(None, map(metrics_row, SCORED.findall(lines))))
            for row in rows:
                for name in (name for name in SCORES if row.get(name) is not None and np.isfinite(row[name])):
                    self._scored[name].append((row["step"], row[name]))
            lines, is_new = self._events.read()
            events = events_in(TOLD.findall(lines))
            if is_new:
                self.notes, self.prompts, self.references = [], [], []
            notes = [*self.notes, *(e["message"] for e in events if e["kind"] == "note")]
            self.notes = list(dict.fromkeys(reversed(notes)))[:MAX_NOTES][::-1]
            for event in (e for e in events if e["kind"] == "preview"):
                self.prompts, self.references = event["prompts"], event["references"]
            saved = list(map(modified, [self._run.config, *self._run.checkpoints.glob("step-*")]))
            if rows or events or is_from_start or saved != self._saved:
                self.scores, self._saved = read_scores(self._run), saved

    def charts(self, last_step: int) -> dict[str, Chart | None]:
        """Of the loss, and of each score that was measured."""
        with self._lock:
            best, scored = self.scores["best"], {name: self._scored[name] for name in SCORES if self._scored[name]}
            charts = {"loss": line_chart(self._losses, last_step, True, best)}
            return charts | {name: line_chart(series, last_step, False, best) for name, series in scored.items()}

    def prompt(self, number: int) -> str:
        """A run of the first release has no events to tell."""
        return self.prompts[number] if number < len(self.prompts) else f"Preview {number + 1}"


def history_of(run: RunFolder) -> RunHistory:
    (history := _kept(run.path)).catch_up()
    return history


@lru_cache(maxsize=16)
def _kept(path: Path) -> RunHistory:
    return RunHistory(RunFolder(path))
