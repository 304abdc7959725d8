"""How the arguments ``estimator``, ``gamma``, ``states`` and ``window`` choose an estimator."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from gym_loop._base.checks import as_count, as_gamma, check_choice
from gym_loop._estimators.base import Estimator
from gym_loop._estimators.kinds import KINDS, same_setting
from gym_loop._steps.states import to_states

DEFAULT_GAMMA = 0.99
EstimatorLike: TypeAlias = str | Callable[[float], Estimator] | Estimator


def first_gamma(*gammas: float | None) -> float:
    """The first of these discount factors that is given, or else the default."""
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
        options = {"states": states, "window": window or default_window}
        taken = inspect.signature(KINDS[estimator]).parameters
        options = {name: option for name, option in options.items() if name in taken}
        made = KINDS[estimator](gamma := first_gamma(gamma, model_gamma), **options)
    else:
        raise TypeError(
            f"estimator must be a name, an estimator or a function of gamma, got {estimator!r}"
        )

    settings = made._settings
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
