"""Runs a policy until its budget is spent or its value is known well enough."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from numpy.random import SeedSequence

from gym_loop._checks import as_count, as_number, as_positive, as_probability
from gym_loop._core.kernel import as_flag
from gym_loop._core.states import Names, StateFn, to_states
from gym_loop._estimators.base import estimate_with, kernel_of, settings_of
from gym_loop._estimators.choice import EstimatorLike, first_gamma, make_estimator, refuse_instance
from gym_loop._estimators.td import TDEstimator
from gym_loop._measurement import Evaluation, Interrupted, Measurement
from gym_loop._policies.choice import model_gamma
from gym_loop._results import details, with_notes
from gym_loop._rollout.parallel import as_workers, running
from gym_loop._rollout.rollout import Plan, Stretch
from gym_loop._sources.envs import refuse_double_feed
from gym_loop._stats.action_values import ActionValues
from gym_loop._stats.actions import action_values
from gym_loop._stats.intervals import Interval
from gym_loop._trajectory import Keeper, steps_of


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
    n_episodes: int | None = None,
    keep_steps: int = 1_000_000,
    label_fn: Callable[[Any], str] | None = None,
) -> Evaluation:
    """Run a policy, and estimate its discounted value in every state that it visits.

    Where observations are continuous, it gives the start value and the episode averages alone.

    Args:
        policy: Anything with SB3's ``predict``; a function from observation to action; an array of
            actions (S,) or probabilities (S, A); a dict from state to an action or to
            their chances; or ``"random"``.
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
        n_episodes: Stop once this many episodes count, shared out over sub-environments as SB3
            does. ``n_steps`` is still the cap.
        keep_steps: Keep this many of the latest steps, as ``trajectory`` and for the Markov check.
        label_fn: Names a state in tables, notes and plots. It changes no number.

    Raises:
        Interrupted: On Ctrl-C. It is a ``KeyboardInterrupt`` that holds the result so far.

    Example:
        >>> result = evaluate([1] * 6, "gym_loop/RiverSwim-v0", gamma=0.9, seed=0)
        >>> round(result[5].value)
        3
    """
    wanted = Interval.parse(confidence, interval, return_range)
    n_steps, min_steps = as_count("n_steps", n_steps), as_count("min_steps", min_steps)
    n_jobs = as_workers(n_jobs)
    n_episodes = None if n_episodes is None else as_count("n_episodes", n_episodes, 1)
    states = None if states is None else to_states(states)
    made = make_estimator(estimator, gamma, states, model_gamma=model_gamma(policy))
    estimate_with(made, wanted)  # What it cannot give shows now, not after the run.
    if precision is not None:
        precision = as_positive("precision", precision)
        if isinstance(made, TDEstimator):
            raise ValueError(f"TD has no intervals, so it cannot reach precision={precision}")
    if n_jobs > 1:
        refuse_instance(estimator, f"n_jobs={n_jobs}")
        try:  # The order in which the workers' steps come must not matter.
            made.merge(make_estimator(estimator, made.gamma, states))
        except (TypeError, ValueError) as error:
            raise ValueError(f"n_jobs={n_jobs} must merge the workers' data, but {error}") from None

    plan = Plan(
        policy,
        env,
        state_fn,
        as_flag("deterministic", deterministic),
        None if cache_policy is None else as_flag("cache_policy", cache_policy),
        n_steps,
        n_episodes,
        needs_states=bool(settings_of(made).get("states")),
    )
    first_look = min_steps if precision and not (n_episodes and n_jobs > 1) else n_steps
    seen = Measurement(made, wanted, keep_steps, Names(label_fn))
    with running(plan, seed, n_jobs, progress_bar) as (run, progress):
        refuse_double_feed(run.env, made)
        kernel_of(made).history.aliased |= state_fn is not None
        try:
            for goal in _looks(n_steps, first_look, n_jobs):
                run.run_to(goal, seen.consume, progress)
                values, source = seen.values(run.notes())
                converged = precision is not None and values.start.half_width <= precision
                if run.finished or (converged and not details(values).doubts):
                    break
        except KeyboardInterrupt:
            notes = [f"Interrupted after {run.n_steps:,} of {n_steps:,} steps.", *run.notes()]
            raise Interrupted(seen.result(*seen.values(notes), False, notes)) from None
    notes = run.notes()
    if precision and not converged:
        notes.append(f"The budget ran out before the precision {precision:g} was reached.")
    if n_episodes and not (run.finished or converged):
        notes.append(f"The budget ran out before {n_episodes:,} episodes had ended: raise n_steps.")
    return seen.result(values, source, converged, notes)


def _looks(n_steps: int, first: int, n_jobs: int) -> Iterator[int]:
    """When to look at the precision. Workers start afresh after each look, so they get fewer."""
    goal = first
    while goal < n_steps:
        yield goal
        goal += max(goal // (10 if n_jobs == 1 else 2), 100)
    yield n_steps


def evaluate_actions(
    policy: Any,
    env: Any,
    *,
    explore: float = 0.2,
    gamma: float | None = None,
    n_steps: int = 100_000,
    deterministic: bool = True,
    state_fn: StateFn | None = None,
    confidence: float = 0.95,
    seed: int | SeedSequence | None = None,
    n_jobs: int = 1,
    label_fn: Callable[[Any], str] | None = None,
    progress_bar: bool = False,
) -> ActionValues:
    """The value of each action, the policy's costliest mistakes, and what mending each would gain.

    Each step takes a random allowed action with the chance ``explore``. The results are those of
    the policy itself. The other arguments are as for `evaluate`; actions must be discrete.

    Raises:
        Interrupted: On Ctrl-C, with the result so far.

    Example:
        >>> timid = [1, 1, 1, 1, 1, 0]
        >>> result = evaluate_actions(timid, "gym_loop/RiverSwim-v0", seed=0)
        >>> result.mistakes[0].state, result.mistakes[0].better
        (5, 1)
    """
    if not 0 <= as_number("explore", explore) <= 1:
        raise ValueError(f"explore must be a chance from 0 to 1, got {explore!r}")
    gamma, names = first_gamma(gamma, model_gamma(policy)), Names(label_fn)
    confidence, n_steps = as_probability("confidence", confidence), as_count("n_steps", n_steps)
    deterministic, keeper = as_flag("deterministic", deterministic), Keeper(n_steps)
    plan = Plan(
        policy,
        env,
        state_fn,
        deterministic,
        None,
        n_steps,
        needs_states=True,
        explore=float(explore),
    )

    def consume(run: int, bunch: list[Stretch]) -> None:
        for number, stretch in enumerate(bunch):
            keeper.add(run, number, stretch.steps)

    def result(*notes: str) -> ActionValues:
        found = action_values(
            steps_of(keeper.trajectory()),
            gamma,
            confidence,
            names,
            policy,
            detours=run.detours,
            state_fn=state_fn,
            notes=(*notes, *run.notes()),
        )
        return replace(found, values=with_notes(found.values, [], aliased=state_fn is not None))

    with running(plan, seed, as_workers(n_jobs), progress_bar) as (run, progress):
        try:
            run.run_to(n_steps, consume, progress)
        except KeyboardInterrupt:
            raise Interrupted(
                result(f"Interrupted after {run.n_steps:,} of {n_steps:,} steps.")
            ) from None
    return result()
