"""Reads training curves from history files, averages them over seeds, and draws them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, ScalarFormatter

from gym_loop._base.checks import Array
from gym_loop._base.histories import (
    EPISODE_KEYS,
    EVALUATIONS,
    OWNER,
    SUCCESSES,
    TRAINING,
    restart_offsets,
)
from gym_loop._base.text import format_label
from gym_loop._intervals.interval import t_score
from gym_loop._intervals.means import mean_estimate, rate_estimate
from gym_loop._plots import PALETTE, PLAIN, label_axes, shortened

PathLike = str | os.PathLike[str]
_CONFIDENCE = 0.95
_CURVE = "gym_loop curve of "  # With its metric, this is the id of each line that we draw.
_EPISODE_KEYS = EPISODE_KEYS | {"success_rate": SUCCESSES}


class Curve(NamedTuple):
    """A metric at each evaluation, with its interval. NaN stands where there was no estimate."""

    timesteps: Array
    value: Array
    low: Array
    high: Array


class RunHistory:
    """The history files of one training run."""

    def __init__(self, path: PathLike) -> None:
        self.path, files = path, [Path(path).expanduser()]
        if files[0].is_dir():
            both = [files[0] / name for name in (EVALUATIONS, TRAINING)]
            files = [file for file in both if file.exists()] or both[:1]
        self.files = {file.resolve() for file in files}
        self.folder = files[0].resolve().parent
        self._tables = {}
        for file in files:
            with np.load(file) as archive:
                table = self._tables[file.name] = dict(archive)
            # SB3's callback writes one timestep over and over if each call of learn has one
            # evaluation. Ours count on, and leave a file that names the run.
            is_sb3s = EPISODE_KEYS["episode_return"] in table and not (self.folder / OWNER).exists()
            if is_sb3s and len(set(table["timesteps"])) == 1:
                table["timesteps"] = np.cumsum(table["timesteps"])

    def curves(self, metric: str) -> dict[str, Curve]:
        """A metric's curves by their policy: "greedy", "exploring", or else "evaluated"."""
        found = {}
        for name, table in self._tables.items():
            keys = {"evaluated": "start" if metric == "value" else metric}
            if "greedy" in table or name == TRAINING:
                keys = {"greedy": metric}
                if metric == "value":
                    keys = {"greedy": "greedy", "exploring": "start"}
            for policy, key in keys.items():
                if key in table and table[key].ndim == 1 and not np.isnan(table[key]).all():
                    found[policy] = _logged(table, key)
        for table in self._tables.values():
            if not found and _EPISODE_KEYS.get(metric) in table:
                found["evaluated"] = _from_episodes(table, metric)
        return found

    def lack_of(self, metric: str) -> ValueError:
        """The error for a metric that this run has no estimates of."""
        keys = {key for table in self._tables.values() for key in table if f"{key}_low" in table}
        names = [name for name in sorted({"value", *keys, *_EPISODE_KEYS}) if self.curves(name)]
        held = [name for name in names if name not in ("start", "greedy", "critic_bias")]
        remedy = f"pass metric= one of {held}" if held else "no evaluation gave any estimate"
        return ValueError(f"{self.path} has no estimates of {metric!r}: {remedy}")


def _logged(table: dict[str, Array], key: str) -> Curve:
    """The curve that a history has under ``key``, with its logged bounds."""
    values = table[key]
    bounds = [table.get(f"{key}_{side}", values * np.nan) for side in ("low", "high")]
    # Between its evaluations, the training callback may write rows for the exploring policy alone.
    was_due = ~np.isnan(values) | (table.get("evaluated", 1) != 0)
    return Curve(*[column[was_due] for column in (table["timesteps"], values, *bounds)])


def _from_episodes(table: dict[str, Array], metric: str) -> Curve:
    """The plain mean of each evaluation's episodes, as SB3's ``EvalCallback`` keeps them."""
    estimate = rate_estimate if metric == "success_rate" else mean_estimate
    rows = table[_EPISODE_KEYS[metric]].astype(float)
    means = [estimate(row[~np.isnan(row)], _CONFIDENCE) for row in map(np.ravel, rows)]
    # SB3 adds a row of successes only once episodes have had one.
    timesteps = table["timesteps"][len(table["timesteps"]) - len(rows) :]
    return Curve(timesteps, *np.reshape([(x.value, x.low, x.high) for x in means], (-1, 3)).T)


def mean_over_seeds(curves: Sequence[Curve]) -> Curve:
    """The mean of some runs' curves, with Student's t interval over the runs.

    Each is interpolated linearly to the timesteps of all. The mean has a gap wherever one of them
    has, and ends where the shortest does, since a mean of the others would be of a biased sample.
    """
    clocks = [curve.timesteps + restart_offsets(curve.timesteps) for curve in curves]
    first, last = max(clock[0] for clock in clocks), min(clock[-1] for clock in clocks)
    if first > last:
        raise ValueError(
            f"the runs share no timesteps: one ends at {last:,}, and another begins at {first:,}"
        )
    timesteps = np.unique(np.concatenate(clocks).clip(first, last))
    pairs = zip(clocks, curves, strict=True)
    values = np.array([np.interp(timesteps, clock, curve.value) for clock, curve in pairs])
    mean, stderr = values.mean(axis=0), values.std(axis=0, ddof=1) / np.sqrt(len(curves))
    half = t_score(_CONFIDENCE, len(curves)) * stderr
    return Curve(timesteps, mean, mean - half, mean + half)


def curves_of(runs: Sequence[RunHistory], metric: str) -> dict[str, Curve]:
    """By policy, the curve of one run, or the mean of those of several."""
    each = [run.curves(metric) for run in runs]
    for run, curves in zip(runs, each, strict=True):
        if not curves:
            raise run.lack_of(metric)
    if len(runs) == 1:
        return each[0]
    shared = [policy for policy in each[0] if all(policy in curves for curves in each)]
    if not shared:
        raise ValueError(
            "the runs were evaluated by different callbacks, so they are no seeds of one "
            f"experiment: {[os.fspath(run.path) for run in runs]}"
        )
    return {policy: mean_over_seeds([curves[policy] for curves in each]) for policy in shared}


def metrics_on(ax: Axes) -> list[str]:
    """The metric of each curve that has been drawn there."""
    ids = [line.get_gid() or "" for line in ax.lines]
    return [gid.removeprefix(_CURVE) for gid in ids if gid.startswith(_CURVE)]


def draw_curve(ax: Axes, curve: Curve, metric: str, label: str) -> None:
    """Draw one curve and its band, in the next colour that these axes have not used."""
    # Where a call of learn began again from timestep 0, the curve breaks off.
    restarts = np.flatnonzero(np.diff(curve.timesteps) < 0) + 1
    timesteps, value, low, high = np.insert(np.array(curve, float), restarts, np.nan, axis=1)
    if metric == "success_rate":
        low, high = np.clip([low, high], 0, 1)
    cycle, place = divmod(len(metrics_on(ax)), len(PALETTE))
    colour, style = PALETTE[place], ("-", "--", ":")[cycle % 3]
    ax.fill_between(timesteps, low, high, color=colour, alpha=0.25, linewidth=0)
    # A point between two gaps has no line and no band to show it.
    known = np.pad(~np.isnan(value), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    marks = {"marker": ".", "markevery": alone.tolist(), "gid": _CURVE + metric}
    ax.plot(timesteps, value, linestyle=style, color=colour, label=label, **marks)
    if alone.any():
        ax.vlines(timesteps[alone], low[alone], high[alone], colour, alpha=0.4)


def describe_axes(ax: Axes, metric: str, over_seeds: bool) -> None:
    """Label the axes, and renew their legend with the user's own entries kept."""
    title = "start value" if metric == "value" else metric.replace("_", " ")
    band = "mean over seeds, 95% interval" if over_seeds else "95% interval"
    label_axes(ax, xlabel="timesteps", ylabel=f"{title}\n({band})")
    if type(ax.xaxis.get_major_formatter()) is ScalarFormatter:  # The user has chosen no other.
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    ours = [line for line in ax.lines if (line.get_gid() or "").startswith(_CURVE)]
    theirs = [x for x in ax.get_legend_handles_labels()[0] if x not in ours]
    # Ours are named afterwards, since matplotlib drops a name that begins with "_".
    legend = ax.legend([*ours, *theirs], ["."] * len(ours) + [str(x.get_label()) for x in theirs])
    for text, line in zip(legend.get_texts(), ours, strict=False):
        text.set(text=shortened(format_label(line.get_label())), **PLAIN)


def as_runs(path: PathLike | Iterable[PathLike]) -> list[RunHistory]:
    """The history of each run that ``path`` names."""
    runs = [RunHistory(x) for x in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not runs:
        raise ValueError("path must name at least one run, got none")
    places = [file for run in runs for file in run.files]
    if twice := [place for place in places if places.count(place) > 1]:
        raise ValueError(f"path names the run {twice[0]} twice, but each seed counts once")
    return runs
