"""The experiments of Dai and Walter's paper, on RiverSwim."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import joblib
import numpy as np
from tqdm import tqdm

from gym_loop._base.checks import Array, as_count, as_seeds
from gym_loop._envs.river_swim import RIGHT, RiverSwim
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kinds import LoopEstimator, ModelBasedEstimator, TDEstimator
from gym_loop._theory.process import MarkovRewardProcess

GAMMAS = (0.9, 0.99)
_STATES = range(6)
ESTIMATORS: dict[str, Callable[[float], Estimator]] = {
    "loop": LoopEstimator,
    "model": partial(ModelBasedEstimator, states=_STATES, smoothing=1.0),
    "TD(0)": TDEstimator,
    "TD(10)": partial(TDEstimator, k=10),
    "TD(0)*": partial(TDEstimator, step_exponent=0.5),
}
_LOOKS = 16


@dataclass(frozen=True)
class Reproduction:
    """The outcome of all runs.

    Attributes:
        steps: When the estimates were read.
        errors: |v̂ − v| / max v, by run, gamma, estimator, look and state.
        taus: Each state's maximal hitting time.
    """

    steps: Array
    errors: Array
    taus: Array

    @property
    def worst(self) -> Array:
        """The error of the worst state, by run, gamma, estimator and look."""
        return np.asarray(self.errors.max(axis=-1))

    @property
    def loop_errors(self) -> Array:
        """The loop estimator's final errors, by run, gamma and state."""
        return self.errors[:, :, 0, -1]

    def table(self) -> str:
        """The final worst errors, in Markdown."""
        final = self.worst[..., -1]
        means, stderrs = final.mean(axis=0), final.std(axis=0, ddof=1) / np.sqrt(len(final))
        rows = [["gamma", *ESTIMATORS], ["---"] * (len(ESTIMATORS) + 1)]
        for gamma, *cells in zip(GAMMAS, means, stderrs, strict=True):
            rows.append([str(gamma), *(f"{m:.4f} ± {s:.4f}" for m, s in zip(*cells, strict=True))])
        lines = [f"| {row[0]:5} | {' | '.join(f'{x:15}' for x in row[1:])} |" for row in rows]
        fits = [np.corrcoef(np.sqrt(self.taus), e)[0, 1] for e in self.loop_errors.mean(axis=0)]
        return "\n".join(
            [
                f"Worst relative error after {self.steps[-1]:,} steps: mean of {len(final)} runs "
                "± its standard error.\n",
                *lines,
                f"\nCorrelation of the loop error with √τ: {fits[0]:.3f} and {fits[1]:.3f}.",
                "TD follows its definition; the authors' code bootstraps one step later.",
            ]
        )


def reproduce(runs: int, n_steps: int, seed: int, n_jobs: int, progress_bar: bool) -> Reproduction:
    runs, n_steps = as_count("runs", runs, 2), as_count("n_steps", n_steps, 1)
    steps = np.unique(np.geomspace(min(100, n_steps), n_steps, _LOOKS).round().astype(int))
    river = MarkovRewardProcess.from_env(RiverSwim(), [RIGHT] * len(_STATES))
    errors = joblib.Parallel(n_jobs, return_as="generator")(
        joblib.delayed(_run)(river, steps, run_seed) for run_seed in as_seeds(seed).spawn(runs)
    )
    errors = list(tqdm(errors, total=runs, unit="run", disable=not progress_bar))
    return Reproduction(steps, np.array(errors), river.max_hitting_times())


def _run(river: MarkovRewardProcess, steps: Array, seed: Any) -> Array:
    """One trajectory, shown to every estimator. As in the paper, no estimate counts as 0."""
    trajectory = river.sample(steps[-1], seed)
    errors = np.empty((len(GAMMAS), len(ESTIMATORS), len(steps), len(_STATES)))
    for g, gamma in enumerate(GAMMAS):
        truth = river.values(gamma)
        for e, make in enumerate(ESTIMATORS.values()):
            estimator = make(gamma)
            for look, (first, last) in enumerate(pairwise([0, *steps])):
                estimator.update_batch(*(column[first:last] for column in trajectory))
                values = np.nan_to_num([estimator.value(state) for state in _STATES])
                errors[g, e, look] = np.abs(values - truth) / truth.max()
    return errors
