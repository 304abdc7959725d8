"""What the two callbacks share: what a look leads to, whoever took it."""

import importlib
import math
import os
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    EventCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)

from gym_loop._base.checks import as_seeds, check_choice
from gym_loop._base.notes import has_code
from gym_loop._evaluate.evaluator import Options
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._recording import view_of
from gym_loop._recording.envs import cores, is_env
from gym_loop._sources.progress import as_threshold
from gym_loop.sb3 import _clock
from gym_loop.sb3._incumbent import FIGURES_FOR, Incumbent
from gym_loop.sb3._referee import Referee, in_step
from gym_loop.sb3._run_folder import RunFolder
from gym_loop.sb3._scores import EvaluatedScore, Score

_UNSURE = "Training goes on until that is sure, allowing for all the looks."


class JudgingCallback(EventCallback):
    """Keeps the best model, calls the child callbacks, and stops at a target."""

    def __init__(
        self,
        *,
        eval_env: Any,
        best_model_save_path: str | os.PathLike[str] | None,
        best_by: str | None,
        reward_threshold: float | None,
        callback_on_new_best: BaseCallback | None,
        callback_after_eval: BaseCallback | None,
        verbose: int,
        plot: bool,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        self.eval_env, self.best_model_save_path = eval_env, best_model_save_path
        self.reward_threshold = as_threshold(reward_threshold)
        self.callback_on_new_best = callback_on_new_best
        if callback_on_new_best is not None:
            callback_on_new_best.parent = self
        stops = _among([callback_on_new_best, self.callback], StopTrainingOnRewardThreshold)
        usual = "episode_return" if stops or reward_threshold is not None else "value"
        self._best_by, self._plot = usual if best_by is None else best_by, plot
        check_choice("best_by", self._best_by, tuple(FIGURES_FOR))
        if plot:
            importlib.import_module("gym_loop.plotting")  # Without matplotlib, fail now.
        self.warn, self._said = True, set[str]()
        self._seeds: np.random.SeedSequence | None = None
        self._folder = RunFolder()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._incumbent = Incumbent(self._folder, self._best_by)
        self._referee, self._n_looks, self._no_return = Referee(self.eval_env), 0, ""
        self.best_mean_reward = self._last_return = -math.inf

    @property
    def best_timestep(self) -> int | None:
        """When the best model was found, in the history's timesteps; None until there is one."""
        return self._folder.best_timestep

    @property
    def last_mean_reward(self) -> float:
        """The latest return; -inf until there is one. It warns if the latest look gave none."""
        if self._no_return:
            text = f"last_mean_reward is still {self._last_return:g}. {self._no_return}"
            self._say("last_mean_reward", text)
        return self._last_return

    @last_mean_reward.setter
    def last_mean_reward(self, value: float) -> None:
        self._last_return, self._no_return = value, ""

    def _say(self, topic: str, text: str) -> None:
        """Warn, once for each topic."""
        if self.warn and topic not in self._said:
            self._said.add(topic)
            warnings.warn(text, stacklevel=2)

    def _init_callback(self) -> None:
        self._seeds = self._seeds or as_seeds(self.model.seed)
        if is_env(self.eval_env) and any(
            x in cores(self.training_env) for x in cores(self.eval_env)
        ):
            self._say(
                "eval_env",
                "eval_env is the training environment, so each evaluation corrupts a training "
                "episode. Pass a separate one.",
            )
        if self.eval_env is not None:  # A mistake should show now, not at the first evaluation.
            with borrowed_generators(as_seeds(0), []):
                dry_run = Referee(self.eval_env).judge(self.model, self._options(n_steps=0), None)
            lacks_masks = has_code(dry_run.result.notes, "no_masks")
            if lacks_masks and view_of(self.training_env).has("action_masks"):
                raise ValueError(
                    "the model trains with action masks, but eval_env gives none: wrap both alike"
                )
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        _clock.tick(self.model)  # This comes before any callback can save the model.
        super().update_child_locals(locals_)

    def _options(self, **changes: Any) -> Options:
        """Those of an evaluation."""
        raise NotImplementedError

    def _evaluate(self, model: Any, *listeners: Any, **changes: Any) -> EvaluatedScore:
        """Its seed goes by the timestep, so that a resumed run does not repeat its episodes."""
        assert self._seeds is not None
        key = (*self._seeds.spawn_key, _clock.now(self.model), int(model is self.model))
        seed = np.random.SeedSequence(self._seeds.entropy, spawn_key=key)
        self._referee.env = self.eval_env  # A subclass may have replaced it.
        score = self._referee.judge(model, self._options(**changes), seed, *listeners)
        in_step(self.eval_env, self.model)
        if model is self.model and math.isnan(score["episode_return"].value):
            self._no_return = (
                f"No episode ended within {score.result.n_steps:,} steps, or a long one did not. "
                "Allow more steps, or give eval_env a time limit."
            )
        return score

    def _challenge(self, score: Score, wins: bool) -> bool:
        """Whether the model is the new best. It sets ``best_mean_reward``."""
        raise NotImplementedError

    def _conclude(self, score: Score, after_eval: bool = True) -> bool:
        """Act on a look at the model. Returns whether training is to go on."""
        self._n_looks = max(self._n_looks + 1, self._folder.n_rows)
        mean, target = score["episode_return"].value, self.reward_threshold
        if not math.isnan(mean):
            self.last_mean_reward = mean
        reached = target is not None and self._shows(score, target)
        lacks_success = score["success_rate"].count < score["episode_length"].count
        if self._best_by == "success_rate" and lacks_success:
            self._say(
                "success", "No episode has had info['is_success']: best_by goes by the return."
            )

        is_best = self._challenge(score, wins=reached and self._best_by == "episode_return")
        if self.verbose >= 1 and reached:
            print(f"Stopping: the return has surely reached {target:g}.")
        elif self.verbose >= 1 and is_best and self.best_model_save_path is not None:
            print("New best model.")
        go_on, on_best = not reached, self.callback_on_new_best
        # The best model's estimate may rise past a target with no new model.
        stops = _among([on_best], StopTrainingOnRewardThreshold)
        if on_best and (is_best or any(self.best_mean_reward >= x.reward_threshold for x in stops)):
            go_on &= bool(on_best.on_step())
        for child in _among([self.callback], StopTrainingOnNoModelImprovement):
            # It counts rises of best_mean_reward. So it adds 1 to its count, whatever it reads.
            child.last_best_mean_reward = math.inf
            if is_best and child.n_calls >= child.min_evals:
                child.no_improvement_evals = -1
        return go_on and (not after_eval or self._on_event())

    def _shows(self, score: Score, target: float) -> bool:
        """Whether the return has surely reached the target."""
        mean, looks = score["episode_return"], self._n_looks
        if isinstance(score, EvaluatedScore):
            reached = self._referee.shows(mean, target, looks)
        else:
            reached = mean.value >= target and score.least_return(looks) >= target
        if self.verbose >= 1 and mean.value >= target and not reached:
            self._print_once("unsure", f"The return seems to have reached {target:g}. {_UNSURE}")
        return reached

    def _print_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            print(text)


def _among(callbacks: Any, kind: type) -> list[Any]:
    """Those of a kind, also inside a ``CallbackList``."""
    inner = (x for each in callbacks for x in _among(getattr(each, "callbacks", ()), kind))
    return [*(each for each in callbacks if isinstance(each, kind)), *inner]
