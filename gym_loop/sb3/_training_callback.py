"""The callback that values the greedy policy and the exploring one from the training steps."""

import importlib
import math
import os
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_loop._base.checks import as_count, as_flag
from gym_loop._base.notes import Note
from gym_loop._estimators import Estimator, EstimatorLike, make_estimator
from gym_loop._intervals.results import NO_ESTIMATE, StateValues
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.trajectory import Trajectory, buffer_for
from gym_loop._recording.envs import check_observations, refuse_double_feed, refuse_shared_env
from gym_loop._recording.recorder import Recorder
from gym_loop._recording.sb3 import VecEnvRecorder, teaches_scaled_rewards
from gym_loop._sources.wrapper import kept, recorders_for
from gym_loop._steps.states import StateFn, to_states
from gym_loop.sb3 import _logging
from gym_loop.sb3._greedy import Greedy, greedy_obstacle

_GROUP = "state_value"
_MANY_STATES, _STEPS_PER_STATE = 1000, 2
_SCALED_NOTE = Note(
    "scaled_rewards",
    "The training rewards are those of NormalizeReward, so the values are in its units, which "
    "change as it learns. For the task's own, use VecNormalize instead.",
)


class _Default(int):
    """A default that can be told from the same number when a user gives it."""


_DEFAULT_WINDOW = _Default(20_000)


class StateValueCallback(BaseCallback):
    """Values the greedy policy, and the one that explores, at no extra steps.

    For the greedy policy, ``predict(deterministic=True)``, it logs ``state_value/greedy``,
    ``greedy_low`` and ``greedy_high``, from all training steps. For the policy that takes those
    steps it logs ``start``, ``start_low``, ``start_high``, ``n_states``, ``critic_bias`` and
    ``critic_rmse``, from the latest ``window``. It leaves out a metric that it does not have.

    Args:
        gamma: The discount factor; by default the estimator's, else the model's.
        window: Rest on about this many of the latest timesteps; None for all.
        log_freq: Record every this many timesteps.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator. The last three have their own window, or none.
        states: Estimate only these states.
        state_fn: Gives the state of a raw observation.
        verbose: From 1 on, print both start values at each record.
        plot: Whether to send the value plot to TensorBoard too, as ``state_value/values``.
        keep_steps: Keep this many of the latest steps, as ``trajectory``.
        greedy: Whether to value the greedy policy. None: wherever that can be done, which takes
            discrete actions and no memory, unless ``states`` is given. True: raise where it cannot.
        log_path: A folder for the history, ``training.npz``, which `plot_history` draws.
        best_model_save_path: A folder for ``best_model.zip``, the best greedy policy so far, and
            its ``VecNormalize`` statistics.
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
        greedy: bool | None = None,
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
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
        self._wants_greedy = None if greedy is None else as_flag("greedy", greedy)
        if best_model_save_path is not None:
            if self._wants_greedy is False:
                raise ValueError(
                    "best_model_save_path keeps the best greedy policy, got greedy=False"
                )
            self._wants_greedy = True
        self._log_path, self._save_path = log_path, best_model_save_path
        self._greedy: Greedy | None = None
        self._no_greedy = "the callback has not been passed to model.learn yet"
        self._history: list[dict[str, float]] = []
        self._next_look = 0
        self._put_off: bool = False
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

    @property
    def best_value(self) -> float:
        """The saved model's start value, as all steps so far give it; -inf until there is one."""
        return self._greedy.best_value if self._greedy else -math.inf

    @property
    def best_timestep(self) -> int | None:
        """When that model was saved; None until there is one."""
        return self._greedy.best_timestep if self._greedy else None

    def action_values(self) -> ActionValues:
        """The values and mistakes of the greedy policy as it is now, from all training steps."""
        if self._greedy is None or self._greedy.obstacle:
            raise _no_greedy(self._greedy.obstacle if self._greedy else self._no_greedy)
        self._flush()
        return self._greedy.action_values(self._notes)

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
            self._recorders, self._history, self._next_look = [], [], 0
            self._greedy = self._new_greedy()
        for folder in (self._log_path, self._save_path):
            if folder is not None:
                os.makedirs(folder, exist_ok=True)
        refuse_double_feed(self.training_env, self.estimator)
        refuse_shared_env(self.training_env)

    def _new_greedy(self) -> Greedy | None:
        self._no_greedy = greedy_obstacle(self.model)
        if self._no_greedy and self._wants_greedy:
            raise _no_greedy(self._no_greedy)
        if self._wants_greedy is False:
            self._no_greedy = "greedy is False"
        elif self._wants_greedy is None and self.estimator._settings.get("states"):
            self._no_greedy = "states= turns that off, to save memory: pass greedy=True as well"
        return (
            None if self._no_greedy else Greedy(self.model, self.estimator.gamma, self._save_path)
        )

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
            if teaches_scaled_rewards(env):
                self._recorder.notes.append(_SCALED_NOTE)
            space = self._recorder.raw.space
            check_observations(space, self._state_fn)
            self._flush()
            self._n_runs += 1
            origin = self._recorder.view.origin(self._state_fn)
            self._recorders = self._recorder.recorders = recorders_for(
                origin, env.num_envs, self.estimator, [self._buffer, self._greedy], self._n_runs
            )
        if was_reset:
            with self.estimator._kernel.lock:
                self._recorder.reset(model._last_obs)
            self._show_observations()
        self._left_off = (None, 0, None)  # So it stays if training ends in an exception.
        self._next_log = self._first_log = self._after(model.num_timesteps)
        self._next_look = min(self._next_look, model.num_timesteps + self._look_gap())

    def _on_step(self) -> bool:
        step = self.locals
        if self._greedy and step.get("action_masks") is not None:
            self._greedy.see_masks([own.state for own in self._recorders], step["action_masks"])
        with self.estimator._kernel.lock:
            self._recorder.step(
                step.get("actions"), step["new_obs"], step["rewards"], step["dones"], step["infos"]
            )
        self._show_observations()
        for note in self._recorder.notes:
            if note not in self._notes:  # The logger cannot show it.
                self._notes.append(note)
                warnings.warn(note, stacklevel=2)
        if self.num_timesteps >= self._next_log and not self._can_wait():
            self._record()
            # These dump only when an episode ends, which may be never.
            if isinstance(self.model, OffPolicyAlgorithm):
                _logging.write(self.logger, _GROUP, self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        model = self.model
        self._left_off = (self.training_env, model.num_timesteps, model._last_episode_starts)
        if self._next_log == self._first_log or self._put_off:
            self._record()
        elif self._valuing() and (self._save_path or self._log_path):
            self._record(to_logger=False)  # The last update has changed the policy.
        _logging.write(self.logger, _GROUP, self.num_timesteps)
        if self._wants_greedy and (greedy := self._valuing()) and greedy.lacks:
            unsaved = self._save_path is not None and self.best_timestep is None
            so = ", so no model has been saved" if unsaved else ""
            warnings.warn(f"The greedy policy has no value yet{so}. {greedy.lacks}", stacklevel=2)

    def _after(self, timestep: int) -> int:
        return (timestep // self._log_freq + 1) * self._log_freq

    def _flush(self) -> None:
        with self.estimator._kernel.lock:
            for recorder in self._recorders:
                recorder.flush()

    def _valuing(self) -> Greedy | None:
        """What values the greedy policy, while it does. An obstacle that has shown stops it."""
        greedy = self._greedy
        if greedy and greedy.obstacle and not greedy.stopped:
            if self._wants_greedy:
                raise _no_greedy(greedy.obstacle)
            greedy.stop(f"It cannot be valued from these steps: {greedy.obstacle}.")
        return greedy if greedy and not greedy.stopped else None

    def _show_observations(self) -> None:
        if self._state_fn is not None and self._greedy and not self._greedy.obstacle:
            states = [recorder.state for recorder in self._recorders]
            self._greedy.see_observations(states, self._recorder.observations)

    def _can_wait(self) -> bool:
        """On-policy algorithms write once a rollout, so only its last record would be seen."""
        on_policy = isinstance(self.model, OnPolicyAlgorithm)
        if not (on_policy and self._valuing()) or self.verbose or self._log_path:
            return False
        calls_left = self.locals.get("n_rollout_steps", 0) - self.locals.get("n_steps", 0) - 1
        rollout_end = self.num_timesteps + calls_left * len(self._recorders)
        self._put_off = bool(self._after(self.num_timesteps) <= rollout_end)
        if self._put_off:
            self._next_log = self._after(self.num_timesteps)
        return self._put_off

    def _look_gap(self) -> int:
        """A look asks the network about every state, so with many of those it comes less often."""
        n_states = self._greedy.experience.n_states if self._greedy else 0
        return _STEPS_PER_STATE * n_states if n_states > _MANY_STATES else 0

    def _record(self, to_logger: bool = True) -> None:
        self._next_log, self._put_off = self._after(self.num_timesteps), False
        result, greedy, value = self.estimate(), self._valuing(), NO_ESTIMATE
        warming_up = self.num_timesteps <= getattr(self.model, "learning_starts", 0)
        epsilon = 1.0 if warming_up else getattr(self.model, "exploration_rate", 0.0)
        if greedy and to_logger and self.num_timesteps < self._next_look:
            metrics = _logging.metrics_of(None, result, epsilon)
        else:
            metrics = _logging.metrics_of(self.model, result, epsilon)
            if greedy:
                self._flush()
                value = greedy.look(self._notes)
                self._next_look = self.num_timesteps + self._look_gap()
                self._valuing()
        metrics |= {"greedy": value.value, "greedy_low": value.low, "greedy_high": value.high}
        if self._log_path is not None:
            if self._history and self._history[-1]["timesteps"] == self.num_timesteps:
                self._history.pop()
            self._history.append({"timesteps": self.num_timesteps, **metrics})
            _logging.write_history(Path(self._log_path, "training.npz"), self._history)
        if not to_logger:
            return
        _logging.record(self.logger, _GROUP, metrics)
        if self._plot:
            _logging.record_plot(self.logger, _GROUP, result, self.training_env)
        if self.verbose >= 1:
            line = f"Timestep {self.num_timesteps:,}: start value {result.start}"
            print(line if math.isnan(value.value) else f"{line} exploring, {value} greedy")


def _no_greedy(reason: str) -> ValueError:
    return ValueError(f"the greedy policy cannot be valued from the training steps: {reason}")
