"""The wrapper for one environment, and what it shares with the vector one."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.core import ActType, ObsType

from gym_loop._estimators.arguments import EstimatorLike, make_estimator
from gym_loop._estimators.base import Estimator
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording import view_of
from gym_loop._recording.envs import check_state_fn, layers, refuse_double_feed
from gym_loop._sources.live import LiveRun
from gym_loop._steps.states import StateFn, to_states


class Recording(gym.utils.RecordConstructorArgs):
    """The base of both wrappers. It checks the options, and holds the estimator and recorders."""

    estimator: Estimator

    def __init__(self, env: Any, **options: Any) -> None:
        if options["states"] is not None:
            options["states"] = list(to_states(options["states"]))
        state_fn, stats_key = options["state_fn"], options["stats_key"]
        view = view_of(env)
        check_state_fn(state_fn)
        if not isinstance(stats_key, str):
            raise TypeError(f"stats_key must be a string, got {stats_key!r}")
        self._stats_key = stats_key
        self._check_key([inner._stats_key for inner in layers(env) if isinstance(inner, Recording)])
        names = ("estimator", "gamma", "states", "window")
        self.estimator = make_estimator(*(options[name] for name in names))
        refuse_double_feed(env, self.estimator)
        self._run = LiveRun(self.estimator, options["keep_steps"])
        self._recorders = self._run.recorders(view.origin(state_fn), view.n_envs)
        # An estimator that is given must be the one that is fed, not a copy.
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **options)

    @property
    def trajectory(self) -> Trajectory | None:
        """The latest steps; None if nothing is kept."""
        return self._run.trajectory()

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value with its interval.

        Args:
            confidence: The confidence level of the intervals.
            interval: The kind of interval: ``"normal"``, or ``"guaranteed"``, which holds for all
                states and at all times at once, and needs ``return_range``.
            return_range: A range ``(low, high)`` that holds every possible discounted return. The
                intervals then allow for any outcome in it.
        """
        return self._run.estimate(Interval.parse(confidence, interval, return_range))

    def _check_key(self, taken: Iterable[str]) -> None:
        if self._stats_key in taken:
            raise ValueError(
                f"info already has the key {self._stats_key!r}: give this wrapper another stats_key"
            )


class RecordStateValues(gym.Wrapper[ObsType, ActType, ObsType, ActType], Recording):
    """Estimates the state values of whatever policy acts, and puts them in ``info``.

    Each reset and step has ``info["state_value"] == {"value": float, "count": int}`` for the
    observation returned with it: NaN and 0 while there is no data, 0.0 and 0 on termination.

    Args:
        env: The environment.
        gamma: The discount factor; by default the estimator's, else 0.99.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator, which is fed as it is.
        states: Estimate only these states, in constant memory.
        state_fn: A function from an observation to a discrete state, such as the cell of a grid.
        window: Rest on about this many of the latest steps. A policy that is learning needs it, or
            ``info`` has the mean over all the policies that have acted.
        stats_key: The key in ``info``.
        keep_steps: How many of the latest steps to keep, as ``trajectory``. By default 100,000, or
            fewer where their distinct states take over 4 MB. With ``states``, none are kept.

    Attributes:
        estimator: The estimator. From an outer wrapper, use ``env.get_wrapper_attr("estimator")``.

    Example:
        >>> env = RecordStateValues(gym.make("gym_loop/RiverSwim-v0"), gamma=0.9)
        >>> _ = env.reset(seed=0)
        >>> env.step(0)[-1]["state_value"]  # Staying at the river's mouth pays 1/600 a step.
        {'value': 0.0166..., 'count': 1}
    """

    def __init__(
        self,
        env: gym.Env[ObsType, ActType],
        gamma: float | None = None,
        *,
        estimator: EstimatorLike = "loop",
        states: Iterable[Any] | None = None,
        state_fn: StateFn | None = None,
        window: int | None = None,
        stats_key: str = "state_value",
        keep_steps: int | None = None,
    ) -> None:
        if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):
            raise TypeError(
                f"env must be one environment, as gym.make returns, got {env!r}. For a vector "
                "environment, use gym_loop.vector.RecordStateValues, or gym_loop.sb3 for SB3's"
            )
        Recording.__init__(
            self,
            env,
            gamma=gamma,
            estimator=estimator,
            states=states,
            state_fn=state_fn,
            window=window,
            stats_key=stats_key,
            keep_steps=keep_steps,
        )
        gym.Wrapper.__init__(self, env)
        (self._recorder,) = self._recorders
        self._resets_itself = any(
            isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env)
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsType, dict[str, Any]]:
        """Reset the environment. What was learnt is kept."""
        observation, info = self.env.reset(seed=seed, options=options)
        if self._stats_key in info:
            self._check_key(info)
        return observation, self._recorder.watch_reset(observation, info, self._stats_key)

    def step(self, action: ActType) -> tuple[ObsType, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, and learn from the transition."""
        try:
            outcome = self.env.step(action)
        except BaseException:
            self._recorder.state = None  # It may have moved.
            raise
        return self._recorder.watch(action, outcome, self._stats_key, self._resets_itself)
