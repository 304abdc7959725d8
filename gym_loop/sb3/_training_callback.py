"""The callback that measures the policy which collects the training data."""

import importlib
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_loop._checks import as_count
from gym_loop._core.states import StateFn, to_states
from gym_loop._core.steps import Origin
from gym_loop._estimators import Estimator, EstimatorLike, make_estimator
from gym_loop._notes import Note
from gym_loop._results import StateValues
from gym_loop._sources.envs import check_observations, refuse_double_feed, refuse_shared_env
from gym_loop._sources.recorder import Recorder
from gym_loop._sources.wrapper import kept, recorders_for
from gym_loop._trajectory import Trajectory, buffer_for
from gym_loop.sb3 import _logging
from gym_loop.sb3._vec_env import VecEnvRecorder

_GROUP = "state_value"


class _Default(int):
    """A default that can be told from the same number when a user gives it."""


_DEFAULT_WINDOW = _Default(20_000)


class StateValueCallback(BaseCallback):
    """Measures the policy that collects the training data, exploration included, at no extra steps.

    It logs ``state_value/start``, ``start_low``, ``start_high``, ``n_states``, ``critic_bias`` and
    ``critic_rmse``, and leaves out a metric that it does not have.

    Args:
        gamma: The discount factor; by default the estimator's, else the model's.
        window: Rest on about this many of the latest timesteps; None for all.
        log_freq: Record every this many timesteps.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator. The last three have their own window, or none.
        states: Estimate only these states.
        state_fn: Gives the state of a raw observation.
        verbose: From 1 on, print the start value at each record.
        plot: Whether to send the value plot to TensorBoard too, as ``state_value/values``.
        keep_steps: Keep this many of the latest steps, as ``trajectory``.
    """

    def __init__(
        self,
        gamma: float | None = None,
        *,
        window: int | None = _DEFAULT_WINDOW,
        log_freq: int = 1_000,
        estimator: EstimatorLike = "loop",
        states: Iterable[Any] | None = None,
        state_fn: StateFn | None = None,
        verbose: int = 0,
        plot: bool = False,
        keep_steps: int = 0,
    ) -> None:
        super().__init__(verbose)
        self._new_estimator = partial(
            make_estimator,
            estimator,
            gamma,
            None if states is None else to_states(states),
            None if isinstance(window, _Default) else window,
            default_window=window,
        )
        self._keep_steps = keep_steps
        self._buffer = buffer_for(self._new_estimator(), keep_steps)  # Contradictions show now.
        self._recorders: list[Recorder] = []
        self._notes: list[Note] = []
        self._n_runs = 0
        self._log_freq = as_count("log_freq", log_freq, 1)
        self._state_fn, self._plot = state_fn, plot
        if plot:
            importlib.import_module("gym_loop.plotting")  # Without matplotlib, fail now.
        self._estimator = estimator if isinstance(estimator, Estimator) else None
        self._watched: Any = None
        self._left_off: tuple[Any, int, Any] = (None, 0, None)

    @property
    def estimator(self) -> Estimator:
        """The estimator. It lasts over calls of ``learn`` on one model."""
        if self._estimator is None:
            raise AttributeError(
                "there is no estimator yet: pass the callback to model.learn first"
            )
        return self._estimator

    @property
    def trajectory(self) -> Trajectory | None:
        """The latest ``keep_steps`` steps; None if nothing is kept."""
        estimator = self._estimator or self._new_estimator()
        return kept(self._buffer, self._recorders, estimator, tuple(self._notes))

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value with its interval: the estimator's own ``estimate``."""
        values = self.estimator.estimate(
            confidence=confidence, interval=interval, return_range=return_range
        )
        return values._with_notes(*self._notes)

    def _init_callback(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise TypeError(
                f"{type(self.model).__name__} does not show its steps to callbacks: use "
                "StateValueEvalCallback"
            )
        if self.model is not self._watched:
            gamma = getattr(self.model, "gamma", None)
            self._estimator = self._new_estimator(model_gamma=gamma)
            self._buffer = buffer_for(self._estimator, self._keep_steps)
            self._watched, self._left_off, self._notes = self.model, (None, 0, None), []
        refuse_double_feed(self.training_env, self.estimator)
        refuse_shared_env(self.training_env)

    def _on_training_start(self) -> None:
        if self.parent is not None:
            raise ValueError(
                "StateValueCallback must see every step, so it cannot go inside "
                f"{type(self.parent).__name__}: set log_freq instead"
            )
        model, env = self.model, self.training_env
        last_env, last_timestep, last_starts = self._left_off
        unmoved = model.num_timesteps == last_timestep
        # SB3 says nothing of a reset, but it replaces `_last_episode_starts` at each.
        was_reset = model.num_timesteps == 0 or (
            unmoved and model._last_episode_starts is not last_starts
        )
        if env is not last_env or not (was_reset or unmoved):
            # New recorders join at the first step, since `_last_obs` is stale after an early stop.
            self._recorder = VecEnvRecorder(env)
            if self._recorder.raw.obstacle:
                raise ValueError(self._recorder.raw.obstacle)
            space = self._recorder.raw.space
            check_observations(space, self._state_fn)
            for recorder in self._recorders:
                recorder.flush()
            self._n_runs += 1
            origin = Origin(space, env.action_space, self._state_fn)
            self._recorders = self._recorder.recorders = recorders_for(
                origin, env.num_envs, self.estimator, self._buffer, self._n_runs
            )
        if was_reset:
            with self.estimator._kernel.lock:
                self._recorder.reset(model._last_obs)
        self._left_off = (None, 0, None)  # So it stays if training ends in an exception.
        self._next_log = self._first_log = self._after(model.num_timesteps)

    def _on_step(self) -> bool:
        step = self.locals
        with self.estimator._kernel.lock:
            self._recorder.step(
                step.get("actions"), step["new_obs"], step["rewards"], step["dones"], step["infos"]
            )
        for note in self._recorder.notes:
            if note not in self._notes:  # The logger cannot show it.
                self._notes.append(note)
                warnings.warn(note, stacklevel=2)
        if self.num_timesteps >= self._next_log:
            self._record()
            # These dump only when an episode ends, which may be never.
            if isinstance(self.model, OffPolicyAlgorithm):
                _logging.write(self.logger, _GROUP, self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        model = self.model
        self._left_off = (self.training_env, model.num_timesteps, model._last_episode_starts)
        if self._next_log == self._first_log:
            self._record()
        _logging.write(self.logger, _GROUP, self.num_timesteps)

    def _after(self, timestep: int) -> int:
        return (timestep // self._log_freq + 1) * self._log_freq

    def _record(self) -> None:
        self._next_log = self._after(self.num_timesteps)
        result = self.estimate()
        warming_up = self.num_timesteps <= getattr(self.model, "learning_starts", 0)
        epsilon = 1.0 if warming_up else getattr(self.model, "exploration_rate", 0.0)
        _logging.record(self.logger, _GROUP, _logging.metrics_of(self.model, result, epsilon))
        if self._plot:
            _logging.record_plot(self.logger, _GROUP, result, self.training_env)
        if self.verbose >= 1:
            print(f"Timestep {self.num_timesteps:,}: start value {result.start}")
