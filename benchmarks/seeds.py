"""Comparing ways to train, over several seeds."""

import statistics
from collections.abc import Mapping, Sequence

from scipy import stats


def with_interval(values: Sequence[float]) -> str:
    """The mean over seeds, with Student's 95% interval."""
    mean = statistics.mean(values)
    if len(values) < 2:
        return f"{mean:+.2f}"
    low, high = stats.t.interval(0.95, len(values) - 1, mean, stats.sem(values) or 1e-9)
    return f"{mean:+.2f} ({low:+.2f} to {high:+.2f})"


def print_comparison(scores: Mapping[str, Sequence[float]]) -> None:
    """Each way's score for each seed, and its lead over the first way at the same seed."""
    first = next(iter(scores.values()))
    print("|Way|Seeds|Mean|Lead (95% interval)|\n|-|-|-|-|")
    for title, own in scores.items():
        lead = "" if own is first else with_interval([one - other for one, other in zip(own, first, strict=False)])
        print(f"|{title}|{', '.join(f'{one:.2f}' for one in own)}|{statistics.mean(own):.2f}|{lead}|", flush=True)
