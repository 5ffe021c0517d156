"""Changing a run's length while it goes, so that it ends on time."""

from dataclasses import replace
from typing import Protocol

from diptych.engine.task import Phase


class Pacer(Protocol):
    """`elapsed` is the run's seconds so far, of all sittings."""

    minutes: float

    def start(self, phases: list[Phase], step: int, elapsed: float) -> None: ...

    def is_due(self, step: int, elapsed: float) -> bool: ...

    def validated(self, seconds: float) -> None: ...

    def replanned(self, phases: list[Phase], step: int, elapsed: float) -> list[Phase]:
        """All processes call it together, and get the same plan."""


def ending_at(phases: list[Phase], step: int, end: int) -> list[Phase]:
    """The steps after `step` are stretched or squeezed evenly, but every phase keeps at least one.

    Phases before the model's last replacement keep their lengths, since their schedules are part of the method.
    """
    first = max((number for number, phase in enumerate(phases) if phase.replaces_model), default=0)
    while first < len(phases) - 1 and phases[first].stop <= step:
        first += 1
    origin = max(step, phases[first].start)
    old_length = phases[-1].stop - origin
    stops = [phase.stop for phase in phases[:first]]
    earliest = origin + min(1, old_length)
    for phase in phases[first:]:
        fraction = (phase.stop - origin) / old_length if old_length else 1
        stops.append(max(earliest, origin + round(fraction * (end - origin))))
        earliest = stops[-1] + 1
    return with_stops(phases, stops)


def with_stops(phases: list[Phase], stops: list[int]) -> list[Phase]:
    starts = [0, *stops[:-1]]
    return [replace(phase, start=start, stop=stop) for phase, start, stop in zip(phases, starts, stops, strict=True)]


def remaining(phases: list[Phase], step: int) -> list[Phase]:
    return [replace(phase, start=max(phase.start, step)) for phase in phases if phase.stop > step]
