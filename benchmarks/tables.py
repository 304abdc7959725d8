"""Repeats a run over seeds, and prints the tables of the statistical benchmarks."""

import os

import joblib
import numpy as np


def repeat(n_runs, run, *arguments):
    """What ``run(*arguments, rng)`` returns, for each of the seeds from 0 on."""

    def some(seeds):
        return [run(*arguments, np.random.default_rng(seed)) for seed in seeds]

    n_runs = max(int(n_runs * float(os.environ.get("SHARE", 1))), 2)  # For a quick look.
    parts = joblib.Parallel(-1)(
        map(joblib.delayed(some), np.array_split(range(n_runs), min(n_runs, 10)))
    )
    return np.array([found for part in parts for found in part])


def sharpness(half_widths, errors):
    """The median half-width, over the one that the real errors call for."""
    known = np.isfinite(half_widths) & np.isfinite(errors)
    if not known.any() or (rmse := np.sqrt(np.mean(np.square(errors[known])))) < 1e-9:
        return "none"
    return f"{np.median(half_widths[known]) / 1.96 / rmse:.2f}"


def table(*heads):
    """Begin a Markdown table, and return what prints its rows."""

    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print()
    row(*heads)
    print("|---" * len(heads) + "|")
    return row
