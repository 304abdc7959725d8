"""The callback that measures the policy as it would be deployed."""

import math
import os
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from gym_loop._base.checks import as_count, as_seeds
from gym_loop._critic.calibration import Calibration, calibration_of
from gym_loop._critic.probe import Probe
from gym_loop._critic.sb3 import ModelCritic, why_unreadable
from gym_loop._estimators.arguments import (
    EstimatorLike,
    first_gamma,
    make_estimator,
    refuse_instance,
)
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.evaluator import Options
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._policies import model_gamma
from gym_loop._policies.sb3 import lost_normalizer
from gym_loop._steps.states import StateFn
from gym_loop.sb3 import _clock, _logging
from gym_loop.sb3._judging import JudgingCallback
from gym_loop.sb3._scores import EvaluatedScore, Score

_GROUP = "eval_value"


class StateValueEvalCallback(JudgingCallback):
    """Runs `gym_loop.evaluate` now and then, for per-state values and the critic's bias.

    It logs the episode averages, ``start`` and the critic's figures under ``eval_value/``. Its
    budget is in steps, so it cannot hang, and it leaves training's random numbers alone. Where the
    critic cannot be checked state by state, its bias is that of `gym_loop.evaluate_critic`.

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
        best_by: ``"value"``, ``"episode_return"`` or ``"success_rate"``. By default the return if
            training stops at a target, and else the start value.
        callback_on_new_best: Called after each new best model.
        callback_after_eval: Called after each evaluation.
        verbose: From 1 on, print each result. Each kind of note is printed once.
        plot: Whether to send the value plot to TensorBoard too, as ``eval_value/values``.
        n_eval_episodes: Stop an evaluation after this many episodes; ``n_steps`` is still the cap.
        reward_threshold: Stop training once the return has surely reached this.

    It has the attributes of ``EvalCallback``, for its subclasses, and these:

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
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        best_by: str | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        verbose: int = 1,
        plot: bool = False,
        n_eval_episodes: int | None = None,
        reward_threshold: float | None = None,
    ) -> None:
        super().__init__(
            eval_env=eval_env,
            best_model_save_path=best_model_save_path,
            best_by=best_by,
            reward_threshold=reward_threshold,
            callback_on_new_best=callback_on_new_best,
            callback_after_eval=callback_after_eval,
            verbose=verbose,
            plot=plot,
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
        self._seeds = None if seed is None else as_seeds(seed)
        self.last_result: Evaluation | None = None
        self._has_varied = False
        self._chosen: Score | None = None  # The score that made the best model win.

    @property
    def best_value(self) -> float:
        """The best model's start value; -inf until there is one.

        The score that chose it was picked for being high. So it is evaluated once more, when this
        is read or training ends, unless there was no luck to pick.
        """
        incumbent = self._incumbent
        had_luck = self._has_varied and self._n_looks > 1
        if had_luck and self._chosen and incumbent.score is self._chosen:
            incumbent.score = self._evaluate(incumbent.model)
        return incumbent.value

    def _init_callback(self) -> None:
        super()._init_callback()
        history = None if self.log_path is None else f"{self.log_path}.npz"
        same_model = self._folder.open(self.model, history, self.best_model_save_path)
        if not same_model and self._incumbent.model is not None:
            self._start_afresh()
        if history or self.best_model_save_path is not None:  # As if it had never stopped.
            self.n_calls = self.n_calls or _clock.now(self.model) // self.training_env.num_envs
        self._meet_incumbent()

    def _on_training_end(self) -> None:
        self._folder.close()
        _ = self.best_value  # While eval_env is still open.

    def _meet_incumbent(self) -> None:
        """Evaluate the saved model, unless this callback knows it."""
        incumbent = self._incumbent
        incumbent.refresh()
        if incumbent.model is not None and incumbent.score is None:
            incumbent.score = self._evaluate(incumbent.model)
            self.best_mean_reward = max(-math.inf, incumbent.score["episode_return"].value)

    @property
    def _gamma(self) -> float:
        return first_gamma(self._given_gamma, model_gamma(self.model))

    def _options(self, **changes: Any) -> Options:
        return self._usual_options(
            gamma=self._gamma,
            deterministic=self.deterministic,
            n_episodes=self.n_eval_episodes and max(self.n_eval_episodes, self._referee.wanted),
            **changes,
        )

    def _on_step(self) -> bool:
        _clock.tick(self.model)
        if not self.eval_freq or self.n_calls % self.eval_freq:
            return True
        self._meet_incumbent()
        probes = []
        if not (why_unreadable(self.model, self._gamma) or lost_normalizer(self.model)):
            probes = [Probe(partial(ModelCritic, self.model, self.deterministic))]
        score = self._evaluate(self.model, *probes)
        self.last_result = score.result
        self._has_varied |= not score["value"].stderr <= 1e-9 * abs(score["value"].value)
        self._log(score, *probes)
        if math.isnan(score["episode_return"].value) and (
            self.callback or self._best_by != "value"
        ):
            self._say("no return", f"There is no return to go by. {self._no_return}")
        return self._conclude(score)

    def _challenge(self, score: Score, wins: bool) -> bool:
        mean, record = score["episode_return"].value, self.best_mean_reward
        # As with EvalCallback, a record that the user has set must be beaten too.
        falls_short = self._best_by == "episode_return" and mean <= record and not wins
        is_best = not falls_short and self._incumbent.challenge(self.model, score, wins)
        self.best_mean_reward = max(record, mean)  # NaN is never greater.
        if is_best:
            self._chosen = score
        return is_best

    def _log(self, score: EvaluatedScore, probe: Probe | None = None) -> None:
        result = score.result
        epsilon = 0.0 if self.deterministic else getattr(self.model, "exploration_rate", 0.0)
        metrics = _logging.metrics_of(self.model, result, epsilon) | _logging.averages(score)
        calibration = None
        if probe and math.isnan(metrics["critic_bias"]):
            calibration = calibration_of(probe, result.gamma, result.confidence)
            bias = calibration.bias
            metrics.update(
                critic_bias=bias.value, critic_bias_low=bias.low, critic_bias_high=bias.high
            )
        if self.verbose >= 1:
            self._print(result, calibration)
        _logging.record(self.logger, _GROUP, metrics)
        if self._plot:
            with borrowed_generators(as_seeds(0), []):  # It may make the environment, for its map.
                _logging.record_plot(self.logger, _GROUP, result, self.eval_env)
        _logging.write(self.logger, _GROUP, self.num_timesteps)
        self._is_success_buffer = result._sample("success_rate").tolist()
        if set(self._is_success_buffer) <= {0, 1}:  # Then SB3 has them as flags.
            self._is_success_buffer = list(map(bool, self._is_success_buffer))
        if self._is_success_buffer:
            self.evaluations_successes.append(self._is_success_buffer)
        self.evaluations_timesteps.append(_clock.now(self.model))
        self.evaluations_results.append(result.episodes["return"].tolist())
        self.evaluations_length.append(result.episodes["length"].tolist())
        self._folder.add_row(metrics)

    def _print(self, result: Evaluation, calibration: Calibration | None) -> None:
        print(
            f"Evaluation at timestep {_clock.now(self.model):,}: episode return "
            f"{result.episode_return}, start value {result.start}"
            + (f", critic bias {calibration.bias}" if calibration else "")
        )
        for title, source in (("Note", result), ("Note on the critic", calibration)):
            for note in () if source is None else source.notes:
                self._print_once(title + note.code, f"{title}: {note}")
