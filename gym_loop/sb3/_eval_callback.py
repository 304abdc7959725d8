"""The callback that measures the policy as it would be deployed."""

import copy
import importlib
import math
import os
import warnings
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    EventCallback,
    StopTrainingOnNoModelImprovement,
)
from stable_baselines3.common.vec_env import VecEnv

from gym_loop._base.checks import as_count, as_seeds, check_choice
from gym_loop._base.notes import Note
from gym_loop._critic.calibration import Calibration, calibration_of
from gym_loop._critic.probe import Probe
from gym_loop._critic.sb3 import ModelCritic, why_unreadable
from gym_loop._estimators import EstimatorLike, first_gamma, make_estimator, refuse_instance
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.evaluator import Evaluator, Options
from gym_loop._evaluate.metrics import METRICS, VALUE
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._policies import model_gamma
from gym_loop._policies.sb3 import lost_normalizer, normalizers_of
from gym_loop._recording.envs import is_env, layers, sub_envs
from gym_loop._recording.sb3 import normalizers
from gym_loop._steps.states import StateFn
from gym_loop.sb3 import _clock, _logging
from gym_loop.sb3._run_folder import RunFolder

_GROUP = "eval_value"


class StateValueEvalCallback(EventCallback):
    """Takes the place of ``EvalCallback``: it runs `gym_loop.evaluate` now and then.

    It logs what `StateValueCallback` does, under ``eval_value/``, and ``episode_return``. Its
    budget is in steps, so it cannot hang, and it leaves training's random numbers alone. Where
    the critic cannot be checked state by state, its bias is that of `gym_loop.evaluate_critic`.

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
        best_by: What makes a model the best: its start ``"value"`` or its ``"episode_return"``.
            Where a note puts a start value in doubt, the discounted returns are compared instead.
        callback_on_new_best: Called after each new best model.
        callback_after_eval: Called after each evaluation.
        verbose: From 1 on, print each result. A note that doubts nothing is printed once.
        plot: Whether to send the value plot to TensorBoard too, as ``eval_value/values``.
        n_eval_episodes: Stop an evaluation after this many episodes; ``n_steps`` is still the cap.

    It has the attributes of ``EvalCallback``, for its subclasses, and these:

    Attributes:
        last_result: The latest `Evaluation`, or None.
        best_value: The highest start value so far. As the greatest of noisy estimates it is too
            high: evaluate the saved model afresh.
        best_mean_reward: The highest mean undiscounted episode return so far, which SB3's
            stop-training callbacks read.
        last_mean_reward: The latest one.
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
        best_by: str = "value",
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        verbose: int = 1,
        plot: bool = False,
        n_eval_episodes: int | None = None,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        check_choice("best_by", best_by, ("value", "episode_return"))
        make_estimator(estimator, gamma)
        refuse_instance(estimator, "StateValueEvalCallback")
        if plot:
            importlib.import_module("gym_loop.plotting")  # Without matplotlib, fail now.
        self._options = partial(
            Options,
            n_steps=as_count("n_steps", n_steps, 1),
            precision=precision,
            estimator=estimator,
            state_fn=state_fn,
        )
        self._given_gamma = gamma
        self._codes_printed: set[str] = set()
        self.eval_env = eval_env
        self.eval_freq = as_count("eval_freq", eval_freq)
        self.n_eval_episodes = n_eval_episodes
        self.deterministic = deterministic
        self.render = False
        self.warn = True
        self.log_path = None if log_path is None else os.path.join(log_path, "evaluations")
        self.best_model_save_path = best_model_save_path
        self.callback_on_new_best = callback_on_new_best
        if callback_on_new_best is not None:
            callback_on_new_best.parent = self
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[float]] = []
        self._is_success_buffer: list[float] = []
        self._seeds = None if seed is None else as_seeds(seed)
        self._best_by, self._plot = METRICS[best_by], plot
        self._folder = RunFolder()
        self.last_result: Evaluation | None = None
        self._incumbent: Evaluation | None = None
        self._record_in_doubt = False
        self.best_value = self.best_mean_reward = self.last_mean_reward = -math.inf

    def _init_callback(self) -> None:
        self._seeds = self._seeds or as_seeds(self.model.seed)
        if is_env(self.eval_env) and _cores(self.eval_env) & _cores(self.training_env):
            warnings.warn(
                "eval_env is the training environment, so each evaluation corrupts a training "
                "episode. Pass a separate one.",
                stacklevel=2,
            )
        with borrowed_generators(as_seeds(0), []):
            self._run(
                self.model, None, n_steps=0
            )  # A mistake should show now, not at the first evaluation.
        history = None if self.log_path is None else f"{self.log_path}.npz"
        if not self._folder.open(self.model, history, self.best_model_save_path):
            self._start_from(None)
        if history or self.best_model_save_path is not None:  # As if it had never stopped.
            self.n_calls = self.n_calls or _clock.now(self.model) // self.training_env.num_envs
        self._meet_incumbent()
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        _clock.tick(self.model)  # This comes before any callback can save the model.
        super().update_child_locals(locals_)

    def _on_training_end(self) -> None:
        self._folder.close()

    def _meet_incumbent(self) -> None:
        """Evaluate the saved model, unless this callback knows it."""
        if self._folder.has_changed(self._folder.model_file):
            saved = self._folder.load_best()
            self._start_from(saved and self._run(saved, None, self._next_seed()))

    def _start_from(self, incumbent: Evaluation | None) -> None:
        if incumbent is not None or self._incumbent is not None:
            self.best_value = self.best_mean_reward = -math.inf
        self._incumbent, self._record_in_doubt = None, False
        if incumbent is not None:
            self._adopt(incumbent)

    def _adopt(self, result: Evaluation) -> None:
        self._incumbent = result
        self._raise_records(result)

    def _raise_records(self, result: Evaluation) -> None:
        self._record_in_doubt |= bool(self._best_by.doubts(result))
        # NaN is never greater, so `max` keeps the first.
        self.best_value = max(self.best_value, result.start.value)
        self.best_mean_reward = max(self.best_mean_reward, result.episode_return.value)

    def _next_seed(self) -> np.random.SeedSequence:
        """It goes by the history, so that a resumed run does not repeat its first episodes."""
        assert self._seeds is not None
        key = (*self._seeds.spawn_key, self._seeds.n_children_spawned + self._folder.n_rows)
        return np.random.SeedSequence(self._seeds.entropy, spawn_key=key)

    @property
    def _gamma(self) -> float:
        return first_gamma(self._given_gamma, model_gamma(self.model))

    def _new_probe(self) -> Probe | None:
        if why_unreadable(self.model, self._gamma) or lost_normalizer(self.model):
            return None
        return Probe(partial(ModelCritic, self.model, self.deterministic))

    def _run(self, model: Any, probe: Probe | None, seed: Any = None, **more: Any) -> Evaluation:
        def in_step(env: Any) -> Any:
            if isinstance(env, VecEnv):
                _copy_statistics(normalizers_of(model), normalizers(env))
            return env

        # Making an environment may draw random numbers, so that is left to `evaluate`.
        env = (
            (lambda: in_step(self.eval_env()))
            if callable(self.eval_env)
            else in_step(self.eval_env)
        )
        was_training = self.model.policy.training
        options = self._options(
            gamma=self._gamma,
            deterministic=self.deterministic,
            n_episodes=self.n_eval_episodes,
            **more,
        )
        result = Evaluator(model, env, options, [probe] if probe else []).evaluate(seed)
        self.model.policy.set_training_mode(was_training)
        return result

    def _on_step(self) -> bool:
        _clock.tick(self.model)
        if not self.eval_freq or self.n_calls % self.eval_freq:
            return True
        self._meet_incumbent()
        probe = self._new_probe()
        result = self.last_result = self._run(self.model, probe, self._next_seed())
        self._log(result, probe)
        self.last_mean_reward = result.episode_return.value

        by_value, is_best = self._best_by is VALUE, self._beats_incumbent(result)
        if is_best:
            self._folder.save_best(lambda: self._adopt(result))
        else:
            self._raise_records(result)
        if self.best_mean_reward == -math.inf and (self.callback or not by_value):
            warnings.warn(
                "No episode ended within n_steps, so there is no best_mean_reward for "
                "best_by='episode_return' or a stop-training callback to go by. Raise n_steps, or "
                "give eval_env a time limit.",
                stacklevel=2,
            )

        go_on = True
        if is_best:
            if self.verbose >= 1:
                print("New best model. Its estimate was picked for being high, so it flatters.")
            if self.callback_on_new_best is not None:
                go_on = self.callback_on_new_best.on_step()
        if by_value:
            _tell_of_improvement(self.callback, is_best)
        return go_on and self._on_event()

    def _beats_incumbent(self, result: Evaluation) -> bool:
        """By ``best_by``, unless a note puts that in doubt for either model."""
        by, incumbent = self._best_by, self._incumbent
        record = self.best_value if by is VALUE else self.best_mean_reward
        if incumbent is None:
            return by.read(result).value > record
        both = (result, incumbent)
        if not any(by.doubts(run) for run in both):
            # A subclass may have set the record, but one that was in doubt does not count.
            record = by.read(incumbent).value if self._record_in_doubt else record
            return by.read(result).value > record
        fallback = METRICS["discounted_return"]
        if by is VALUE and all(fallback.read(x).count and not fallback.doubts(x) for x in both):
            return fallback.read(result).value > fallback.read(incumbent).value
        if not all(by.doubts(run) for run in both):
            return not by.doubts(result) and not math.isnan(by.read(result).value)
        warnings.warn(f"The best model may not be the best. {by.doubts(result)[0]}", stacklevel=2)
        return by.read(result).value > by.read(incumbent).value

    def _log(self, result: Evaluation, probe: Probe | None) -> None:
        epsilon = 0.0 if self.deterministic else getattr(self.model, "exploration_rate", 0.0)
        metrics = _logging.metrics_of(self.model, result, epsilon)
        metrics["episode_return"] = result.episode_return.value
        metrics["episode_length"] = result.episode_length.value
        metrics["success_rate"] = result.success_rate.value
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
            f"Evaluation at timestep {_clock.now(self.model):,}: start value {result.start}, "
            f"episode return {result.episode_return}"
            + (f", critic bias {calibration.bias}" if calibration else "")
        )
        self._print_notes("Note", result.notes)
        self._print_notes("Note on the critic", calibration.notes if calibration else ())

    def _print_notes(self, title: str, notes: tuple[Note, ...]) -> None:
        for note in notes:
            if note.doubts or note.code not in self._codes_printed:
                print(f"{title}: {note}")
        self._codes_printed |= {note.code for note in notes if not note.doubts}


def _tell_of_improvement(callback: Any, improved: bool) -> None:
    """SB3's callback counts rises of ``best_mean_reward``, which is not what is compared here."""
    if isinstance(callback, StopTrainingOnNoModelImprovement):
        callback.last_best_mean_reward = math.inf  # So it adds 1 to its count, whatever it reads.
        if improved and callback.n_calls >= callback.min_evals:
            callback.no_improvement_evals = -1
    for child in getattr(callback, "callbacks", ()):
        _tell_of_improvement(child, improved)


def _copy_statistics(trained: list[Any], own: list[Any]) -> None:
    """From each ``VecNormalize`` of the training env to its like in the evaluation env."""
    sources, targets = ([x for x in each if x.norm_obs] for each in (trained, own))
    if targets and len(targets) != len(sources):
        raise ValueError(
            f"eval_env normalises observations with {len(targets)} VecNormalize, but the training "
            f"env with {len(sources)}: wrap the two alike"
        )
    for source, target in zip(sources, targets, strict=False):
        target.obs_rms = copy.deepcopy(source.obs_rms)
    for source, target in zip(trained, own, strict=False):
        target.ret_rms = copy.deepcopy(source.ret_rms)


def _cores(env: Any) -> set[int]:
    """The identities of the innermost environments in this process."""
    return {id(layers(each)[-1]) for each in (env, *sub_envs(env))}
