"""Plays evaluation episodes exactly as SB3's ``evaluate_policy`` does, but sooner.

SB3's own function runs the loop. What makes it slow on a discrete task is the call of the network
at every step, so it is handed a predictor that remembers actions. A single environment is also
stepped directly, because a ``DummyVecEnv`` takes longer than most discrete environments do.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Space
from stable_baselines3.common import evaluation
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gym_loop._base.extras import is_from_sb3
from gym_loop._evaluate.user_metrics import Outcome, UserMetrics, read_outcome
from gym_loop._policies.base import Batch, Setting
from gym_loop._policies.models import Cache, PredictPolicy, takes_masks
from gym_loop._policies.sb3 import depends_on_observation_alone
from gym_loop._recording.envs import is_discrete, unbatch

StepHook = Callable[[dict[str, Any], dict[str, Any]], None]
# A network answers for this many observations in about the time of a few single calls.
_ASKED_AT_ONCE = 512


class Played(NamedTuple):
    """The outcomes of some evaluation episodes, in the types that SB3 gives them.

    Attributes:
        successes: ``info["is_success"]`` of each episode that had one.
        outcomes: What the user's metrics came to in each episode.
    """

    returns: list[Any]
    lengths: list[Any]
    successes: list[Any]
    outcomes: list[Outcome]


def evaluate_policy(
    model: Any,
    env: gym.Env[Any, Any] | VecEnv,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: StepHook | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
) -> Any:
    """SB3's ``evaluate_policy``, with the same episodes and results, and with action masks.

    For intervals and per-state values, use `gym_loop.evaluate`.

    Args:
        model: Anything with SB3's ``predict``.
        env: A Gymnasium environment or a ``VecEnv``.
        n_eval_episodes: The number of episodes, which the sub-environments share evenly.
        deterministic: Passed to ``predict``.
        render: Whether to render each step.
        callback: Is called at each step of each sub-environment, with SB3's local and global names.
        reward_threshold: Raise an ``AssertionError`` unless the mean return is above this.
        return_episode_rewards: Whether to return each episode's return and length.
        warn: Whether to warn if ``env`` has no ``Monitor``.
        use_masking: Whether a model that takes action masks gets those of ``env``.

    Returns:
        The mean and the standard deviation of the returns; or, under ``return_episode_rewards``,
        the list of returns and the list of lengths.
    """
    if not isinstance(env, VecEnv):
        env = DummyVecEnv([lambda: env])  # type: ignore[list-item, return-value]
    played = play(
        model, env, n_eval_episodes, deterministic, render, callback, warn, use_masking, {}
    )
    mean = np.mean(played.returns)
    if reward_threshold is not None and not mean > reward_threshold:
        raise AssertionError(f"Mean reward below threshold: {mean:.2f} < {reward_threshold:.2f}")
    if return_episode_rewards:
        return played.returns, played.lengths
    return mean, np.std(played.returns)


def play(
    model: Any,
    env: VecEnv,
    n_episodes: int,
    deterministic: bool,
    render: bool,
    hook: StepHook | None,
    warn: bool,
    use_masking: bool,
    metrics: UserMetrics,
) -> Played:
    """Play the episodes of `evaluate_policy`. A ``hook`` must note any successes itself."""
    masked = use_masking and takes_masks(model) and env.has_attr("action_masks")
    # A hook may change the model between two steps, so then nothing is remembered.
    cache = _cache_for(model, masked) if deterministic and hook is None else None
    if cache and type(env) is DummyVecEnv and env.num_envs == 1 and not render:
        return _play_directly(cache, env, n_episodes, masked, warn, metrics)
    successes: list[Any] = []
    outcomes: list[Outcome] = []

    def on_step(names: dict[str, Any], global_names: dict[str, Any]) -> None:
        if hook:
            hook(names, global_names)
        if not names["done"]:
            return
        info, i = names["info"], names["i"]
        if not hook:
            _note_success(info, successes)
        if metrics and ("episode" in info or not names["is_monitor_wrapped"]):
            totals = names["current_rewards"][i], names["current_lengths"][i]
            outcomes.append(read_outcome(metrics, info, *totals, names["is_monitor_wrapped"]))

    predictor: Any = _Predictor(model, env, cache, masked) if cache or masked else model
    returns, lengths = evaluation.evaluate_policy(
        predictor,
        env,
        n_episodes,
        deterministic,
        render,
        on_step,
        return_episode_rewards=True,
        warn=warn,
    )
    return Played(returns, lengths, successes, outcomes)  # type: ignore[arg-type]


def _note_success(info: dict[str, Any], successes: list[Any]) -> None:
    if (success := info.get("is_success")) is not None:
        successes.append(success)


def _cache_for(model: Any, masked: bool) -> Cache | None:
    """A memory of the model's actions, if it has the same one whenever an observation returns."""
    if not (is_from_sb3(model) and depends_on_observation_alone(model)):
        return None
    space, action_space = model.observation_space, model.action_space
    # The last digits of a continuous action depend on the size of the batch that it came in.
    if not is_discrete(space) or isinstance(action_space, gym.spaces.Box):
        return None
    cache = Cache(PredictPolicy(model, Setting(space, action_space)))
    if not masked and (every := _all_observations(space)) is not None:
        each = unbatch(space, every)
        cache.act_all(Batch(every, each, each, each, None, [False] * len(each)))
    return cache


def _all_observations(space: Space[Any]) -> Any:
    """All that a small space holds, as one batch; None for any other space."""
    if isinstance(space, gym.spaces.Discrete) and space.n <= _ASKED_AT_ONCE:
        return np.arange(space.n)
    if isinstance(space, gym.spaces.MultiDiscrete) and space.nvec.ndim == 1:
        sizes = space.nvec.tolist()
        if math.prod(sizes) <= _ASKED_AT_ONCE:
            return np.indices(sizes).reshape(len(sizes), -1).T
    return None


class _Predictor:
    """Stands for a model in SB3's loop. It adds the action masks, and asks the cache first."""

    def __init__(self, model: Any, env: VecEnv, cache: Cache | None, masked: bool) -> None:
        self._model, self._env, self._cache, self._masked = model, env, cache, masked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)  # A hook finds this object under the name "model".

    def predict(self, observations: Any, **options: Any) -> Any:
        masks = np.stack(self._env.env_method("action_masks")) if self._masked else None
        if self._cache is None:
            return self._model.predict(observations, action_masks=masks, **options)
        each = unbatch(self._env.observation_space, observations)
        shown = Batch(observations, each, each, each, masks, options["episode_start"])
        return np.array(self._cache.act_all(shown)), None


def _play_directly(
    cache: Cache,
    vec_env: DummyVecEnv,
    n_episodes: int,
    masked: bool,
    warn: bool,
    metrics: UserMetrics,
) -> Played:
    """Play the episodes as SB3's loop does with a ``DummyVecEnv`` of one, without its arrays."""
    (env,), played = vec_env.envs, Played([], [], [], [])
    is_monitored = vec_env.env_is_wrapped(Monitor)[0]
    if warn and not is_monitored:
        warnings.warn(
            "Evaluation environment is not wrapped with a ``Monitor`` wrapper, so returns and "
            "lengths are those after any wrapper that changes them.",
            stacklevel=4,
        )
    ask_for_mask = env.get_wrapper_attr("action_masks") if masked else lambda: None
    known: dict[int, Any] = {
        observation: np.int64(action) for observation, action in cache.known.items()
    }
    (observation,) = unbatch(vec_env.observation_space, vec_env.reset())  # It has the seed.
    rounded, total, length = np.zeros(1, np.float32), 0.0, 0  # A VecEnv's rewards are float32.
    while len(played.returns) < n_episodes:
        if type(observation) is not int or (action := known.get(observation)) is None:
            action = np.asarray(cache.act(observation, None, ask_for_mask(), False))[()]
        observation, rounded[0], terminated, truncated, info = env.step(action)
        total, length = total + rounded.item(), length + 1
        if terminated or truncated:
            _note_success(info, played.successes)
            if metrics and ("episode" in info or not is_monitored):
                played.outcomes.append(read_outcome(metrics, info, total, length, is_monitored))
            if not is_monitored:
                played.returns.append(np.float64(total))
                played.lengths.append(np.int64(length))
            elif "episode" in info:  # Without it, only a life has ended.
                played.returns.append(info["episode"]["r"])
                played.lengths.append(info["episode"]["l"])
            total, length = 0.0, 0
            observation, vec_env.reset_infos[0] = env.reset()
    return played
