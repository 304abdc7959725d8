"""The callback that runs `gym_loop.evaluate` during training, for per-state values."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from gym_loop._base.checks import as_count, as_seeds
from gym_loop._critic.calibration import calibration_of
from gym_loop._critic.probe import Probe
from gym_loop._critic.sb3 import ModelCritic, why_unreadable
from gym_loop._estimators.arguments import (
    EstimatorLike,
    first_gamma,
    make_estimator,
    refuse_instance,
)
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._evaluate.user_metrics import MetricsLike
from gym_loop._policies import model_gamma
from gym_loop._policies.sb3 import lost_normalizer
from gym_loop._steps.states import StateFn
from gym_loop.sb3 import _clock, _logging
from gym_loop.sb3._callback import evaluations_file
from gym_loop.sb3._run_folder import PathLike, RunFolder
from gym_loop.sb3._scores import EpisodeEstimates, Score
from gym_loop.sb3._value_callback import ValueCallback

_GROUP = "eval_value"


class StateValueEvalCallback(ValueCallback):
    """Runs `gym_loop.evaluate` now and then, for per-state values and the critic's bias.

    It logs the episode averages, ``start`` and the critic's metrics under ``eval_value/``, and
    SB3's keys under ``eval/``. Its budget is in steps, so it cannot hang, and it leaves training's
    random numbers alone. Where the critic cannot be checked state by state, its bias is that of
    `gym_loop.evaluate_critic`.

    A model that trains on in its own folders goes on with their history. Their best model is
    evaluated once more, and must be beaten.

    Args:
        eval_env: Anything that `evaluate` takes, other than the training environment itself.
        eval_freq: Evaluate every this many calls, each of which is a step of all environments.
        n_steps: The budget of one evaluation.
        precision: Stop an evaluation once the start value's half-width is this small.
        gamma: The discount factor; by default the model's.
        deterministic: Passed to ``predict``.
        estimator: ``"loop"``, ``"model"``, ``"td"``, or a function from gamma to a new estimator.
        state_fn: Gives the state of a raw observation.
        seed: Each evaluation's seed is spawned from this; by default from the model's.
        log_path: A folder for the history, ``evaluations.npz``.
        best_model_save_path: A folder for ``best_model.zip``, and its ``VecNormalize`` statistics.
        best_by: ``"value"``, ``"episode_return"``, ``"success_rate"``, or the name of one of
            ``metrics``. By default it is the return if training stops at a target, and else the
            start value.
        callback_on_new_best: Called after each new best model.
        callback_after_eval: Called after each evaluation.
        verbose: From 1 on, print a line for each evaluation.
        plot: Whether to send the value plot to TensorBoard too, as ``eval_value/values``.
        n_eval_episodes: Stop an evaluation after this many episodes; ``n_steps`` is still the cap.
        reward_threshold: Stop training once the return has surely reached this. An evaluation
            whose mean reaches it plays on until that is settled, for at most 1,000 episodes.
        metrics: Your own numbers for each evaluation episode, as for `gym_loop.evaluate`. The mean
            of each is logged under its name, with ``_low`` and ``_high``.

    Beside the attributes below, it has those of ``EvalCallback``, for its subclasses.

    Attributes:
        last_result: The latest `Evaluation`, or None.
        best_mean_reward: The highest mean undiscounted episode return so far, which SB3's
            stop-training callbacks read.
    """

    def __init__(
        self,
        eval_env: Any,
        *,
        eval_freq: int = 10_000,
        n_steps: int = 20_000,
        precision: float | None = None,
        gamma: float | None = None,
        deterministic: bool = True,
        estimator: EstimatorLike = "loop",
        state_fn: StateFn | None = None,
        seed: int | None = None,
        log_path: PathLike | None = None,
        best_model_save_path: PathLike | None = None,
        best_by: str | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        verbose: int = 1,
        plot: bool = False,
        n_eval_episodes: int | None = None,
        reward_threshold: float | None = None,
        metrics: MetricsLike = None,
    ) -> None:
        super().__init__(
            eval_env,
            seed,
            plot,
            best_model_save_path=best_model_save_path,
            best_by=best_by,
            reward_threshold=reward_threshold,
            callback_on_new_best=callback_on_new_best,
            callback_after_eval=callback_after_eval,
            verbose=verbose,
            warn=True,
            metrics=metrics,
        )
        make_estimator(estimator, gamma)
        refuse_instance(estimator, "StateValueEvalCallback")
        self._given_gamma = gamma
        self._usual_options = partial(
            Options,
            n_steps=as_count("n_steps", n_steps, 1),
            precision=precision,
            estimator=estimator,
            state_fn=state_fn,
            metrics=self._metrics,
        )
        self.eval_freq = as_count("eval_freq", eval_freq)
        self.n_eval_episodes = n_eval_episodes
        self.deterministic = deterministic
        self.render = False
        self.log_path = None if log_path is None else os.path.join(log_path, "evaluations")
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[float]] = []
        self._is_success_buffer: list[float] = []
        self.last_result: Evaluation | None = None
        self._probe: Probe | None = None
        self._has_varied = False
        self._winning_score: Score | None = None

    @property
    def best_value(self) -> float:
        """The best model's start value; -inf until there is one.

        The greatest of several noisy estimates is too high. So the model that won is evaluated once
        more, when this is read or training ends.
        """
        best = self._best_so_far
        had_luck = self._has_varied and self._n_evaluations > 1
        if had_luck and best.weights and best.score is self._winning_score:
            best.score = replace(best.score, episodes=self._play_best())
        return best.score["value"].value if best.exists else -math.inf

    def init_callback(self, model: BaseAlgorithm) -> None:
        super().init_callback(model)
        if self._best_so_far.exists:
            self._measure_best()

    def _on_step(self) -> bool:
        if not self.eval_freq or self.n_calls % self.eval_freq:
            return True
        go_on = self._evaluate_and_act()
        if self._why_no_return and (self.callback or self._best_by != "value"):
            self._warn_once("no return", f"There is no return to go by. {self._why_no_return}")
        return go_on

    def _on_training_end(self) -> None:
        _ = self.best_value  # While eval_env is still open.

    def _history_files(self) -> list[PathLike | None]:
        return [evaluations_file(self.log_path)]

    def _open_histories(self, folder: RunFolder) -> None:
        super()._open_histories(folder)
        has_folder = self.log_path is not None or self.best_model_save_path is not None
        if has_folder and not self.n_calls:  # Evaluations come as if training had never stopped.
            self.n_calls = _clock.now(self.model) // self.training_env.num_envs

    def _options(self, **changes: Any) -> Options:
        usual = {"deterministic": self.deterministic, "n_episodes": self.n_eval_episodes}
        return self._usual_options(gamma=self._gamma, **usual | changes)

    @property
    def _gamma(self) -> float:
        return first_gamma(self._given_gamma, model_gamma(self.model))

    def _play_episodes(self, n_episodes: int | None, purpose: str) -> EpisodeEstimates:
        if purpose != "evaluation":
            return self._run(n_episodes, purpose)[1]
        self._probe = None
        if not (why_unreadable(self.model, self._gamma) or lost_normalizer(self.model)):
            self._probe = Probe(partial(ModelCritic, self.model, self.deterministic))
        result, episodes = self._run(None, purpose, filter(None, [self._probe]))
        self.last_result = result
        self._has_varied |= not result.start.stderr <= 1e-9 * abs(result.start.value)
        return episodes

    def _keep_if_best(self, score: Score, reached: bool) -> bool:
        is_best = super()._keep_if_best(score, reached)
        if is_best:
            self._winning_score = score
        return is_best

    def _log_evaluation(self, episodes: EpisodeEstimates | None, score: Score) -> None:
        result, now = self.last_result, _clock.now(self.model)
        assert result is not None and episodes is not None
        epsilon = 0.0 if self.deterministic else getattr(self.model, "exploration_rate", 0.0)
        metrics = _logging.metrics_of(self.model, result, epsilon) | _logging.averages(score)
        if self._probe and math.isnan(metrics["critic_bias"]):
            bias = calibration_of(self._probe, result.gamma, result.confidence).bias
            metrics |= {"critic_bias": bias.value}
            metrics |= {"critic_bias_low": bias.low, "critic_bias_high": bias.high}
        self._is_success_buffer = episodes.samples["success_rate"]
        _logging.append_to_lists(self, now, episodes)
        self._episode_history.add(now, metrics | _logging.episode_columns(episodes))
        _logging.record(self.logger, _GROUP, metrics)
        _logging.record(self.logger, "eval", _logging.plain_means(episodes))
        if self._plot:
            with borrowed_generators(as_seeds(0), []):  # It may make the environment, for its map.
                _logging.record_plot(self.logger, _GROUP, result, self.eval_env)
        _logging.write(self.logger, (_GROUP, "eval"), self.num_timesteps)
