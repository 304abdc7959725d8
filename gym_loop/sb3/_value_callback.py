"""Plays the evaluation episodes of the two callbacks that also estimate state values.

They go through `gym_loop.evaluate`, which records the steps. It takes any kind of environment, and
has random numbers of its own, so the weights that training reaches stay the same.
"""

import copy
import importlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from gym_loop._base.checks import as_seeds
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.evaluator import Evaluator
from gym_loop._evaluate.options import AVERAGES, Options
from gym_loop._evaluate.rollout import Listener
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._policies.models import takes_masks
from gym_loop._policies.sb3 import normalizers_of
from gym_loop._recording import view_of
from gym_loop._recording.envs import cores, is_env, opened
from gym_loop._recording.sb3 import normalizers
from gym_loop.sb3 import _clock
from gym_loop.sb3._callback import EvaluatingCallback
from gym_loop.sb3._scores import EpisodeEstimates

LONGEST_EPISODE = 100_000  # An evaluation gives up on an episode that lasts longer.
_PURPOSES = ("best model", "evaluation", "playing on")


class ValueCallback(EvaluatingCallback):
    """The base of `StateValueCallback` and `StateValueEvalCallback`."""

    def __init__(self, eval_env: Any, seed: int | None, plot: bool, **shared: Any) -> None:
        super().__init__(**shared)
        if plot:
            importlib.import_module("gym_loop.plotting")  # Without matplotlib, fail now.
        self.eval_env, self._plot = eval_env, plot
        self._seeds = None if seed is None else as_seeds(seed)

    def _options(self, **changes: Any) -> Options:
        """The options of `evaluate` for one evaluation."""
        raise NotImplementedError

    def _init_callback(self) -> None:
        """Try ``eval_env`` in a run of no steps, so that a mistake shows before training."""
        super()._init_callback()
        self._seeds = self._seeds or as_seeds(self.model.seed)
        if self.eval_env is None:
            return
        if is_env(self.eval_env) and any(
            x in cores(self.training_env) for x in cores(self.eval_env)
        ):
            self._warn_once(
                "eval_env",
                "eval_env is the training environment, so each evaluation corrupts a training "
                "episode. Pass a separate one.",
            )
        # A mistake should show now, and not at the first evaluation.
        with borrowed_generators(as_seeds(0), []), opened(self.eval_env) as env:
            view = view_of(env)
            with_masks = takes_masks(self.model) and view_of(self.training_env).has("action_masks")
            dry_run = self._options(n_steps=0)
            evaluator = Evaluator(self.model, sync_normalizers(env, self.model), dry_run)
            with evaluator.runner.open(None):
                lacks_masks = with_masks and not evaluator.runner.has_masks
            self._eval_time_limit = view.time_limit
        if lacks_masks:
            raise ValueError(
                "the model trains with action masks, but eval_env gives none: wrap both alike"
            )

    def _sync_statistics(self) -> None:
        sync_normalizers(self.eval_env, self.model)

    def _run(
        self, n_episodes: int | None, purpose: str, listeners: Iterable[Listener] = ()
    ) -> tuple[Evaluation, EpisodeEstimates]:
        """Play ``n_episodes`` whole episodes; or, for None, run within the budget of `_options`.

        The seed goes by the timestep, so that a resumed run does not repeat its episodes.
        """
        assert self._seeds is not None
        when = _clock.now(self.model), self._n_evaluations
        key = (*self._seeds.spawn_key, *when, _PURPOSES.index(purpose), n_episodes or 0)
        seed = np.random.SeedSequence(self._seeds.entropy, spawn_key=key)
        model, given, was_training = self.model, self.eval_env, self.model.policy.training
        # Making an environment may draw random numbers, so that is left to the evaluator.
        env = (
            (lambda: sync_normalizers(given(), model))
            if callable(given)
            else sync_normalizers(given, model)
        )
        if n_episodes is None:
            result = Evaluator(model, env, self._options(), listeners).evaluate(seed)
        else:
            options = self._options(n_episodes=n_episodes, n_steps=LONGEST_EPISODE, precision=None)
            result = Evaluator(model, env, options, listeners).play_episodes(seed, LONGEST_EPISODE)
        model.policy.set_training_mode(was_training)

        has_averages = not math.isnan(result.episode_return.value)
        if purpose == "evaluation" and not has_averages:
            self._why_no_return = (
                f"No episode ended within {result.n_steps:,} steps, or a long one did not. Give "
                "eval_env a time limit."
            )
        names = [*AVERAGES, *self._metrics]
        samples = {name: result._sample(name).tolist() * has_averages for name in names}
        samples["episode_length"] = list(map(int, samples["episode_length"]))
        if set(samples["success_rate"]) <= {0, 1}:  # Then SB3 has them as flags.
            samples["success_rate"] = list(map(bool, samples["success_rate"]))
        return result, replace(self._estimates_of(samples), start_value=result.start)

    def _measure_best(self) -> None:
        """Where a user has replaced ``eval_env``, the best model is evaluated in the new one."""
        best = self._best_so_far
        if best.is_measured and self.eval_env is not self._measured_in:
            best.is_measured, best.is_protected, self.best_mean_reward = False, True, -math.inf
        super()._measure_best()


def sync_normalizers(env: Any, model: BaseAlgorithm) -> Any:
    """Copy the statistics of each of the model's ``VecNormalize`` to its like in ``env``, and
    return that.
    """
    trained, evaluating = normalizers_of(model), normalizers(env) if isinstance(env, VecEnv) else []
    sources, targets = ([x for x in each if x.norm_obs] for each in (trained, evaluating))
    if targets and len(targets) != len(sources):
        raise ValueError(
            f"eval_env normalises observations with {len(targets)} VecNormalize, but the training "
            f"env with {len(sources)}: wrap the two alike"
        )
    for source, target in zip(sources, targets, strict=False):
        target.obs_rms = copy.deepcopy(source.obs_rms)
    for source, target in zip(trained, evaluating, strict=False):
        target.ret_rms = copy.deepcopy(source.ret_rms)
    return env
