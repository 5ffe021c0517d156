"""Diptych and a peer taking turns at one job. Each is run in every precision, and its best counts."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from measuring import ratio_of

from diptych.models.runtime import Runtime


def race(job: Callable[..., int], runtimes: list[Runtime], rounds: int) -> str:
    contenders = {
        (is_ours, runtime): partial(job, is_ours, runtime) for is_ours in (True, False) for runtime in runtimes
    }
    speeds: dict[tuple[bool, Runtime], list[float]] = {key: [] for key in contenders}
    for turn in range(rounds + 1):
        for key, run in contenders.items():
            began, count = time.perf_counter(), run(turn)
            key[1].synchronize()
            speeds[key] += [count / (time.perf_counter() - began)] * (turn > 0)
    ours, theirs = (
        max((key for key in speeds if key[0] == side), key=lambda key: statistics.median(speeds[key]))
        for side in (True, False)
    )
    cells = [f"{statistics.median(speeds[key]):.4g} ({key[1].precision})" for key in (ours, theirs)]
    return f"{'|'.join(cells)}|{ratio_of(speeds[ours], speeds[theirs])}"
