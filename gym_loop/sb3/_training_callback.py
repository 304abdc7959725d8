"""The callback that values the greedy policy and the exploring one from the training steps."""

import math
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_loop._base.checks import as_count, as_flag
from gym_loop._estimators.arguments import EstimatorLike, make_estimator
from gym_loop._estimators.base import Estimator
from gym_loop._evaluate.evaluator import Options
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import NO_ESTIMATE, StateValues
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording.envs import is_env, refuse_double_feed
from gym_loop._sources.progress import with_bounds
from gym_loop._steps.states import StateFn, to_states
from gym_loop._steps.steps import Origin
from gym_loop.sb3 import _clock, _logging, _sums
from gym_loop.sb3._follower import Follower, origin_of
from gym_loop.sb3._greedy import Greedy, greedy_obstacle
from gym_loop.sb3._incumbent import Incumbent
from gym_loop.sb3._judges import Judges
from gym_loop.sb3._judging import JudgingCallback
from gym_loop.sb3._referee import in_step
from gym_loop.sb3._schedule import Schedule
from gym_loop.sb3._scores import Score, TrainingScore

_GROUP = "state_value"
_USE_EVAL_ENV = "Pass eval_env=, an environment in which real episodes can measure the policy."
_WAITING = (
    "Real episodes wait until they fit in a tenth of training's steps. StateValueEvalCallback has "
    "no such limit."
)
_INSTEAD = (
    " From now on the best model and the child callbacks go by the mean return of the latest "
    "training episodes, which explore, and reward_threshold stops nothing."
)
_NO_LOOK = _logging.averages(Score({})) | with_bounds({"greedy": NO_ESTIMATE})


class _Default(int):
    """A default that can be told from the same number when a user gives it."""


_DEFAULT_WINDOW = _Default(20_000)


class StateValueCallback(JudgingCallback):
    """Takes the place of ``EvalCallback``, with no extra steps where the training steps can tell.

    Under ``state_value/`` it logs the greedy policy's ``episode_return``, ``episode_length``,
    ``success_rate`` and start value, ``greedy``, each with ``_low`` and ``_high``. For the policy
    that explores it logs ``start`` likewise, ``n_states``, ``critic_bias`` and ``critic_rmse``,
    from the latest ``window``. It leaves out a metric that it does not have.

    A model that trains on in its own folders goes on with their history, best model and sums.

    Args:
        gamma: The discount factor; by default the estimator's, else the model's.
        window: Rest on about this many of the latest timesteps; None for all.
        log_freq: Record every this many timesteps. None: 1,000, or more where a look is much work.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator. The last three have their own window, or none.
        states: Estimate only these states.
        state_fn: Gives the state of a raw observation.
        verbose: From 1 on, print each record.
        plot: Whether to send the value plot to TensorBoard too, as ``state_value/values``.
        keep_steps: Keep this many of the latest steps, as ``trajectory``. None: as a wrapper does.
        greedy: Whether the training steps are to value the greedy policy. None: wherever they can,
            unless ``states`` is given. True: raise where they cannot.
        log_path: A folder for the history, ``training.npz``, which `plot_history` draws.
        best_model_save_path: A folder for ``best_model.zip``, the best greedy policy so far, and
            its ``VecNormalize`` statistics.
        best_by: ``"value"``, ``"episode_return"`` or ``"success_rate"``. By default the return if
            there is an ``eval_env``, a target or a child callback, and else the start value.
        reward_threshold: Stop training once the greedy return has surely reached this.
        eval_env: Where the training steps cannot tell, real episodes in this do. They take at most
            a tenth as many steps as training, which ``eval_steps`` counts.
        callback_on_new_best: Called after each new best model.
        callback_after_eval: Called after each look that has judged the model.
        eval_freq: In place of ``log_freq``, look every this many calls, as ``EvalCallback`` does.
        n_eval_episodes: The real episodes of a look. None: 5, or more if they are short.
        deterministic: If False, the policy that explores is judged, by real episodes.
        render: It must be False. To watch, make ``eval_env`` with ``render_mode="human"``.
        warn: Whether to warn when the training steps can no longer tell, or a figure is missing.

    Attributes:
        best_mean_reward: The best model's return; -inf until there is one.
    """

    def __init__(
        self,
        gamma: float | None = None,
        *,
        window: int | None = _DEFAULT_WINDOW,
        log_freq: int | None = None,
        estimator: EstimatorLike = "loop",
        states: Iterable[Any] | None = None,
        state_fn: StateFn | None = None,
        verbose: int = 0,
        plot: bool = False,
        keep_steps: int | None = None,
        greedy: bool | None = None,
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        best_by: str | None = None,
        reward_threshold: float | None = None,
        eval_env: Any = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        eval_freq: int | None = None,
        n_eval_episodes: int | None = None,
        deterministic: bool = True,
        render: bool = False,
        warn: bool = True,
    ) -> None:
        if is_env(gamma):
            raise TypeError(f"the first argument is gamma, got {gamma}: pass it as eval_env=")
        if render:
            raise ValueError('render=True is not supported: give eval_env render_mode="human"')
        if not (log_freq is None or eval_freq is None):
            raise ValueError(f"give log_freq or eval_freq, got both {log_freq} and {eval_freq}")
        users = (eval_env, reward_threshold, callback_on_new_best, callback_after_eval)
        by_return = any(user is not None for user in users)
        super().__init__(
            eval_env=eval_env,
            best_model_save_path=best_model_save_path,
            best_by="episode_return" if best_by is None and by_return else best_by,
            reward_threshold=reward_threshold,
            callback_on_new_best=callback_on_new_best,
            callback_after_eval=callback_after_eval,
            verbose=verbose,
            plot=plot,
        )
        self._keeps_best = by_return or best_model_save_path is not None
        self.eval_freq = None if eval_freq is None else as_count("eval_freq", eval_freq)
        self.n_eval_episodes = Options(n_episodes=n_eval_episodes).n_episodes
        self.deterministic, self.warn = as_flag("deterministic", deterministic), warn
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
        self._log_freq = None if log_freq is None else as_count("log_freq", log_freq, 1)
        self._state_fn = state_fn
        self._wants_greedy = None if greedy is None else as_flag("greedy", greedy)
        self._history_file = None if log_path is None else Path(log_path, "training.npz")
        self._judges = Judges(self._follower, self._referee, self._incumbent, 0, None)
        self._judges.obstacle = "the callback has not been passed to model.learn yet"
        self._no_steps = ""  # Why the training steps are not being followed at all.
        self._training = False

    @property
    def estimator(self) -> Estimator:
        """The estimator. It lasts over calls of ``learn`` on one model."""
        if not (self._gives_estimator or hasattr(self, "model")):
            raise AttributeError(
                "there is no estimator yet: pass the callback to model.learn first"
            )
        if self._no_steps:
            raise AttributeError(f"the training steps are not being followed: {self._no_steps}")
        return self._follower.estimator

    @property
    def trajectory(self) -> Trajectory | None:
        """The latest steps; None if nothing is kept."""
        return self._follower.trajectory

    @property
    def best_value(self) -> float:
        """The best model's start value, or NaN if its judge gives none; -inf until there is one."""
        return self._incumbent.value

    def action_values(self) -> ActionValues:
        """The values and mistakes of the greedy policy as it is now, from all training steps."""
        greedy = self._follower.greedy
        if greedy is None or greedy.obstacle or self._no_steps:
            raise _no_greedy(self._judges.why_not_by_steps())
        self._follower.run.flush()
        return greedy.action_values(self._follower.notes)

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value under the policy that explores, with its interval."""
        _ = self.estimator  # It raises if there is none.
        wanted, greedy = Interval.parse(confidence, interval, return_range), self._follower.greedy
        raised = greedy.experience.replays.raised(wanted.confidence) if greedy else confidence
        values = self._follower.run.estimate_blend(replace(wanted, confidence=raised))
        return replace(values, confidence=wanted.confidence)._with_notes(*self._follower.notes)

    def _options(self, **changes: Any) -> Options:
        gamma = self._follower.estimator.gamma
        return Options(gamma=gamma, deterministic=self.deterministic, **changes)

    def _on_training_start(self) -> None:
        if self.parent is not None:
            raise ValueError(
                "StateValueCallback must see every step, so it cannot go inside "
                f"{type(self.parent).__name__}: set log_freq instead"
            )
        super()._on_training_start()
        folder, origin = self._folder, self._origin()
        obstacle, needs_greedy = self._plain_obstacle(), self._keeps_best and self.eval_env is None
        if obstacle and (self._wants_greedy or needs_greedy):
            raise _no_greedy(obstacle)
        same_model = folder.open(self.model, self._history_file, self.best_model_save_path)
        if not same_model or (origin and folder.has_changed(folder.sums_file)):
            self._start_from_folder(origin, with_greedy=not obstacle)
        if self.eval_env is not None and (
            other := self._referee.difference_from(self.training_env)
        ):
            obstacle = obstacle or f"unlike eval_env, the training env {other}"
        self._judges.obstacle = obstacle
        self._incumbent.refresh()
        if origin:
            self._follower.start(self.model, origin)
        self._schedule.start(_clock.now(self.model))
        self._training, self._has_stopped = True, False

    def _origin(self) -> Origin | None:
        """None if the training steps cannot be followed, and real episodes must do."""
        try:
            origin, self._no_steps = origin_of(self.model, self._state_fn), ""
        except (TypeError, ValueError) as error:
            if self.eval_env is None:
                raise type(error)(f"{error}. Or: {_USE_EVAL_ENV}") from None
            self._no_steps = str(error)
            return None
        refuse_double_feed(self.training_env, self.estimator)
        return origin

    def _plain_obstacle(self) -> str:
        """What keeps the training steps from valuing the greedy policy, before any is taken."""
        if self._wants_greedy is False or not self.deterministic:
            return "greedy is False" if self.deterministic else "deterministic is False"
        is_needed = self._wants_greedy or self._keeps_best
        if self._follower.estimator._settings.get("states") and not is_needed:
            return "states= turns that off, to save memory: pass greedy=True as well"
        return self._no_steps or greedy_obstacle(self.model)

    def _start_from_folder(self, origin: Origin | None, with_greedy: bool) -> None:
        model, now = self.model, _clock.now(self.model)
        estimator = self._new_estimator(model_gamma=getattr(model, "gamma", None))
        greedy, earlier = Greedy(model, estimator.gamma) if with_greedy else None, None
        if origin:
            earlier = self._folder.load_sums(
                lambda file: _sums.restore(file, estimator, greedy, origin, now)
            )
        if earlier is not None and not self._gives_estimator:
            estimator = earlier
        self._follower = Follower(estimator, self._keep_steps, greedy)
        self._schedule = Schedule(self._log_freq)
        self._start_afresh()
        if greedy:
            reseeded = model.seed is not None and _clock.is_fresh_from_file(model)
            greedy.experience.replays.reseeded = reseeded
            self._incumbent = Incumbent(self._folder, self._best_by, greedy.n_steps)
        self._referee.recall(self._folder.history)
        counts: Any = self._folder.history.get("eval_steps", [])
        spent = max((int(n) for n in counts if n >= 0), default=None)
        self._judges = Judges(self._follower, self._referee, self._incumbent, now, spent)

    def on_step(self) -> bool:
        """Steps are followed here, since a subclass may call `_on_step` only now and then."""
        if not self._no_steps:
            try:
                self._follower.step(self.locals)
            except ValueError as error:
                if self.eval_env is None or self._state_fn is not None:
                    raise
                self._no_steps = self._judges.obstacle = str(error)
        return super().on_step()

    def _on_step(self) -> bool:
        now, schedule = _clock.now(self.model), self._schedule
        if self.eval_freq is None:
            if not schedule.record_is_due(now) or schedule.skips(now, self._next_read(now)):
                return True
        elif not self.eval_freq or self.n_calls % self.eval_freq:
            return True
        schedule.owes_record = False
        go_on = self._record(look=bool(self.eval_freq) or schedule.look_is_due(now))
        # Off-policy algorithms dump only when an episode ends, which may be never.
        if self.eval_freq or not isinstance(self.model, OnPolicyAlgorithm):
            _logging.write(self.logger, _GROUP, self.num_timesteps)
        self._has_stopped = not go_on
        return go_on

    def _on_training_end(self) -> None:
        if not (self._training and self._folder.is_ours):  # RL Zoo tells it again, in a `finally`.
            return
        self._training = False
        owes_record = self._schedule.owes_record or bool(self._referee.n_steps and self._no_return)
        with closing(self._folder):
            if not self._no_steps:
                self._follower.stop(self.model)
            # The last update has changed the policy.
            if not self._has_stopped and (owes_record or self._folder.sums_file):
                self._record(look=True, to_logger=owes_record)
        _logging.write(self.logger, _GROUP, self.num_timesteps)
        may_stop = self.reward_threshold is not None or self.callback or self.callback_on_new_best
        is_between_looks = self._no_return == _WAITING and self._last_return > -math.inf
        if self._keeps_best and self._incumbent.model is None:
            text = "The greedy policy has no value yet, so no model has been saved."
            self._say("unsaved", f"{text} {self._no_return}")
        elif may_stop and not is_between_looks:
            _ = self.last_mean_reward  # It warns if there is none to stop by.

    def _next_read(self, now: int) -> int:
        """When a record would be seen. On-policy algorithms write theirs once a rollout."""
        on_policy = isinstance(self.model, OnPolicyAlgorithm)
        if not (on_policy and self._follower.greedy) or self.verbose or self._history_file:
            return now
        calls_left = self.locals.get("n_rollout_steps", 0) - self.locals.get("n_steps", 0) - 1
        return int(now + calls_left * self.training_env.num_envs)

    def _record(self, look: bool, to_logger: bool = True) -> bool:
        """The model is saved last, so that after a kill the sums and the history tell of it."""
        follower, now = self._follower, _clock.now(self.model)
        metrics, result = {}, None if self._no_steps else self.estimate()
        if result is not None:
            warming_up = self.num_timesteps <= getattr(self.model, "learning_starts", 0)
            epsilon = 1.0 if warming_up else getattr(self.model, "exploration_rate", 0.0)
            metrics = _logging.metrics_of(self.model if look else None, result, epsilon)
        score = self._look(now) if look else None
        if score and not isinstance(score, TrainingScore):
            metrics |= _logging.averages(score) | with_bounds({"greedy": score["value"]})
        if self.eval_env is not None:
            metrics["eval_steps"] = self._referee.n_steps
            in_step(self.eval_env, self.model)  # Idle or not, it is the user's to evaluate in.
        if look and result is not None:
            self._folder.save_sums(lambda: _sums.snapshot(follower, now))
        if self._history_file:
            self._folder.add_row(_NO_LOOK | metrics)
        if to_logger:
            _logging.record(self.logger, _GROUP, metrics)
            if self._plot and result is not None:
                _logging.record_plot(self.logger, _GROUP, result, self.training_env)
            if self.verbose >= 1:
                _logging.print_record(now, score, result)
        go_on = score is None or self._conclude(score, after_eval=self._training)
        if look:
            work = follower.greedy.take_work() if follower.greedy else 0
            work += 0 if result is None else follower.run.work
            self._schedule.looked(now, work, follower.n_states, self.training_env.num_envs)
        return go_on

    def _look(self, now: int) -> Score | None:
        judges, greedy = self._judges, self._follower.greedy
        score, why = judges.by_steps(now)
        self._no_return = judges.lacks
        if not why:
            return score
        if self._wants_greedy and greedy and greedy.obstacle:
            raise _no_greedy(why)
        if self.eval_env is not None:
            if self.verbose >= 1:
                self._print_once("judge", f"Real episodes in eval_env judge the policy: {why}.")
            if greedy and greedy.is_full:
                self._no_steps = why
            self._no_return, is_last = _WAITING, not self._training
            return judges.by_real_episodes(
                self.model, now, self.n_eval_episodes, is_last, self._evaluate
            )
        lead = f"state_value/greedy and the return no longer come from the training steps: {why}."
        self._no_return = f"{lead} {_USE_EVAL_ENV}"
        if greedy:
            self._say("judge", f"{lead}{_INSTEAD if self._keeps_best else ''} {_USE_EVAL_ENV}")
        if not self._keeps_best:
            return None
        return TrainingScore.given(self.model, self._follower.episodes.mean())

    def _challenge(self, score: Score, wins: bool) -> bool:
        if not self._keeps_best:
            self.best_mean_reward = max(self.best_mean_reward, score["episode_return"].value)
            return False
        is_best = self._incumbent.challenge(self.model, score, wins)
        if best := self._incumbent.score:
            self.best_mean_reward = max(-math.inf, best["episode_return"].value)  # It may be NaN.
        return is_best


def _no_greedy(reason: str) -> ValueError:
    return ValueError(
        f"the greedy policy cannot be valued from the training steps: {reason}. {_USE_EVAL_ENV}"
    )
