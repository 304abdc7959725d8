"""What all three callbacks do with an evaluation: play on, log, keep the best model, and stop."""

import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    EventCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)

from gym_loop._base.checks import as_seeds, check_choice
from gym_loop._base.histories import EPISODE_KEYS
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._evaluate.user_metrics import MetricsLike, as_user_metrics
from gym_loop._sources.stopping import MOST_EPISODES, as_threshold, has_reached
from gym_loop.sb3 import _clock, _logging
from gym_loop.sb3._best_model import BestModel
from gym_loop.sb3._history import History
from gym_loop.sb3._run_folder import PathLike, RunFolder
from gym_loop.sb3._scores import METRICS_FOR, EpisodeEstimates, Outcomes, Score
from gym_loop.sb3._training_episodes import TrainingEpisodes


class EvaluatingCallback(EventCallback):
    """The base of our callbacks. `_evaluate_and_act` has the course of one evaluation.

    A subclass says when to evaluate, how episodes are played and what is logged. The bookkeeping is
    in SB3's public methods, so that users' subclasses can override those with an underscore freely.
    """

    eval_env: Any
    n_eval_episodes: Any
    best_mean_reward: float
    _opened_paths: object
    _is_logged = True  # False for an evaluation that only brings the files up to date.
    _measured_in: Any  # The environment that gave the best model its score.

    def __init__(
        self,
        *,
        best_model_save_path: PathLike | None,
        best_by: str | None,
        reward_threshold: float | None,
        callback_on_new_best: BaseCallback | None,
        callback_after_eval: BaseCallback | None,
        verbose: int,
        warn: bool,
        metrics: MetricsLike,
    ) -> None:
        EventCallback.__init__(self, callback_after_eval, verbose)
        self.best_model_save_path: Any = best_model_save_path
        self.reward_threshold, self.warn = as_threshold(reward_threshold), warn
        self.callback_on_new_best = callback_on_new_best
        if callback_on_new_best is not None:
            callback_on_new_best.parent = self
        if best_by is None:
            stops = _among([callback_on_new_best, self.callback], StopTrainingOnRewardThreshold)
            best_by = "episode_return" if stops or reward_threshold is not None else "value"
        self._metrics = as_user_metrics(metrics)
        check_choice("best_by", best_by, tuple({**METRICS_FOR, **self._metrics}))
        self._best_by = best_by
        self._warnings_given: set[str] = set()
        self._run_folder: RunFolder | None = None
        self._episode_history = History(None)
        self._start_run()

    @property
    def best_timestep(self) -> int | None:
        """When the best model was found, in the history's timesteps; None until there is one."""
        return self._best_so_far.timestep

    @property
    def last_mean_reward(self) -> float:
        """The latest return; -inf until there is one. It warns if an evaluation gave none."""
        if self._why_no_return:
            text = f"last_mean_reward is still {self._last_return:g}. {self._why_no_return}"
            if self.reward_threshold is not None:
                text += " Without a return, reward_threshold cannot stop training."
            self._warn_once("last_mean_reward", text)
        return self._last_return

    @last_mean_reward.setter
    def last_mean_reward(self, value: float) -> None:
        self._last_return, self._why_no_return = value, ""

    # SB3 calls these.

    def init_callback(self, model: BaseAlgorithm) -> None:
        super().init_callback(model)
        self._open_folder()
        self._training_episodes.start(model)

    def _init_callback(self) -> None:
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)

    def update_locals(self, locals_: dict[str, Any]) -> None:
        """SB3 calls this at every step, also inside ``EveryNTimesteps``, and before `on_step`."""
        if self._run_folder:
            _clock.tick(self.model)
            self._training_episodes.step(self.model.num_timesteps, locals_)
            if "replay_buffer" in locals_ and "dones" in locals_:
                # A saved model tells by this whether its episodes have just begun. SB3's
                # off-policy algorithms set it at a reset, and never read or update it.
                self.model._last_episode_starts = locals_["dones"]
        super().update_locals(locals_)

    def on_step(self) -> bool:
        _clock.tick(self.model)  # ARS never calls `update_locals`.
        return super().on_step()

    def on_training_end(self) -> None:
        try:
            super().on_training_end()
        finally:
            if self._run_folder:
                self._run_folder.unlock()

    # Subclasses fill these in.

    def _history_files(self) -> list[PathLike | None]:
        """The history files to write, that of the evaluation episodes first."""
        raise NotImplementedError

    def _play_episodes(self, n_episodes: int | None, purpose: str) -> EpisodeEstimates | None:
        """Play episodes with the model's present weights; None if there is no ``eval_env``.

        Args:
            n_episodes: How many; None for an evaluation as the user has specified it.
            purpose: ``"evaluation"``, ``"playing on"`` or ``"best model"``.
        """
        raise NotImplementedError

    def _score_episodes(self, episodes: EpisodeEstimates | None) -> Score:
        """The `Score` of the live model, given its evaluation episodes."""
        return Score(episodes=episodes)

    def _rescore_best(self, challenger: Score) -> None:
        """Bring the best model's score up to date, where it changes with the steps."""

    def _log_evaluation(self, episodes: EpisodeEstimates | None, score: Score) -> None:
        """Log an evaluation, and add it to the histories. ``episodes`` are those asked for."""
        raise NotImplementedError

    # The course of an evaluation.

    def _evaluate_and_act(self, calls_children: bool = True) -> bool:
        """Evaluate the live model, and act on the result. Returns whether training is to go on."""
        if self._opened_paths != (self._history_files(), self.best_model_save_path):
            self._open_folder()  # A subclass may change them as training goes on.
        assert self._run_folder is not None
        self._n_evaluations += 1
        episodes = self._play_episodes(None, "evaluation")
        score, reached = self._settle_target(self._score_episodes(episodes))
        if not math.isnan(mean := score["episode_return"].value):
            self.last_mean_reward = mean
        self._run_folder.check()
        # The model is saved last, so the history always tells of it.
        self._log_evaluation(episodes, score)
        record = self.best_mean_reward
        is_best = self._keep_if_best(score, reached)
        if self.verbose >= 1 and (self._is_logged or is_best):
            print(self._summarize_evaluation(score, is_best, reached))
        if episodes is None and not score.can_be_ranked(self._best_by):
            return True
        has_risen = score.steps is not None and self.best_mean_reward > record
        go_on = self._tell_children(is_best, has_risen)
        return go_on and not reached and (not calls_children or self._on_event())

    def _settle_target(self, score: Score) -> tuple[Score, bool]:
        """Whether the target is surely reached. While it only seems to be, the episodes double."""
        target = self.reward_threshold
        while target is not None and score.source and score["episode_return"].value >= target:
            if has_reached(target, score.source, self._n_evaluations):
                return score, True
            played = score.episodes
            if played is None or not 0 < played.n_episodes < MOST_EPISODES:
                break
            n_more = min(played.n_episodes, MOST_EPISODES - played.n_episodes)
            more = self._play_episodes(n_more, "playing on")
            if more is None or not more.n_episodes:
                break
            score = self._score_episodes(played.joined(more))
        return score, False

    def _keep_if_best(self, score: Score, reached: bool) -> bool:
        """Save the model if it is the best, or has reached the target. Returns whether so."""
        assert self._run_folder is not None
        lacks_success = score["success_rate"].count < score["episode_length"].count
        if self._best_by == "success_rate" and lacks_success:
            text = (
                "No episode has had info['is_success'], so the best model goes by the return. "
                "Have the environment set that key, or define success_rate in metrics."
            )
            self._warn_once("success", text)
        best = self._best_so_far
        best.refresh(self._run_folder.model_file, self.model)
        if best.exists:
            self._measure_best()
            self._rescore_best(score)
        verdict = score.beats(best.score, self._best_by)
        is_best = score.can_be_ranked(self._best_by) and self._is_best(score, verdict)
        is_best |= reached and self._best_by == "episode_return"
        if is_best:
            self._run_folder.check()
            try:
                best.replace(self.model, score, is_beaten=bool(verdict))
            finally:  # An error or Ctrl-C may come after the file has changed.
                if best.score is score:
                    self._measured_in = self.eval_env
                    self._update_best_mean_reward(score)
        self._update_best_mean_reward(score)
        return is_best

    def _is_best(self, score: Score, verdict: bool | None) -> bool:
        """Whether a model is the new best. As in SB3, its return must beat ``best_mean_reward``."""
        mean = score["episode_return"].value
        if self._best_by == "episode_return" and not math.isnan(mean):
            return mean > self.best_mean_reward
        return verdict is not False

    def _update_best_mean_reward(self, score: Score) -> None:
        """Keep ``best_mean_reward`` at the greatest mean so far, as SB3 does."""
        self.best_mean_reward = max(self.best_mean_reward, score["episode_return"].value)

    def _measure_best(self) -> None:
        """Evaluate a best model that someone else has saved, with random numbers of its own."""
        best = self._best_so_far
        if best.is_measured:
            best.is_protected |= self.eval_env is not self._measured_in
            return
        if best.weights is not None:
            seeds = as_seeds(_clock.now(self.model))
            with borrowed_generators(seeds, [self.model.action_space]):
                best.score = replace(best.score, episodes=self._play_best())
            self._update_best_mean_reward(best.score)
        best.is_measured, self._measured_in = True, self.eval_env

    def _play_best(self) -> EpisodeEstimates | None:
        """Play evaluation episodes with the best model's weights in the live network."""
        assert self._best_so_far.weights is not None
        try:
            with self._best_so_far.weights.lent_to(self.model):
                return self._play_episodes(None, "best model")
        finally:
            self._sync_statistics()

    def _sync_statistics(self) -> None:
        """Give the ``VecNormalize`` of ``eval_env`` the statistics that the model now has."""
        raise NotImplementedError

    def _tell_children(self, is_best: bool, has_risen: bool) -> bool:
        """Call ``callback_on_new_best``, and prepare SB3's stop callback for `_on_event`."""
        for child in _among([self.callback], StopTrainingOnNoModelImprovement):
            # It counts rises of best_mean_reward, where we count new best models under any best_by.
            child.last_best_mean_reward = math.inf  # So it adds 1 to its count.
            if is_best and child.n_calls >= child.min_evals:
                child.no_improvement_evals = -1
        on_best = self.callback_on_new_best
        if on_best is None:
            return True
        # The estimate of the best model may rise past a target while that model stays the same.
        stops = _among([on_best], StopTrainingOnRewardThreshold) if has_risen else []
        if is_best or any(self.best_mean_reward >= stop.reward_threshold for stop in stops):
            return bool(on_best.on_step())
        return True

    def _summarize_evaluation(self, score: Score, is_best: bool, reached: bool) -> str:
        """The one line that is printed for an evaluation."""
        line = f"Timestep {_clock.now(self.model):,}: {_logging.describe(score)}"
        if math.isnan(score["episode_return"].value):
            line += f" {self._why_no_return}"
        if is_best:
            line += " New best model."
        if reached:
            line += f" Stopping: the return has surely reached {self.reward_threshold:g}."
        return line

    # Bookkeeping.

    def _start_run(self) -> None:
        """Forget all that belongs to another model's run."""
        self._best_so_far, self._outcomes_met, self._n_evaluations = BestModel(), Outcomes(), 0
        self._training_episodes = TrainingEpisodes(self._outcomes_met)
        self._measured_in = None
        self.best_mean_reward = self.last_mean_reward = -math.inf

    def _open_folder(self) -> None:
        """Claim the folders that the attributes now name."""
        earlier, files = self._run_folder, self._history_files()
        if earlier:
            earlier.unlock()
        self._run_folder = RunFolder(self.model, filter(None, files), self.best_model_save_path)
        self._opened_paths = files, self.best_model_save_path
        if earlier and earlier.run != self._run_folder.run:
            self._start_run()
        self._open_histories(self._run_folder)
        if self.parent is not None:  # SB3 never tells a child callback that training has ended.
            self._run_folder.unlock()
        self._best_so_far.refresh(self._run_folder.model_file, self.model)

    def _open_histories(self, folder: RunFolder) -> None:
        """Open the history. A run that resumes has had its evaluations, and met its outcomes."""
        self._episode_history = history = folder.history(self._history_files()[0], self)
        if not self._n_evaluations:
            self._n_evaluations = len(history)
            for name, key in EPISODE_KEYS.items():
                outcomes: Any = history.columns.get(key, history.columns.get(name, []))
                self._outcomes_met.add(name, np.ravel(outcomes))

    def _estimates_of(self, samples: dict[str, list[Any]]) -> EpisodeEstimates:
        """The means of some evaluation episodes, whose outcomes the run has now met."""
        for name, outcomes in samples.items():
            if name != "success_rate":
                self._outcomes_met.add(name, outcomes)
        return EpisodeEstimates(samples, dict(self._outcomes_met))

    def _warn_once(self, topic: str, text: str) -> None:
        if self.warn and topic not in self._warnings_given:
            self._warnings_given.add(topic)
            warnings.warn(text, stacklevel=2)


def evaluations_file(log_path: PathLike | None) -> str | None:
    """The history's file, from SB3's ``log_path`` attribute, which lacks the ending."""
    return None if log_path is None else f"{os.fspath(log_path).removesuffix('.npz')}.npz"


def _among(callbacks: Iterable[Any], kind: type) -> list[Any]:
    """The callbacks of a kind, also inside a ``CallbackList``."""
    found = []
    for callback in callbacks:
        if isinstance(callback, kind):
            found.append(callback)
        found += _among(getattr(callback, "callbacks", ()), kind)
    return found
