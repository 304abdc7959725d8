"""Runs a policy until its budget is spent or its value is known well enough."""

from collections.abc import Iterable, Iterator
from typing import Any

import joblib
from numpy.random import SeedSequence
from tqdm import tqdm

from gym_loop._checks import as_count, as_flag, as_number, as_positive, as_seeds
from gym_loop._estimators.choice import Choice, EstimatorLike
from gym_loop._estimators.td import TDEstimator
from gym_loop._evaluation.evaluation import Evaluation, Interrupted
from gym_loop._evaluation.parallel import ParallelRollout
from gym_loop._evaluation.rollout import Job, Rollout
from gym_loop._inference.intervals import Request
from gym_loop._policies.choice import model_gamma
from gym_loop._states import StateFn


def evaluate(
    policy: Any,
    env: Any,
    *,
    gamma: float | None = None,
    n_steps: int = 100_000,
    precision: float | None = None,
    min_steps: int = 10_000,
    deterministic: bool = True,
    estimator: EstimatorLike = "loop",
    states: Iterable[Any] | None = None,
    state_fn: StateFn | None = None,
    confidence: float = 0.95,
    interval: str = "normal",
    return_range: tuple[float, float] | None = None,
    seed: int | SeedSequence | None = None,
    n_jobs: int = 1,
    cache_policy: bool | None = None,
    progress_bar: bool = False,
) -> Evaluation:
    """Run a policy, and estimate its discounted value in every state that it visits.

    Args:
        policy: Anything with SB3's ``predict``; a function from observation to action; an array of
            actions (S,) or probabilities (S, A); a dict from state to action; or ``"random"``.
        env: An id, an ``Env``, a ``VectorEnv``, an SB3 ``VecEnv``, or a function that makes one.
        gamma: The discount factor; by default the estimator's, else the SB3 model's, else 0.99.
        n_steps: The whole budget, over all sub-environments and workers.
        precision: Stop early once the start value's half-width is this small.
        min_steps: Do not stop before this, since a short run may have missed a rare reward.
        deterministic: Passed to ``predict``.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator, which is fed as it is.
        states: Estimate only these states.
        state_fn: Gives the state of an observation: a feature, or the cell of a grid.
        confidence: The level of the intervals.
        interval: ``"normal"``, or ``"guaranteed"``, which needs ``return_range``.
        return_range: A range ``(low, high)`` that holds every possible discounted return.
        seed: The policy's, the environment's and each worker's seeds are spawned from it.
        n_jobs: The number of joblib workers; −1 for one per core.
        cache_policy: Whether to ask the policy only once per observation. By default that is done
            for the SB3 models that are known to depend on the observation alone.
        progress_bar: Whether to show one, on stderr.

    Raises:
        Interrupted: On Ctrl-C. It is a ``KeyboardInterrupt`` that holds the result so far.

    Example:
        >>> result = evaluate([1] * 6, "gym_loop/RiverSwim-v0", gamma=0.9, seed=0)
        >>> round(result[5].value)
        3
    """
    request = Request.parse(confidence, interval, return_range)
    n_steps, min_steps = as_count("n_steps", n_steps), as_count("min_steps", min_steps)
    seeds, n_jobs = as_seeds(seed), _as_workers(n_jobs)
    job = Job(
        policy,
        env,
        Choice.parse(estimator, gamma, states),
        model_gamma(policy),
        state_fn,
        as_flag("deterministic", deterministic),
        None if cache_policy is None else as_flag("cache_policy", cache_policy),
    )
    (sample := job.new_estimator())._check_request(request)
    if precision is not None:
        precision = as_positive("precision", precision)
        if isinstance(sample, TDEstimator):
            raise ValueError(f"TD has no intervals, so it cannot reach precision={precision}")

    opening: Any = (
        Rollout.open(job, seeds, seed_env=seed is not None)
        if n_jobs == 1
        else ParallelRollout.open(job, seeds, n_jobs)
    )
    with opening as run, tqdm(total=n_steps, unit="step", disable=not progress_bar) as bar:
        try:
            for goal in _looks(n_steps, min_steps if precision else n_steps, n_jobs):
                run.run_to(goal, bar.update)
                values = run.estimator._estimate(request)
                if converged := precision is not None and values.start.half_width <= precision:
                    break
        except KeyboardInterrupt:
            notes = [f"Interrupted after {run.n_steps:,} of {n_steps:,} steps.", *run.notes()]
            values = run.estimator._estimate(request)
            partial = Evaluation(values, run.estimator, run.episodes.totals, False, notes)
            raise Interrupted(partial) from None
    notes = run.notes()
    if precision and not converged:
        notes.append(f"The budget ran out before the precision {precision:g} was reached.")
    return Evaluation(values, run.estimator, run.episodes.totals, converged, notes)


def _looks(n_steps: int, first: int, n_jobs: int) -> Iterator[int]:
    """When to look at the precision. Workers start afresh after each look, so they get fewer."""
    goal = first
    while goal < n_steps:
        yield goal
        goal += max(goal // (10 if n_jobs == 1 else 2), 100)
    yield n_steps


def _as_workers(n_jobs: int) -> int:
    negative = as_number("n_jobs", n_jobs) < 0
    return as_count("n_jobs", joblib.effective_n_jobs(n_jobs) if negative else n_jobs, 1)
