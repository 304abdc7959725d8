"""Runs a policy until its budget is spent or its value is known well enough."""

from collections.abc import Callable, Iterable
from typing import Any

from numpy.random import SeedSequence

from gym_loop._estimators.arguments import EstimatorLike
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.evaluator import Evaluator
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.user_metrics import MetricsLike
from gym_loop._saved import open_policy
from gym_loop._steps.states import StateFn


def evaluate(
    policy: Any,
    env: Any,
    *,
    gamma: float | None = None,
    n_steps: int = Options.n_steps,
    precision: float | None = None,
    precision_of: str = Options.precision_of,
    min_steps: int = Options.min_steps,
    deterministic: bool = True,
    estimator: EstimatorLike = Options.estimator,
    states: Iterable[Any] | None = None,
    state_fn: StateFn | None = None,
    confidence: float = Options.confidence,
    interval: str = Options.interval,
    return_range: tuple[float, float] | None = None,
    seed: int | SeedSequence | None = None,
    n_jobs: int = 1,
    cache_policy: bool | None = None,
    progress_bar: bool = False,
    n_episodes: int | None = None,
    keep_steps: int = Options.keep_steps,
    label_fn: Callable[[Any], str] | None = None,
    n_envs: int = 1,
    metrics: MetricsLike = None,
) -> Evaluation:
    """Run a policy, and estimate its discounted value in every state that it visits.

    Where observations are continuous, it gives the start value and the episode averages alone.

    Args:
        policy: The policy, in one of these forms: anything with SB3's ``predict``; a function from
            an observation to an action; an array with an action, or a row of probabilities, for
            each state; a dict from a state to an action, or to a dict of probabilities;
            ``"random"``; or the path of a saved SB3 model or of an ``.npy`` array. Loading a model
            runs its pickled code, so load only files that you trust.
        env: A Gymnasium id, an ``Env``, a ``VectorEnv``, an SB3 ``VecEnv``, or a function that
            makes one. An environment that you pass is reset, and is left open.
        gamma: The discount factor. By default it is the estimator's, or else the SB3 model's, or
            else 0.99.
        n_steps: The most steps to take, over all sub-environments and workers.
        precision: Stop early once the half-width of an interval is this small.
        precision_of: The estimate that ``precision`` is of: the start ``"value"``, an average over
            episodes such as ``"episode_return"``, or the name of one of ``metrics``.
        min_steps: The steps to take before ``precision`` may stop the run, since a short run may
            have missed a rare reward.
        deterministic: It is passed to a model's ``predict``.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator, which is fed as it is.
        states: Estimate only these states, in constant memory. No steps are then kept.
        state_fn: A function from an observation to a discrete state, such as the cell of a grid.
        confidence: The confidence level of the intervals.
        interval: The kind of interval: ``"normal"``, or ``"guaranteed"``, which holds for all
            states and at all times at once, and needs ``return_range``.
        return_range: A range ``(low, high)`` that holds every possible discounted return. The
            intervals of the values then allow for any outcome in it.
        seed: The seed from which those of the policy, the environment and each worker are spawned.
        n_jobs: The number of joblib workers, or −1 for one on each core.
        cache_policy: Whether to ask the policy only once for each observation. By default that is
            done for the SB3 models that are known to depend on the observation alone.
        progress_bar: Whether to show a progress bar on stderr.
        n_episodes: Stop after this many episodes, which the sub-environments share as in SB3.
            ``n_steps`` is still the limit.
        keep_steps: How many of the latest steps to keep, as ``trajectory`` and for the Markov
            check.
        label_fn: A function that gives a state its name in tables, notes and plots. It changes no
            number.
        n_envs: How many copies of the environment to step together, so that a network is asked in
            batches. ``env`` must then be an id or a function.
        metrics: Your own numbers for each episode, to be averaged with intervals: a list of keys
            of the ``info`` of its last step, or a dict from a name to a key or to a function of
            that ``info``. There, ``info["episode"]`` always has the return ``"r"`` and the length
            ``"l"``. The name ``"success_rate"`` takes the place of ``info["is_success"]``.

    Raises:
        Interrupted: On Ctrl-C. It is a ``KeyboardInterrupt`` that holds the result so far.

    Example:
        >>> result = evaluate([1] * 6, "gym_loop/RiverSwim-v0", gamma=0.9, seed=0)
        >>> round(result[5].value)
        3
    """
    options = Options(
        gamma=gamma,
        n_steps=n_steps,
        precision=precision,
        precision_of=precision_of,
        min_steps=min_steps,
        deterministic=deterministic,
        estimator=estimator,
        states=states,
        state_fn=state_fn,
        confidence=confidence,
        interval=interval,
        return_range=return_range,
        n_jobs=n_jobs,
        cache_policy=cache_policy,
        progress_bar=progress_bar,
        n_episodes=n_episodes,
        keep_steps=keep_steps,
        label_fn=label_fn,
        n_envs=n_envs,
        metrics=metrics,
    )
    policy, env = open_policy(policy, env)
    return Evaluator(policy, env, options).evaluate(seed)
