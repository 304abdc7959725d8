"""The paper's two figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gym_loop._plots import BLUE, PALETTE
from gym_loop._theory.paper import ESTIMATORS, GAMMAS, Reproduction


def figure_1(outcome: Reproduction) -> Figure:
    """Each state's loop error against √τ."""
    figure, panels = _panels()
    roots = np.sqrt(outcome.taus)
    for ax, errors in zip(panels, outcome.loop_errors.swapaxes(0, 1), strict=True):
        mean, ends = errors.mean(axis=0), np.array([0, roots.max() * 1.05])
        ax.plot(ends, np.polyval(np.polyfit(roots, mean, 1), ends), "--", color="0.6", label="fit")
        spread = errors.std(axis=0)
        ax.errorbar(roots, mean, spread, fmt="o", color=BLUE, capsize=3, label="mean ± deviation")
        for state, (root, top) in enumerate(zip(roots, mean + spread, strict=True)):
            shift = {3: -5, 5: 3}.get(state, 0)  # These two stand close to state 4.
            ax.annotate(str(state), (root, top), (shift - 3, 3), textcoords="offset points")
        ax.set_xlabel("√τ of the state")
        ax.margins(y=0.1)
    panels[0].set_ylabel(f"|v̂ − v| / max v after {outcome.steps[-1]:,} steps")
    panels[0].legend()
    return figure


def figure_2(outcome: Reproduction) -> Figure:
    """Each estimator's worst error against the number of steps."""
    (figure, panels), steps = _panels(), outcome.steps
    for ax, errors in zip(panels, outcome.worst.swapaxes(0, 1), strict=True):
        looks = zip(ESTIMATORS, errors.mean(0), errors.std(0), PALETTE, "osv^D", strict=False)
        for name, mean, spread, colour, marker in looks:
            ax.loglog(steps, mean, color=colour, marker=marker, ms=3.5, label=name)
            ax.fill_between(steps, mean - spread, mean + spread, color=colour, alpha=0.15, lw=0)
        ax.set_xlabel("steps")
    panels[0].set_ylabel("max |v̂ − v| / max v, mean ± deviation")
    panels[0].legend()
    return figure


def _panels() -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, 3.8), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(GAMMAS), sharey=True)
    for ax, gamma in zip(panels, GAMMAS, strict=True):
        ax.set_title(f"γ = {gamma}")
        ax.grid(alpha=0.3)
    return figure, panels
