"""SB3's ``EvalCallback``, with intervals, safe files and resuming."""

import math
from typing import Any

from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import sync_envs_normalization

from gym_loop._evaluate.user_metrics import SUCCESS, MetricsLike
from gym_loop._policies.models import takes_masks
from gym_loop.sb3 import _clock, _logging
from gym_loop.sb3._callback import EvaluatingCallback, evaluations_file
from gym_loop.sb3._episodes import play
from gym_loop.sb3._run_folder import PathLike
from gym_loop.sb3._scores import EpisodeEstimates, Score


class EvalCallback(EvaluatingCallback, callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with the same episodes, numbers, keys, files and attributes.

    Each of ``eval/mean_reward``, ``eval/mean_ep_length`` and ``eval/success_rate`` gains a 95%
    interval, under its key with ``_low`` and ``_high``. No kill leaves a file half written, and a
    model that trains on in its own folders goes on with their history and best model.

    Args:
        eval_env: A Gymnasium environment or a ``VecEnv``.
        callback_on_new_best: Is called after each new best model.
        callback_after_eval: Is called after each evaluation.
        n_eval_episodes: The episodes of an evaluation.
        eval_freq: Evaluate every this many calls, each of which is a step of all environments.
        log_path: A folder for the history, ``evaluations.npz``.
        best_model_save_path: A folder for ``best_model.zip``, and its ``VecNormalize`` statistics.
        deterministic: Passed to ``predict``.
        render: Whether to render the evaluation episodes.
        verbose: From 1 on, print a line for each evaluation.
        warn: Whether to warn if ``eval_env`` has no ``Monitor``.
        name: The logger's group, which tells the curves of several callbacks apart.
        reward_threshold: Stop training once the return has surely reached this. An evaluation
            whose mean reaches it plays on until that is settled, for at most 1,000 episodes.
        use_masking: Whether a model that takes action masks gets those of ``eval_env``.
        metrics: Your own numbers for each evaluation episode, as for `gym_loop.evaluate`. The mean
            of each is logged under its name, with ``_low`` and ``_high``.
        best_by: What chooses the best model: ``"episode_return"``, ``"success_rate"``, or the name
            of one of ``metrics``. More is better, and the return breaks a tie.
    """

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: callbacks.BaseCallback | None = None,
        callback_after_eval: callbacks.BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: PathLike | None = None,
        best_model_save_path: PathLike | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        name: str = "eval",
        reward_threshold: float | None = None,
        metrics: MetricsLike = None,
        *,
        use_masking: bool = True,
        best_by: str = "episode_return",
    ) -> None:
        if not (isinstance(name, str) and name):
            raise ValueError(f"name must be a word for the logger's group, got {name!r}")
        if best_by == "value":
            raise ValueError("best_by='value' needs state values: use StateValueEvalCallback")
        callbacks.EvalCallback.__init__(
            self,
            eval_env,
            n_eval_episodes=n_eval_episodes,
            eval_freq=eval_freq,
            log_path=log_path,  # type: ignore[arg-type]
            deterministic=deterministic,
            render=render,
        )
        super().__init__(
            best_model_save_path=best_model_save_path,
            best_by=best_by,
            metrics=metrics,
            reward_threshold=reward_threshold,
            callback_on_new_best=callback_on_new_best,
            callback_after_eval=callback_after_eval,
            verbose=verbose,
            warn=warn,
        )
        self._logger_group, self.use_masking = name, use_masking

    def _init_callback(self) -> None:
        callbacks.EvalCallback._init_callback(self)
        trains_with_masks = takes_masks(self.model) and self.training_env.has_attr("action_masks")
        if self.use_masking and trains_with_masks and not self.eval_env.has_attr("action_masks"):
            raise ValueError(
                "the model trains with action masks, but eval_env gives none: wrap both alike, or "
                "pass use_masking=False"
            )

    def _on_step(self) -> bool:
        if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0:
            return self._evaluate_and_act()
        return True

    def _history_files(self) -> list[PathLike | None]:
        return [evaluations_file(self.log_path)]

    def _sync_statistics(self) -> None:
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.eval_env)

    def _play_episodes(self, n_episodes: int | None, purpose: str) -> EpisodeEstimates:
        """Play episodes as SB3 does. A subclass's own success hook is called as it is there."""
        self._sync_statistics()
        # SB3's own hook only notes successes, which `play` does by itself and sooner.
        hook: Any = self._log_success_callback
        if getattr(hook, "__func__", None) is callbacks.EvalCallback._log_success_callback:
            hook = None
        of_last_evaluation, self._is_success_buffer = self._is_success_buffer, []
        played = play(
            self.model,
            self.eval_env,
            n_episodes or self.n_eval_episodes,
            self.deterministic,
            self.render,
            hook,
            self.warn,
            self.use_masking,
            self._metrics,
        )
        samples = {
            "episode_return": played.returns,
            "episode_length": played.lengths,
            SUCCESS: self._is_success_buffer + played.successes,
            **{name: [outcome[name] for outcome in played.outcomes] for name in self._metrics},
        }
        self._is_success_buffer = (
            samples[SUCCESS] if purpose == "evaluation" else of_last_evaluation
        )
        return self._estimates_of(samples)

    def _log_evaluation(self, episodes: EpisodeEstimates | None, score: Score) -> None:
        assert episodes is not None
        if self.log_path is not None:
            _logging.append_to_lists(self, self.num_timesteps, episodes)
        row = _logging.episode_columns(episodes) | _logging.averages(Score(episodes=episodes))
        self._episode_history.add(_clock.now(self.model), row)
        _logging.record(self.logger, self._logger_group, _logging.plain_means(episodes))
        # As in SB3, a return that is not finite shows too.
        mean = episodes.estimate("episode_return").value
        self.logger.record(f"{self._logger_group}/mean_reward", mean)
        if not math.isfinite(mean):
            self.last_mean_reward = mean
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
