"""Runs a policy until its budget is spent or its value is known well enough."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numpy.random import SeedSequence

from gym_loop._base.checks import as_count, as_flag, as_positive
from gym_loop._base.notes import START_VALUE, Note, doubting, has_code
from gym_loop._estimators import EstimatorLike, make_estimator, refuse_instance
from gym_loop._evaluate.evaluation import Evaluation, Interrupted
from gym_loop._evaluate.measurement import Measurement
from gym_loop._evaluate.rollout import Plan
from gym_loop._evaluate.run import as_workers, running
from gym_loop._intervals.interval import Interval
from gym_loop._policies import model_gamma
from gym_loop._recording.envs import refuse_double_feed
from gym_loop._steps.states import Names, StateFn, to_states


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
    n_envs: int = 1,
) -> Evaluation:
    """Run a policy, and estimate its discounted value in every state that it visits.

    Where observations are continuous, it gives the start value and the episode averages alone.

    Args:
        policy: Anything with SB3's ``predict``; a function from observation to action; an array of
            actions (S,) or probabilities (S, A); a dict from state to an action or to
            their probabilities; or ``"random"``.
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
        n_envs: Step this many copies of an id or a function together, so that a network is asked
            in batches.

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
    dry_run = made._estimate(wanted)  # What it cannot give shows now, not after the run.
    if precision is not None:
        precision = as_positive("precision", precision)
        if has_code(dry_run.notes, "no_intervals"):
            raise ValueError(
                f"{type(made).__name__} has no intervals, so it cannot reach precision={precision}"
            )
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
        needs_states=bool(made._settings.get("states")),
        n_envs=as_count("n_envs", n_envs, 1),
    )
    first_look = min_steps if precision and not (n_episodes and n_jobs > 1) else n_steps
    measurement = Measurement(made, wanted, keep_steps, Names(label_fn))
    with running(plan, seed, n_jobs, progress_bar) as (run, progress):
        refuse_double_feed(run.env, made)
        made._kernel.history.aliased |= state_fn is not None
        try:
            for goal in _looks(n_steps, first_look, n_jobs):
                run.run_to(goal, measurement.consume, progress)
                values, source = measurement.values(run.notes())
                precise = precision is not None and values.start.half_width <= precision
                if run.finished or (precise and not doubting(values.notes, START_VALUE)):
                    break
        except KeyboardInterrupt:
            values, source = measurement.values(run.notes())
            notes = [interrupted_note(run.n_steps, n_steps)]
            raise Interrupted(measurement.result(values, source, run.notes(), notes)) from None
    notes = []
    if precision and not precise:
        text = f"The budget ran out before the precision {precision:g} was reached: raise n_steps."
        notes.append(Note("budget_spent", text))
    if n_episodes and not (run.finished or precise):
        text = f"The budget ran out before {n_episodes:,} episodes had ended: raise n_steps."
        notes.append(Note("budget_spent", text))
    return measurement.result(values, source, run.notes(), notes, precise)


def interrupted_note(n_taken: int, n_steps: int) -> Note:
    return Note("interrupted", f"Interrupted after {n_taken:,} of {n_steps:,} steps.")


def _looks(n_steps: int, first: int, n_jobs: int) -> Iterator[int]:
    """When to look at the precision. Workers start afresh after each look, so they get fewer."""
    goal = first
    while goal < n_steps:
        yield goal
        goal += max(goal // (10 if n_jobs == 1 else 2), 100)
    yield n_steps
