"""Turns a source's ``estimator`` argument, and the options beside it, into an estimator."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from gym_loop._checks import as_count, as_gamma, check_choice
from gym_loop._core.states import to_states
from gym_loop._estimators.base import Estimator, same_setting, settings_of
from gym_loop._estimators.segment import LoopEstimator, ModelBasedEstimator
from gym_loop._estimators.td import TDEstimator

DEFAULT_GAMMA = 0.99
KINDS: dict[str, Callable[..., Estimator]] = {
    "loop": LoopEstimator,
    "model": ModelBasedEstimator,
    "td": TDEstimator,
}
EstimatorLike: TypeAlias = str | Callable[[float], Estimator] | Estimator


def first_gamma(*gammas: float | None) -> float:
    return as_gamma(next(gamma for gamma in (*gammas, DEFAULT_GAMMA) if gamma is not None))


def make_estimator(
    estimator: EstimatorLike,
    gamma: float | None,
    states: Iterable[Any] | None = None,
    window: int | None = None,
    *,
    model_gamma: float | None = None,
    default_window: int | None = None,
) -> Estimator:
    """The instance given, or a new estimator. None means that the user has no wish."""
    states = None if states is None else to_states(states)
    window = None if window is None else as_count("window", window, 1)
    if isinstance(estimator, Estimator):
        made, gamma = estimator, first_gamma(gamma, estimator.gamma)
    elif callable(estimator):
        made = estimator(gamma := first_gamma(gamma, model_gamma))
        if not isinstance(made, Estimator) or made.n_steps:
            raise TypeError(f"the estimator function must return a new estimator, got {made!r}")
    elif isinstance(estimator, str):
        check_choice("estimator", estimator, tuple(KINDS))
        options = (
            {} if estimator == "td" else {"states": states, "window": window or default_window}
        )
        made = KINDS[estimator](gamma := first_gamma(gamma, model_gamma), **options)
    else:
        raise TypeError(
            f"estimator must be a name, an estimator or a function of gamma, got {estimator!r}"
        )

    settings = settings_of(made)
    for name, wanted in (("gamma", gamma), ("states", states), ("window", window)):
        if wanted is not None and name not in settings:
            raise ValueError(f"{type(made).__name__} has no {name}, got {name}={wanted!r}")
        if wanted is not None and not same_setting(wanted, settings[name]):
            raise ValueError(f"{name}={wanted!r} contradicts the estimator's {settings[name]!r}")
    return made


def refuse_instance(estimator: EstimatorLike, user: str) -> None:
    if isinstance(estimator, Estimator):
        raise ValueError(
            f"{user} needs a new estimator for each run, so estimator must be a name or a "
            f"function of gamma, not an instance, got {estimator!r}"
        )
