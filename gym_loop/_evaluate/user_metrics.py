"""The user's own metrics: numbers that are read from the ``info`` of each episode's last step."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gym_loop._base.checks import as_number

InfoFn: TypeAlias = Callable[[dict[str, Any]], Any]
# By name, a key of the info or a function of it.
UserMetrics: TypeAlias = Mapping[str, str | InfoFn]
MetricsLike: TypeAlias = Iterable[str] | UserMetrics | None
# By name, what one episode came to. A flag stays a bool, so that its mean is known to be a rate.
Outcome: TypeAlias = dict[str, float | bool]

SUCCESS = "success_rate"
# Metrics share tables, logs and files with these names.
_TAKEN = frozenset(
    """value average_reward episode_return discounted_return episode_length return length
    terminated policy stderr low high count behind contender n_steps seeds timesteps results
    ep_lengths successes mean_reward mean_ep_length start greedy n_states critic_bias critic_rmse
    eval_steps evaluated file allow_pickle""".split()  # noqa: SIM905
)


def as_user_metrics(metrics: MetricsLike) -> UserMetrics:
    """Check a ``metrics`` argument, and give each of its entries a name."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Iterable):
        raise TypeError(f"metrics must be a list of keys, or a dict of functions, got {metrics!r}")
    keys = [metrics] if isinstance(metrics, str) else list(metrics)
    for name in keys:
        if not (isinstance(name, str) and name):
            raise TypeError(
                f"metrics must have names, got {name!r}: pass keys of info, or a dict such as "
                "{'won': function}"
            )
    named = dict(metrics) if isinstance(metrics, Mapping) else {key: key for key in keys}
    for name, source in named.items():
        if not (isinstance(source, str) or callable(source)):
            raise TypeError(
                f"metrics[{name!r}] must be a key of info or a function of info, got {source!r}"
            )
        stem, _, ending = name.rpartition("_")
        if name in _TAKEN or (ending in ("low", "high") and stem in {*_TAKEN, *named, SUCCESS}):
            raise ValueError(
                f"the name {name!r} in metrics is taken by another result: choose your own, as in "
                f"metrics={{'my_{name}': {name!r}}}"
            )
    return named


def read_outcome(
    metrics: UserMetrics,
    info: Mapping[str, Any],
    episode_return: float,
    length: int,
    is_monitored: bool,
) -> Outcome:
    """Read each metric from the ``info`` of an episode's last step.

    Its ``"episode"`` gets the return and the length that we report: a Monitor's, else the agent's.
    """
    reported = info["episode"] if isinstance(info.get("episode"), Mapping) else {}
    totals = {"r": episode_return, "l": length}
    whole = {**info, "episode": {**totals, **reported} if is_monitored else {**reported, **totals}}
    return {name: _read(name, source, whole) for name, source in metrics.items()}


def _read(name: str, source: str | InfoFn, info: dict[str, Any]) -> float | bool:
    try:
        found = info[source] if isinstance(source, str) else source(info)
    except KeyError as error:
        raise ValueError(
            f"the metric {name!r} needs the key {error}, but the info of an episode's last step "
            f"has only {list(info)}. If some episodes lack it, pass a function that uses info.get"
        ) from error
    except Exception as error:  # A user's function can fail in any way.
        raise ValueError(f"the metric {name!r} failed with {error!r}") from error
    number = as_number(f"the metric {name!r}", found)
    if not math.isfinite(number):
        raise ValueError(f"the metric {name!r} must be finite, got {reprlib.repr(found)}")
    is_flag = isinstance(found, bool) or getattr(found, "dtype", None) == np.dtype(bool)
    return bool(number) if is_flag else number
