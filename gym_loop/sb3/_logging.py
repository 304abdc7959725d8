"""Writes results to SB3's logger, and puts them in the forms of its history files."""

import math
from typing import Any

from stable_baselines3.common.logger import Figure, Logger

from gym_loop._base.histories import EPISODE_KEYS, SUCCESSES
from gym_loop._critic.check import check_if_possible
from gym_loop._intervals.results import Estimate, StateValues, with_bounds
from gym_loop._offline.episode_averages import EPISODE_METRICS
from gym_loop.sb3._scores import EpisodeEstimates, Score

_NOT_FOR_FIGURES = ("stdout", "log", "csv", "json")
# For each of our metrics, SB3's key in the logger.
_LOGGED_AS = {
    "episode_return": "mean_reward",
    "episode_length": "mean_ep_length",
    "success_rate": "success_rate",
}
_TITLES = {
    "episode_return": "return",
    "episode_length": "length",
    "success_rate": "success rate",
    "value": "start value",
}


def metrics_of(model: Any, result: StateValues, epsilon: float) -> dict[str, float]:
    """The start value, the count of states and the critic's errors; NaN for any that is missing."""
    critic = None if model is None else check_if_possible(model, result, epsilon)
    return {
        **with_bounds({"start": result.start}),
        "n_states": int((result._estimates.count > 0).sum()),
        "critic_bias": critic.bias if critic else math.nan,
        "critic_rmse": critic.rmse if critic else math.nan,
    }


def averages(score: Score) -> dict[str, float]:
    """The averages over an episode, the user's own among them, each with its bounds."""
    return with_bounds({name: score[name] for name in EPISODE_METRICS} | _user_metrics(score))


def _user_metrics(score: Score) -> dict[str, Estimate]:
    return score.episodes.user_metrics if score.episodes else {}


def plain_means(episodes: EpisodeEstimates) -> dict[str, float]:
    """The means of some evaluation episodes under SB3's keys, each with its bounds."""
    usual = {key: episodes.estimate(name) for name, key in _LOGGED_AS.items()}
    return with_bounds(usual | episodes.user_metrics)


def episode_columns(episodes: EpisodeEstimates) -> dict[str, list[Any]]:
    """An evaluation's row under the keys that SB3 has in ``evaluations.npz``."""
    row = {key: episodes.samples[name] for name, key in EPISODE_KEYS.items()}
    if successes := episodes.samples["success_rate"]:
        row[SUCCESSES] = successes
    return row


def append_to_lists(callback: Any, timestep: int, episodes: EpisodeEstimates) -> None:
    """Add an evaluation to the lists that SB3's ``EvalCallback`` has as attributes."""
    callback.evaluations_timesteps.append(timestep)
    callback.evaluations_results.append(episodes.samples["episode_return"])
    callback.evaluations_length.append(episodes.samples["episode_length"])
    if successes := episodes.samples["success_rate"]:
        callback.evaluations_successes.append(successes)


def record(logger: Logger, group: str, metrics: dict[str, float]) -> None:
    """Replace these unwritten metrics. A NaN is left out: it would break the JSON log."""
    _take(logger, [f"{group}/{name}" for name in metrics])
    for name, metric in metrics.items():
        if math.isfinite(metric):
            logger.record(f"{group}/{name}", metric)


def describe(score: Score) -> str:
    """A sentence with the metrics of an evaluation, and where they came from."""
    estimates = {title: score[name] for name, title in _TITLES.items()} | _user_metrics(score)
    parts = [f"{title} {x}" for title, x in estimates.items() if not math.isnan(x.value)]
    return f"{', '.join(parts)}, from {score.origin()}." if parts else "no estimate."


def record_plot(logger: Logger, group: str, result: StateValues, env: Any) -> None:
    """Record the value plot, for the outputs that can show a picture."""
    from matplotlib.figure import Figure as Canvas

    from gym_loop.plotting import plot_values

    canvas = Canvas(layout="constrained")
    plot_values(result, env, ax=canvas.subplots())
    logger.record(f"{group}/values", Figure(canvas, close=True), exclude=_NOT_FOR_FIGURES)


def write(logger: Logger, groups: tuple[str, ...], timesteps: int) -> None:
    """Dump some groups' unwritten metrics alone, so that SB3's stay with their own timestep."""
    ours = [key for key in logger.name_to_value if key.partition("/")[0] in groups]
    if not ours:
        return
    others = _take(logger, [key for key in logger.name_to_value if key not in ours])
    logger.record("time/total_timesteps", timesteps, exclude="tensorboard")
    logger.dump(timesteps)
    for store, entries in zip(_stores(logger), others, strict=True):
        store.update(entries)


def _stores(logger: Logger) -> list[dict[str, Any]]:
    return [logger.name_to_value, logger.name_to_count, logger.name_to_excluded]


def _take(logger: Logger, keys: list[str]) -> list[dict[str, Any]]:
    """Remove some unwritten keys from the logger, and return what it held for them."""
    return [{key: store.pop(key) for key in keys if key in store} for store in _stores(logger)]
