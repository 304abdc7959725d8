"""The callback that values the greedy policy and the exploring one from the training steps."""

import importlib
import math
import os
import warnings
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_loop._base.checks import as_count, as_flag
from gym_loop._estimators import Estimator, EstimatorLike, make_estimator
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import NO_ESTIMATE, StateValues
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording.envs import refuse_double_feed, refuse_shared_env
from gym_loop._steps.states import StateFn, to_states
from gym_loop._steps.steps import Origin
from gym_loop.sb3 import _clock, _logging, _sums
from gym_loop.sb3._follower import Follower, origin_of
from gym_loop.sb3._greedy import Greedy, greedy_obstacle
from gym_loop.sb3._incumbent import Incumbent
from gym_loop.sb3._run_folder import RunFolder
from gym_loop.sb3._schedule import Schedule

_GROUP = "state_value"


class _Default(int):
    """A default that can be told from the same number when a user gives it."""


_DEFAULT_WINDOW = _Default(20_000)


class StateValueCallback(BaseCallback):
    """Values the greedy policy, and the one that explores, at no extra steps.

    For the greedy policy, ``predict(deterministic=True)``, it logs ``state_value/greedy``,
    ``greedy_low`` and ``greedy_high``, from all training steps. For the policy that takes those
    steps it logs ``start``, ``start_low``, ``start_high``, ``n_states``, ``critic_bias`` and
    ``critic_rmse``, from the latest ``window``. It leaves out a metric that it does not have.

    A model that trains on in its own folders goes on with their history, best model and sums.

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
        keep_steps: Keep this many of the latest steps, as ``trajectory``. None: as a wrapper does.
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
        keep_steps: int | None = None,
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
        self._keep_steps, self._gives_estimator = keep_steps, isinstance(estimator, Estimator)
        self._follower = Follower(self._new_estimator(), keep_steps)  # Contradictions show now.
        self._schedule = Schedule(as_count("log_freq", log_freq, 1))
        self._state_fn, self._plot = state_fn, plot
        if plot:
            importlib.import_module("gym_loop.plotting")  # Without matplotlib, fail now.
        self._wants_greedy = None if greedy is None else as_flag("greedy", greedy)
        if best_model_save_path is not None:
            if self._wants_greedy is False:
                raise ValueError(
                    "best_model_save_path keeps the best greedy policy, got greedy=False"
                )
            self._wants_greedy = True
        self._history_file = None if log_path is None else Path(log_path, "training.npz")
        self._save_path = best_model_save_path
        self._folder = RunFolder()
        self._incumbent: Incumbent | None = None
        self._no_greedy = "the callback has not been passed to model.learn yet"
        self._training = False

    @property
    def estimator(self) -> Estimator:
        """The estimator. It lasts over calls of ``learn`` on one model."""
        if not (self._gives_estimator or hasattr(self, "model")):
            raise AttributeError(
                "there is no estimator yet: pass the callback to model.learn first"
            )
        return self._follower.estimator

    @property
    def trajectory(self) -> Trajectory | None:
        """The latest steps; None if nothing is kept."""
        return self._follower.trajectory

    @property
    def best_value(self) -> float:
        """The saved model's start value, as all steps so far give it; -inf until there is one."""
        return self._incumbent.value if self._incumbent else -math.inf

    @property
    def best_timestep(self) -> int | None:
        """When that model was saved, in the history's timesteps; None until there is one."""
        return self._folder.best_timestep

    def action_values(self) -> ActionValues:
        """The values and mistakes of the greedy policy as it is now, from all training steps."""
        greedy = self._follower.greedy
        if greedy is None or greedy.obstacle:
            raise _no_greedy(greedy.obstacle if greedy else self._no_greedy)
        self._follower.run.flush()
        return greedy.action_values(self._follower.notes)

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value with its interval: the estimator's own ``estimate``."""
        values = self._follower.run.estimate_blend(
            Interval.parse(confidence, interval, return_range)
        )
        return values._with_notes(*self._follower.notes)

    def _init_callback(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise TypeError(
                f"{type(self.model).__name__} does not show its steps to callbacks: use "
                "StateValueEvalCallback"
            )
        if self._wants_greedy and (obstacle := greedy_obstacle(self.model)):
            raise _no_greedy(obstacle)
        refuse_double_feed(self.training_env, self.estimator)
        refuse_shared_env(self.training_env)

    def _on_training_start(self) -> None:
        if self.parent is not None:
            raise ValueError(
                "StateValueCallback must see every step, so it cannot go inside "
                f"{type(self.parent).__name__}: set log_freq instead"
            )
        folder, origin = self._folder, origin_of(self.training_env, self._state_fn)
        same_model = folder.open(self.model, self._history_file, self._save_path)
        if not same_model or folder.has_changed(folder.sums_file):
            self._start_from_folder(origin)
        if self._incumbent:
            self._incumbent.refresh()
        self._follower.start(self.model, origin)
        self._schedule.start(_clock.now(self.model), self._follower.n_states)
        self._training = True

    def _start_from_folder(self, origin: Origin) -> None:
        estimator = self._new_estimator(model_gamma=getattr(self.model, "gamma", None))
        greedy, now = self._new_greedy(estimator), _clock.now(self.model)
        earlier = self._folder.load_sums(
            lambda file: _sums.restore(file, estimator, greedy, origin, now)
        )
        if earlier is not None and not self._gives_estimator:
            estimator = earlier
        self._follower = Follower(estimator, self._keep_steps, greedy)
        if greedy and self._save_path is not None:
            self._incumbent = Incumbent(self._folder, greedy)

    def _new_greedy(self, estimator: Estimator) -> Greedy | None:
        self._no_greedy = greedy_obstacle(self.model)
        if self._wants_greedy is False:
            self._no_greedy = "greedy is False"
        elif self._wants_greedy is None and estimator._settings.get("states"):
            self._no_greedy = "states= turns that off, to save memory: pass greedy=True as well"
        keeps_best = self._save_path is not None
        return None if self._no_greedy else Greedy(self.model, estimator.gamma, keeps_best)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        _clock.tick(self.model)  # This comes before any callback can save the model.

    def _on_step(self) -> bool:
        self._follower.step(self.locals)
        now = _clock.now(self.model)
        if self._schedule.record_is_due(now) and not self._schedule.skips(
            now, self._next_read(now)
        ):
            self._record(self._schedule.look_is_due(now))
            # These dump only when an episode ends, which may be never.
            if isinstance(self.model, OffPolicyAlgorithm):
                _logging.write(self.logger, _GROUP, self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        if not (self._training and self._folder.is_ours):  # RL Zoo tells it again, in a `finally`.
            return
        self._training = False
        with closing(self._folder):
            self._follower.stop(self.model)
            # The last update has changed the policy.
            if self._schedule.owes_record or self._folder.sums_file:
                self._record(look=True, to_logger=self._schedule.owes_record)
        _logging.write(self.logger, _GROUP, self.num_timesteps)
        if self._wants_greedy and (greedy := self._valuing()) and greedy.lacks:
            unsaved = self._save_path is not None and self.best_timestep is None
            so = ", so no model has been saved" if unsaved else ""
            warnings.warn(f"The greedy policy has no value yet{so}. {greedy.lacks}", stacklevel=2)

    def _valuing(self) -> Greedy | None:
        """What values the greedy policy, while it does. An obstacle that has shown stops it."""
        greedy = self._follower.greedy
        if greedy and greedy.obstacle and not greedy.stopped:
            if self._wants_greedy:
                raise _no_greedy(greedy.obstacle)
            greedy.stop(f"It cannot be valued from these steps: {greedy.obstacle}.")
        return greedy if greedy and not greedy.stopped else None

    def _next_read(self, now: int) -> int:
        """When a record would be seen. On-policy algorithms write theirs once a rollout."""
        on_policy = isinstance(self.model, OnPolicyAlgorithm)
        if not (on_policy and self._valuing()) or self.verbose or self._history_file:
            return now
        calls_left = self.locals.get("n_rollout_steps", 0) - self.locals.get("n_steps", 0) - 1
        return int(now + calls_left * self.training_env.num_envs)

    def _record(self, look: bool, to_logger: bool = True) -> None:
        """The model is saved last, so that after a kill the sums and the history tell of it."""
        follower, now, result = self._follower, _clock.now(self.model), self.estimate()
        greedy, found = self._valuing(), None
        warming_up = self.num_timesteps <= getattr(self.model, "learning_starts", 0)
        epsilon = 1.0 if warming_up else getattr(self.model, "exploration_rate", 0.0)
        metrics = _logging.metrics_of(self.model if look or not greedy else None, result, epsilon)
        if look:
            follower.run.flush()
            found = greedy.look(follower.notes) if greedy else None
            self._schedule.looked(now, follower.n_states)
            self._valuing()
            self._folder.save_sums(lambda: _sums.snapshot(follower, now))
        value = found.valuation.start(fitted=True) if found else NO_ESTIMATE
        metrics |= {"greedy": value.value, "greedy_low": value.low, "greedy_high": value.high}
        if self._history_file:
            self._folder.add_row(metrics)
        if found and self._incumbent:
            self._incumbent.challenge(self.model, found)
        if not to_logger:
            return
        _logging.record(self.logger, _GROUP, metrics)
        if self._plot:
            _logging.record_plot(self.logger, _GROUP, result, self.training_env)
        if self.verbose >= 1:
            line = f"Timestep {now:,}: start value {result.start}"
            print(line if math.isnan(value.value) else f"{line} exploring, {value} greedy")


def _no_greedy(reason: str) -> ValueError:
    return ValueError(f"the greedy policy cannot be valued from the training steps: {reason}")
