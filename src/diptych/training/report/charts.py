"""The geometry of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 420, 190
LEFT, RIGHT, TOP, BOTTOM = 58, 404, 12, 160
_MOST_POINTS = 200


@dataclass(frozen=True)
class Chart:
    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, steps: Sequence[float], values: Sequence[float]) -> Chart:
    """Long curves are averaged down to a number of points that a page can show."""
    parts = np.array_split(np.array([steps, values], dtype=float), min(len(steps), _MOST_POINTS), axis=1)
    x, y = np.array([part.mean(axis=1) for part in parts]).T
    last = max(*steps, 1)
    y_ticks = _round_ticks(float(y.min()), float(y.max()))
    x_ticks = [tick for tick in _round_ticks(0, last) if tick <= last and tick == int(tick)]

    def across(value: float) -> float:
        return round(float(LEFT + (RIGHT - LEFT) * value / last), 1)

    def up(value: float) -> float:
        return _placed(value, y_ticks, BOTTOM, TOP)

    return Chart(
        title,
        [(across(step), up(value)) for step, value in zip(x, y, strict=True)],
        [(across(tick), f"{tick:,.0f}") for tick in x_ticks],
        [(up(tick), _label(tick)) for tick in y_ticks],
    )


def scatter_chart(title: str, speedups: Sequence[float], values: Sequence[float]) -> Chart:
    x_ticks = _round_ticks(min(1, *speedups), max(speedups))
    y_ticks = _round_ticks(min(values), max(values))

    def across(value: float) -> float:
        return _placed(value, x_ticks, LEFT, RIGHT)

    def up(value: float) -> float:
        return _placed(value, y_ticks, BOTTOM, TOP)

    return Chart(
        title,
        [(across(speedup), up(value)) for speedup, value in zip(speedups, values, strict=True)],
        [(across(tick), f"{_label(tick)}×") for tick in x_ticks],
        [(up(tick), _label(tick)) for tick in y_ticks],
    )


def _placed(value: float, ticks: Sequence[float], first: int, last: int) -> float:
    return round(float(first + (last - first) * (value - ticks[0]) / (ticks[-1] - ticks[0])), 1)


def _label(value: float) -> str:
    if 0 < abs(value) < 0.01:
        return np.format_float_scientific(value, precision=2, trim="-", exp_digits=1)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _round_ticks(low: float, high: float) -> list[float]:
    """About five round values that span the range."""
    if high - low <= 1e-3 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
