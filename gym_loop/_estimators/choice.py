"""Turns a source's ``estimator`` argument, and the options beside it, into an estimator."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gym_loop._checks import as_count, as_gamma, check_choice
from gym_loop._estimators.base import Estimator, same_setting
from gym_loop._estimators.loop import LoopEstimator
from gym_loop._estimators.model import ModelBasedEstimator
from gym_loop._estimators.td import TDEstimator
from gym_loop._states import State, to_states

DEFAULT_GAMMA = 0.99
KINDS: dict[str, Callable[..., Estimator[Any]]] = {
    kind._KIND: kind for kind in (LoopEstimator, ModelBasedEstimator, TDEstimator)
}
EstimatorLike: TypeAlias = str | Callable[[float], Estimator[Any]] | Estimator[Any]


@dataclass(frozen=True)
class Choice:
    """Checked options, where None means that the user has no wish."""

    estimator: EstimatorLike
    gamma: float | None
    states: tuple[State, ...] | None
    window: int | None

    @classmethod
    def parse(
        cls,
        estimator: EstimatorLike,
        gamma: float | None,
        states: Iterable[Any] | None = None,
        window: int | None = None,
    ) -> "Choice":
        if isinstance(estimator, str):
            check_choice("estimator", estimator, tuple(KINDS))
        elif not (isinstance(estimator, Estimator) or callable(estimator)):
            raise TypeError(
                f"estimator must be a name, an estimator or a function of gamma, got {estimator!r}"
            )
        choice = cls(
            estimator,
            None if gamma is None else as_gamma(gamma),
            None if states is None else to_states(states),
            None if window is None else as_count("window", window, 1),
        )
        choice.make()  # Contradictions show now, not in the middle of a run.
        return choice

    def make(self, model_gamma: float | None = None, window: int | None = None) -> Estimator[Any]:
        """The instance given, or a new estimator. ``window`` is a default, where it applies."""
        gamma = next(g for g in (self.gamma, model_gamma, DEFAULT_GAMMA) if g is not None)
        if isinstance(self.estimator, Estimator):
            made, gamma = self.estimator, self.estimator.gamma if self.gamma is None else gamma
        elif self.estimator == "td":
            made = TDEstimator(gamma)
        elif isinstance(self.estimator, str):
            made = KINDS[self.estimator](gamma, states=self.states, window=self.window or window)
        else:
            made = self.estimator(gamma)
            if not isinstance(made, Estimator) or made.n_steps:
                raise TypeError(f"the estimator function must return a new estimator, got {made!r}")

        settings = made._settings()
        for name, wanted in (("gamma", gamma), ("states", self.states), ("window", self.window)):
            if wanted is None:
                continue
            if name not in settings:
                raise ValueError(f"{type(made).__name__} has no {name}, got {name}={wanted!r}")
            if not same_setting(wanted, settings[name]):
                raise ValueError(
                    f"{name}={wanted!r} contradicts the estimator's {settings[name]!r}"
                )
        return made

    def refuse_instance(self, user: str) -> None:
        if isinstance(self.estimator, Estimator):
            raise ValueError(
                f"{user} needs a new estimator for each run, so estimator must be a name or a "
                f"function of gamma, not an instance, got {self.estimator!r}"
            )
