"""Writes results to SB3's logger, for both callbacks."""

import math
from typing import Any

from stable_baselines3.common.logger import Figure, Logger

from gym_loop._critic.check import check_if_possible
from gym_loop._intervals.results import StateValues
from gym_loop._offline.episode_averages import FIGURES
from gym_loop._sources.progress import with_bounds
from gym_loop.sb3._scores import Score, TrainingScore

_NOT_FOR_FIGURES = ("stdout", "log", "csv", "json")


def metrics_of(model: Any, result: StateValues, epsilon: float) -> dict[str, float]:
    """What both callbacks log, with NaN for what there is not: without a ``model``, its critic."""
    critic = None if model is None else check_if_possible(model, result, epsilon)
    return {
        **with_bounds({"start": result.start}),
        "n_states": int((result._estimates.count > 0).sum()),
        "critic_bias": critic.bias if critic else math.nan,
        "critic_rmse": critic.rmse if critic else math.nan,
    }


def averages(score: Score) -> dict[str, float]:
    return with_bounds({name: score[name] for name in FIGURES})


def record(logger: Logger, group: str, metrics: dict[str, float]) -> None:
    """Replace these unwritten metrics. A NaN is left out: it would break the JSON log."""
    _take(logger, [f"{group}/{name}" for name in metrics])
    for name, metric in metrics.items():
        if math.isfinite(metric):
            logger.record(f"{group}/{name}", metric)


def print_record(now: int, score: Score | None, exploring: StateValues | None) -> None:
    score = score or Score({})
    titles = {"episode_return": "return", "episode_length": "length", "success_rate": "success"}
    if isinstance(score, TrainingScore):
        titles = {"episode_return": "return in training"}
    parts = [f"{title} {score[x]}" for x, title in titles.items() if not math.isnan(score[x].value)]
    if exploring is not None:
        parts.append(f"start value {exploring.start} exploring")
    if not math.isnan(score["value"].value):
        parts.append(f"{'start value ' * (exploring is None)}{score['value']} greedy")
    if parts:
        print(f"Timestep {now:,}: {', '.join(parts)}")


def record_plot(logger: Logger, group: str, result: StateValues, env: Any) -> None:
    from matplotlib.figure import Figure as Canvas

    from gym_loop.plotting import plot_values

    canvas = Canvas(layout="constrained")
    plot_values(result, env, ax=canvas.subplots())
    logger.record(f"{group}/values", Figure(canvas, close=True), exclude=_NOT_FOR_FIGURES)


def write(logger: Logger, group: str, timesteps: int) -> None:
    """Dump the group's unwritten metrics alone, so that SB3's stay with their own timestep."""
    if not (ours := _keys(logger, group)):
        return
    others = _take(logger, [key for key in logger.name_to_value if key not in ours])
    logger.record("time/total_timesteps", timesteps, exclude="tensorboard")
    logger.dump(timesteps)
    for store, entries in zip(_stores(logger), others, strict=True):
        store.update(entries)


def _keys(logger: Logger, group: str) -> list[str]:
    return [key for key in logger.name_to_value if key.startswith(f"{group}/")]


def _stores(logger: Logger) -> list[dict[str, Any]]:
    return [logger.name_to_value, logger.name_to_count, logger.name_to_excluded]


def _take(logger: Logger, keys: list[str]) -> list[dict[str, Any]]:
    return [{key: store.pop(key) for key in keys if key in store} for store in _stores(logger)]
