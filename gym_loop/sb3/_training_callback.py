"""The callback that follows the training steps, and values the greedy policy with them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_loop._base.checks import as_count, as_flag
from gym_loop._base.histories import EVALUATIONS, TRAINING
from gym_loop._estimators.arguments import EstimatorLike, make_estimator
from gym_loop._estimators.base import Estimator
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.user_metrics import SUCCESS, MetricsLike
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.results import StateValues, with_bounds
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording.envs import is_env, refuse_double_feed
from gym_loop._steps.states import StateFn, to_states
from gym_loop._steps.steps import Origin
from gym_loop.sb3 import _clock, _logging
from gym_loop.sb3._greedy import GreedyEvaluator, Pooling, why_no_greedy_estimate
from gym_loop.sb3._history import History
from gym_loop.sb3._rollout_recorder import RolloutRecorder, origin_of
from gym_loop.sb3._run_folder import PathLike, RunFolder
from gym_loop.sb3._schedule import Schedule
from gym_loop.sb3._scores import EpisodeEstimates, Score
from gym_loop.sb3._sums import SumsFile
from gym_loop.sb3._value_callback import ValueCallback

_GROUP = "state_value"
_USE_EVAL_ENV = "Pass eval_env=, an environment in which the policy can play evaluation episodes."
_EVALUATION_SPACING, _EVALUATION_EPISODES = 10_000, 5  # With an eval_env, unless the user says.


class _Default(int):
    """A default that can be told from the same number when a user gives it."""


_DEFAULT_WINDOW = _Default(20_000)


class StateValueCallback(ValueCallback):
    """Evaluates the greedy policy during training, by default at no extra steps.

    The return, the best model and the stop come from:

    - the training steps, if there is no ``eval_env``;
    - evaluation episodes in ``eval_env``, if there is one;
    - both in one empirical MDP, if ``pool=True`` says that they are of one task.

    Under ``state_value/`` it logs the greedy policy's ``episode_return``, ``episode_length``,
    ``success_rate`` and start value, ``greedy``, each with ``_low`` and ``_high``. For the policy
    that explores it logs ``start`` likewise, ``n_states``, ``critic_bias`` and ``critic_rmse``,
    from the latest ``window``. With an ``eval_env`` it logs SB3's keys under ``eval/`` too. It
    leaves out a metric that it does not have.

    A model that trains on in its own folders goes on with their history, best model and sums.

    Args:
        gamma: The discount factor; by default the estimator's, else the model's.
        window: The metrics of the policy that explores rest on about this many of the latest
            timesteps, or with None on all. Those of the greedy policy always rest on all.
        log_freq: Record every this many timesteps. From about a thousand states on, and without an
            ``eval_env``, only some records evaluate the greedy policy. By default it is 10,000 with
            an ``eval_env``, and else 1,000, or more where an evaluation is much work.
        estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator, or
            an estimator. It values the policy that explores, and has no part in the greedy one's
            metrics. The last three forms have their own window, or none.
        states: Estimate only these states.
        state_fn: Gives the state of a raw observation.
        verbose: From 1 on, print a line for each evaluation.
        plot: Whether to send the value plot to TensorBoard too, as ``state_value/values``.
        keep_steps: How many of the latest steps to keep, as ``trajectory``. By default 100,000.
        greedy: Whether the training steps are to value the greedy policy. By default they do where
            they can, unless ``states`` is given. With True, it is an error if they cannot.
        log_path: A folder for the history, ``training.npz``, which `plot_history` draws. With an
            ``eval_env`` it gets SB3's ``evaluations.npz`` too.
        best_model_save_path: A folder for ``best_model.zip``, the best greedy policy so far, and
            its ``VecNormalize`` statistics.
        best_by: ``"value"``, ``"episode_return"``, ``"success_rate"``, or the name of one of
            ``metrics``. By default it is the return if there is an ``eval_env``, a target or a
            child callback, and else the start value. Estimates from the steps are ranked by their
            lower bound.
        reward_threshold: Stop training once the greedy return has surely reached this.
        eval_env: The environment to measure the policy in, in any form that `evaluate` takes.
        callback_on_new_best: Called after each new best model.
        callback_after_eval: Called after each evaluation that could rank the model.
        eval_freq: In place of ``log_freq``, evaluate every this many calls, as in SB3.
        n_eval_episodes: The episodes of an evaluation in ``eval_env``; by default 5.
        deterministic: If False, evaluation episodes measure the policy that explores.
        render: It must be False. To watch, make ``eval_env`` with ``render_mode="human"``.
        warn: Whether to warn when the training steps can no longer tell, or a metric is missing.
        pool: Whether ``eval_env`` is the task of training, so that the steps of both can be joined.
        metrics: Your own numbers for each evaluation episode, as for `gym_loop.evaluate`. The mean
            of each is logged under its name, with ``_low`` and ``_high``. They need ``eval_env``.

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
        log_path: PathLike | None = None,
        best_model_save_path: PathLike | None = None,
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
        pool: bool = False,
        metrics: MetricsLike = None,
    ) -> None:
        if is_env(gamma):
            raise TypeError(f"the first argument is gamma, got {gamma}: pass it as eval_env=")
        if render:
            raise ValueError('render=True is not supported: give eval_env render_mode="human"')
        if not (log_freq is None or eval_freq is None):
            raise ValueError(f"give log_freq or eval_freq, got both {log_freq} and {eval_freq}")
        if as_flag("pool", pool) and eval_env is None:
            raise ValueError("pool=True joins evaluation steps to training's: pass eval_env too")
        users = (eval_env, reward_threshold, callback_on_new_best, callback_after_eval)
        by_return = any(user is not None for user in users)
        super().__init__(
            eval_env,
            None,
            plot,
            best_model_save_path=best_model_save_path,
            best_by="episode_return" if best_by is None and by_return else best_by,
            reward_threshold=reward_threshold,
            callback_on_new_best=callback_on_new_best,
            callback_after_eval=callback_after_eval,
            verbose=verbose,
            warn=warn,
            metrics=metrics,
        )
        if self._metrics and eval_env is None:
            raise ValueError(
                f"metrics come from evaluation episodes: pass eval_env to get {list(self._metrics)}"
            )
        if pool and SUCCESS in self._metrics:
            raise ValueError(
                "pool=True joins the training steps, whose success is info['is_success']: give the "
                f"metric {SUCCESS!r} another name, or leave pool out"
            )
        self._keeps_best = by_return or best_model_save_path is not None
        self.eval_freq = None if eval_freq is None else as_count("eval_freq", eval_freq)
        self.n_eval_episodes = None
        if n_eval_episodes is not None:
            self.n_eval_episodes = as_count("n_eval_episodes", n_eval_episodes, 1)
        self.deterministic, self._pools = as_flag("deterministic", deterministic), bool(pool)
        self._new_estimator = partial(
            make_estimator,
            estimator,
            gamma,
            None if states is None else to_states(states),
            None if isinstance(window, _Default) else window,
            default_window=window,
        )
        self._keep_steps, self._gives_estimator = keep_steps, isinstance(estimator, Estimator)
        # Contradictions show now.
        self._rollouts = RolloutRecorder(self._new_estimator(), keep_steps)
        self._log_freq = None if log_freq is None else as_count("log_freq", log_freq, 1)
        self._state_fn = state_fn
        self._wants_greedy = None if greedy is None else as_flag("greedy", greedy)
        self._log_folder, self._history, self._sums = log_path, History(None), SumsFile()
        self._followed_model: Any = None
        self._no_steps = ""  # Why the training steps are not being followed at all.
        self._no_greedy = "the callback has not been passed to model.learn yet"
        self._is_training = self._has_stopped = False

    @property
    def estimator(self) -> Estimator:
        """The estimator. It lasts over calls of ``learn`` on one model."""
        if not (self._gives_estimator or hasattr(self, "model")):
            raise AttributeError(
                "there is no estimator yet: pass the callback to model.learn first"
            )
        if self._no_steps:
            raise AttributeError(f"the training steps are not being followed: {self._no_steps}")
        return self._rollouts.estimator

    @property
    def trajectory(self) -> Trajectory | None:
        """The latest steps; None if nothing is kept."""
        return self._rollouts.trajectory

    @property
    def best_value(self) -> float:
        """The best model's start value, or NaN if it has none; -inf until there is a best model."""
        return self._best_so_far.score["value"].value if self._best_so_far.exists else -math.inf

    def action_values(self) -> ActionValues:
        """The values and mistakes of the greedy policy as it is now, from all training steps."""
        greedy = self._rollouts.greedy
        if greedy is None or greedy.why_impossible or self._no_steps:
            raise _no_greedy_error(self._why_not_by_steps())
        self._rollouts.run.flush()
        return greedy.action_values()

    def estimate(
        self,
        *,
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value under the policy that explores, with its interval.

        Args:
            confidence: The confidence level of the intervals.
            interval: The kind of interval: ``"normal"``, or ``"guaranteed"``, which holds for all
                states and at all times at once, and needs ``return_range``.
            return_range: A range ``(low, high)`` that holds every possible discounted return. The
                intervals then allow for any outcome in it.
        """
        _ = self.estimator  # It raises if there is none.
        wanted, greedy = Interval.parse(confidence, interval, return_range), self._rollouts.greedy
        raised = greedy.transitions.replays.raised(wanted.confidence) if greedy else confidence
        values = self._rollouts.run.estimate_blend(replace(wanted, confidence=raised))
        return replace(values, confidence=wanted.confidence)

    # The start of training.

    def init_callback(self, model: BaseAlgorithm) -> None:
        self.model = model
        self._origin = self._origin_of(model)
        self._no_greedy = self._why_no_greedy_at_start()
        needs_greedy = self._pools or (self._keeps_best and self.eval_env is None)
        if self._no_greedy and (self._wants_greedy or needs_greedy):
            raise _no_greedy_error(self._no_greedy, self._pools)
        super().init_callback(model)

    def _init_callback(self) -> None:
        super()._init_callback()
        if not self._pools:
            return
        training = self._origin
        assert training is not None
        if training.facts.rewards_are_scaled:
            raise ValueError(
                "pool=True needs the task's own rewards, but NormalizeReward scales those of "
                "training: use VecNormalize instead, or leave pool out"
            )
        limits = training.time_limit, self._eval_time_limit
        if None not in limits and limits[0] != limits[1]:
            raise ValueError(
                f"pool=True needs one task, but the time limit is {limits[0]} in training and "
                f"{limits[1]} in eval_env: make them alike, or leave pool out"
            )

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        assert self._run_folder is not None
        if self.parent is not None:
            self._run_folder.unlock()
            raise ValueError(
                "StateValueCallback must see every step, so it cannot go inside "
                f"{type(self.parent).__name__}: set log_freq instead"
            )
        others_have_written = self._origin and self._sums.has_changed(self._run_folder.sums_file)
        if self.model is not self._followed_model or others_have_written:
            self._follow_from_folder(self._run_folder)
        if self._origin:
            self._rollouts.start(self.model, self._origin)
        self._schedule.start(_clock.now(self.model))
        self._is_training, self._has_stopped = True, False
        super().on_training_start(locals_, globals_)

    def _origin_of(self, model: BaseAlgorithm) -> Origin | None:
        """Where the training steps come from; None if they cannot be followed, and need not be."""
        try:
            origin, self._no_steps = origin_of(model, self._state_fn), ""
        except (TypeError, ValueError) as error:
            if self.eval_env is None:
                raise type(error)(f"{error}. There is also another way. {_USE_EVAL_ENV}") from None
            self._no_steps = str(error)
            return None
        refuse_double_feed(self.training_env, self._rollouts.estimator)
        return origin

    def _why_no_greedy_at_start(self) -> str:
        """What keeps the training steps from valuing the greedy policy, before any is taken."""
        if self._wants_greedy is False:
            return "greedy is False"
        if not self.deterministic:
            return "deterministic is False"
        is_needed = self._wants_greedy or self._keeps_best
        if self._rollouts.estimator._settings.get("states") and not is_needed:
            return "states= turns that off, to save memory: pass greedy=True as well"
        return self._no_steps or why_no_greedy_estimate(self.model)

    def _follow_from_folder(self, folder: RunFolder) -> None:
        """Begin to follow a model, with the transition statistics that its folder holds."""
        estimator = self._new_estimator(model_gamma=getattr(self.model, "gamma", None))
        greedy = (
            None if self._no_greedy else GreedyEvaluator(self.model, estimator.gamma, self._pools)
        )
        if self._origin:
            now = _clock.now(self.model)
            earlier = self._sums.restore(folder.sums_file, estimator, greedy, self._origin, now)
            if earlier is not None and not self._gives_estimator:
                estimator = earlier
        if greedy:
            reseeded = self.model.seed is not None and _clock.is_fresh_from_file(self.model)
            greedy.transitions.replays.reseeded = reseeded
        self._rollouts = RolloutRecorder(estimator, self._keep_steps, greedy)
        self._followed_model = self.model
        self._best_so_far.score = replace(self._best_so_far.score, steps=None)
        if self.eval_env is None:
            self._schedule = Schedule(self._log_freq)
        else:
            self._schedule = Schedule(self._log_freq or _EVALUATION_SPACING)

    def _start_run(self) -> None:
        super()._start_run()
        self._n_eval_steps, self._monitor_differs = 0, False

    def _history_files(self) -> list[PathLike | None]:
        if self._log_folder is None:
            return [None, None]
        evaluations = None if self.eval_env is None else Path(self._log_folder, EVALUATIONS)
        return [evaluations, Path(self._log_folder, TRAINING)]

    def _open_histories(self, folder: RunFolder) -> None:
        super()._open_histories(folder)
        self._history = folder.history(self._history_files()[1], self)
        self._n_evaluations = max(self._n_evaluations, len(self._history))
        counts = self._history.columns.get("eval_steps", ())
        self._n_eval_steps = max([self._n_eval_steps, *(int(n) for n in counts if n >= 0)])

    # Each step, and the end of training.

    def on_step(self) -> bool:
        """Steps are followed here, since a subclass may call `_on_step` only now and then."""
        if not self._no_steps:
            try:
                self._rollouts.step(self.locals)
            except ValueError as error:
                if self.eval_env is None or self._state_fn is not None:
                    raise
                self._no_steps = str(error)
        return super().on_step()

    def _on_step(self) -> bool:
        """Record or evaluate, if either is due. Returns whether training is to go on."""
        now, schedule = _clock.now(self.model), self._schedule
        if self.eval_freq is not None:
            if not self.eval_freq or self.n_calls % self.eval_freq:
                return True
        elif not schedule.record_is_due(now) or schedule.skips(now, self._next_read(now)):
            return True
        schedule.owes_record, self._is_logged = False, True
        if self.eval_freq or schedule.evaluation_is_due(now):
            self._has_stopped = not self._evaluate_and_act()
            self._note_work(now)
        else:
            self._record({})
        # Off-policy algorithms dump only when an episode ends, which may be never.
        if self.eval_freq or not isinstance(self.model, OnPolicyAlgorithm):
            self._write_log()
        return not self._has_stopped

    def on_training_end(self) -> None:
        # RL Zoo tells of the end a second time, and after an exception too.
        was_training, self._is_training = self._is_training, False
        try:
            if was_training and self._run_folder and self._run_folder.is_ours:
                self._finish(self._run_folder)
        finally:
            super().on_training_end()

    def _finish(self, folder: RunFolder) -> None:
        """Evaluate once more, since the last update has changed the policy."""
        if not self._no_steps:
            self._rollouts.stop(self.model)
        plays = self.eval_env is not None
        self._is_logged = self._schedule.owes_record or plays
        is_off = plays and self.eval_freq == 0
        if (self._is_logged or folder.sums_file) and not (self._has_stopped or is_off):
            self._evaluate_and_act(calls_children=False)
        self._write_log()
        if self._keeps_best and not self._best_so_far.exists:
            text = "The greedy policy has no value yet, so no model has been saved."
            self._warn_once("unsaved", f"{text} {self._why_no_return}")
        elif self.reward_threshold is not None or self.callback or self.callback_on_new_best:
            _ = self.last_mean_reward  # It warns if there is none to stop by.

    def _next_read(self, now: int) -> int:
        """When a record would be seen. On-policy algorithms write theirs once a rollout."""
        is_read_at_once = self.verbose or self._log_folder is not None or self.eval_env is not None
        on_policy = isinstance(self.model, OnPolicyAlgorithm)
        if is_read_at_once or not (on_policy and self._rollouts.greedy):
            return now
        calls_left = self.locals.get("n_rollout_steps", 0) - self.locals.get("n_steps", 0) - 1
        return int(now + calls_left * self.training_env.num_envs)

    def _note_work(self, now: int) -> None:
        """Space the evaluations from the training steps by their work. The others come as asked."""
        rollouts = self._rollouts
        work = rollouts.run.work + (rollouts.greedy.take_work() if rollouts.greedy else 0)
        if self.eval_env is None:
            self._schedule.evaluated(now, work, rollouts.n_states, self.training_env.num_envs)

    # One evaluation.

    def _options(self, **changes: Any) -> Options:
        return Options(
            gamma=self._rollouts.estimator.gamma,
            deterministic=self.deterministic,
            state_fn=self._state_fn if self._pools else None,
            metrics=self._metrics,
            **changes,
        )

    def _play_episodes(self, n_episodes: int | None, purpose: str) -> EpisodeEstimates | None:
        if self.eval_env is None:
            return None
        greedy, listeners = self._rollouts.greedy, []
        if self._pools and greedy:
            self._rollouts.run.flush()
            listeners.append(Pooling(greedy, self._rollouts.origin))
        n_episodes = n_episodes or self.n_eval_episodes or _EVALUATION_EPISODES
        result, episodes = self._run(n_episodes, purpose, listeners)
        self._n_eval_steps += result.n_steps
        self._monitor_differs |= result._monitor_differs
        return episodes

    def _score_episodes(self, episodes: EpisodeEstimates | None) -> Score:
        """The live model's `Score`: from the steps, from the episodes, or pooled from both."""
        greedy = self._rollouts.greedy
        self._rollouts.run.flush()
        if greedy:
            self._test_restored_sums(greedy)
        if episodes and not self._pools:
            return Score(episodes=episodes)
        steps = greedy.estimates() if greedy and not self._why_not_by_steps() else None
        if steps is not None:
            if episodes is None:
                self._why_no_return = steps.why_no_return
            return Score(steps, episodes)
        why = self._why_not_by_steps()
        if episodes:
            self._warn_once(
                "pool",
                "Pooling has stopped, and from now on the logged metrics are the plain means of "
                f"the evaluation episodes. They hold, with wider intervals. The reason: {why}.",
            )
            return Score(episodes=episodes)
        return self._score_without_estimates(why)

    def _test_restored_sums(self, greedy: GreedyEvaluator) -> None:
        """If the run has resumed on another task, let nothing of the old one count."""
        greedy.transitions.test_restored()
        if not greedy.transitions.contradiction:
            return
        self._sums.set_aside_for(greedy.transitions)
        self._best_so_far.is_protected = True
        if self._origin and not self._gives_estimator:
            estimator = self._new_estimator(model_gamma=self._rollouts.estimator.gamma)
            self._rollouts.stop(self.model)
            self._rollouts = RolloutRecorder(estimator, self._keep_steps, greedy)
            self._rollouts.start(self.model, self._origin)

    def _score_without_estimates(self, why: str) -> Score:
        """The `Score` where there is no ``eval_env``, and the steps give no estimate."""
        greedy = self._rollouts.greedy
        if self._wants_greedy and greedy and greedy.why_impossible:
            raise _no_greedy_error(why)
        lead = f"The training steps give no state_value/greedy and no return: {why}."
        self._why_no_return = f"{lead} {_USE_EVAL_ENV}"
        if not self._keeps_best:
            if greedy:
                self._warn_once("steps", self._why_no_return)
            return Score()
        instead = (
            "From now on the best model goes by the mean return of the latest training episodes, "
            "which explore, and no threshold stops training."
        )
        self._warn_once("steps", f"{lead} {instead} {_USE_EVAL_ENV}")
        return Score(training_return=self._training_episodes.latest_mean())

    def _why_not_by_steps(self) -> str:
        """Why the steps cannot value the greedy policy; empty as long as they can."""
        greedy = self._rollouts.greedy
        if self._no_greedy or self._no_steps or greedy is None:
            unsummed = "its steps were not summed from the first call of learn on"
            return self._no_greedy or self._no_steps or unsummed
        if self._monitor_differs:
            return "a wrapper changes the rewards or the ends of episodes that the Monitor reports"
        return greedy.why_impossible or greedy.failure

    def _rescore_best(self, challenger: Score) -> None:
        """Value the best model afresh, so that an estimate which was too high does not last."""
        best, greedy = self._best_so_far, self._rollouts.greedy
        if challenger.steps is None:
            best.score = replace(best.score, steps=None)
        elif best.weights and greedy:
            fresh = greedy.estimates_of(best.weights, best.score.steps, challenger.steps)
            if not fresh.why_withheld or best.score.steps is None:
                best.score = replace(best.score, steps=fresh)

    def _keep_if_best(self, score: Score, reached: bool) -> bool:
        if self._keeps_best:
            return super()._keep_if_best(score, reached)
        super()._update_best_mean_reward(score)
        return False

    def _is_best(self, score: Score, verdict: bool | None) -> bool:
        return verdict is not False

    def _update_best_mean_reward(self, score: Score) -> None:
        mean = self._best_so_far.score["episode_return"].value
        self.best_mean_reward = -math.inf if math.isnan(mean) else mean

    def _log_evaluation(self, episodes: EpisodeEstimates | None, score: Score) -> None:
        """Save the transition statistics, and add the evaluation to the log and the histories."""
        assert self._run_folder is not None
        if not self._no_steps:
            self._sums.save(self._run_folder.sums_file, self._rollouts, _clock.now(self.model))
        metrics = _logging.averages(score) | with_bounds({"greedy": score["value"]})
        if episodes:
            metrics["eval_steps"] = self._n_eval_steps
        self._record(metrics)
        if self._episode_history.has_changed:
            self._warn_once(
                "history",
                f"Another callback writes {self._episode_history.file}, so this one's episodes "
                "are not saved there. Give each callback a log_path of its own.",
            )
        elif episodes:
            self._episode_history.add(_clock.now(self.model), _logging.episode_columns(episodes))
        if episodes:
            _logging.record(self.logger, "eval", _logging.plain_means(episodes))
            self._write_log()

    def _record(self, of_greedy: dict[str, float]) -> None:
        """Record the metrics of the policy that explores, beside any of the greedy one."""
        assert self._run_folder is not None
        metrics, result = of_greedy, None if self._no_steps else self.estimate()
        if result is not None:
            warming_up = self.num_timesteps <= getattr(self.model, "learning_starts", 0)
            epsilon = 1.0 if warming_up else getattr(self.model, "exploration_rate", 0.0)
            model = self.model if of_greedy else None  # The critic is checked at evaluations only.
            metrics = _logging.metrics_of(model, result, epsilon) | of_greedy
        self._run_folder.check()
        # From steps alone, the last evaluation of a call of learn supersedes one at its timestep.
        row = metrics | {"evaluated": bool(of_greedy)}  # So a plot can tell a gap from a pause.
        self._history.add(_clock.now(self.model), row, replaces=self.eval_env is None)
        if self._is_logged:
            _logging.record(self.logger, _GROUP, metrics)
            if self._plot and result is not None:
                _logging.record_plot(self.logger, _GROUP, result, self.training_env)

    def _write_log(self) -> None:
        groups = (_GROUP,) if self.eval_env is None else (_GROUP, "eval")
        _logging.write(self.logger, groups, self.num_timesteps)


def _no_greedy_error(reason: str, pools: bool = False) -> ValueError:
    remedy = "Leave pool out, and evaluation episodes will measure it." if pools else _USE_EVAL_ENV
    return ValueError(
        f"the greedy policy cannot be valued from the training steps: {reason}. {remedy}"
    )
