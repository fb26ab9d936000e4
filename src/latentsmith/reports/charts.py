"""What a page shows of a long run: the geometry of a line chart, for a template to draw, and some of its steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 520, 240
LEFT, RIGHT, TOP, BOTTOM = 66, 498, 14, 212
MAX_POINTS = 400


@dataclass(frozen=True)
class Chart:
    """Coordinates are the SVG's. Ticks are a coordinate and its label."""

    faint: list[tuple[float, float]]
    line: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    latest: float
    marked: float | None
    is_zero: bool
    box: tuple[int, int, int, int, int, int] = (WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM)


def line_chart(
    series: Sequence[tuple[int, float]] | np.ndarray, last_step: int, smooth: bool, marked: int | None = None
) -> Chart | None:
    """With `smooth`, the line is a moving average, over a faint line of the values themselves.

    `marked` is a step to draw a line at.
    """
    if not len(series):
        return None
    steps, values = np.array(series, dtype=float).T
    line = _moving_average(values) if smooth else values
    edges = np.linspace(0, len(steps), min(len(steps), MAX_POINTS) + 1).round().astype(int)
    steps, values, shown = (np.add.reduceat(each, edges[:-1]) / np.diff(edges) for each in (steps, values, line))
    y_ticks = _ticks(min(values.min(), shown.min()), max(values.max(), shown.max()))

    def x(step: float) -> float:
        return round(float(LEFT + (RIGHT - LEFT) * step / last_step), 1)

    def y(value: float) -> float:
        return round(float(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])), 1)

    return Chart(
        faint=[(x(step), y(value)) for step, value in zip(steps, values, strict=True)] if smooth else [],
        line=[(x(step), y(value)) for step, value in zip(steps, shown, strict=True)],
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in _ticks(0, last_step) if tick <= last_step and tick.is_integer()],
        y_ticks=[(y(tick), f"{tick:.6g}") for tick in y_ticks],
        latest=float(line[-1]),
        marked=None if marked is None else x(marked),
        is_zero=not values.any(),
    )


def spread(steps: list[int], best: int | None, most: int) -> list[int]:
    """The first, the last, the best, and others evenly between."""
    count = min(len(steps), most)
    chosen = {steps[round(index * (len(steps) - 1) / max(count - 1, 1))] for index in range(count)}
    return [step for step in steps if step in chosen or step == best]


def _moving_average(values: np.ndarray) -> np.ndarray:
    window, sums = max(len(values) // 20, 1), np.concatenate([[0], values.cumsum()])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return np.asarray((sums[ends] - sums[starts]) / (ends - starts))


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that take in `low` and `high`."""
    span = max(high - low, abs(high) * 1e-3, 1e-9)
    power = 10.0 ** math.floor(math.log10(span / 5))
    stride = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first = math.floor(low / stride)
    return [index * stride for index in range(first, max(math.ceil(high / stride), first + 1) + 1)]
