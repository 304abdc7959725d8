"""What a look says of a model, whoever took it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._intervals.results import NO_ESTIMATE, Estimate


@dataclass
class Score:
    """Figures of one model, by name: ``"value"``, and the averages over episodes."""

    figures: dict[str, Estimate]

    def __getitem__(self, name: str) -> Estimate:
        return self.figures.get(name, NO_ESTIMATE)

    def merit(self, name: str) -> float:
        """What models are ranked by; NaN if it lacks that figure."""
        return self[name].value

    def least_return(self, n_looks: int) -> float:
        """A lower bound that allows for this many looks; NaN if there is none."""
        return math.nan

    def of_rival(self, model: Any, latest: "Score | None") -> "Score":
        """Another model's score, in a form that can be held against this one."""
        return latest or Score({})


@dataclass
class EvaluatedScore(Score):
    """From real episodes.

    Attributes:
        span: Where looks differ in their episodes, the widest range of one look's returns so far.
    """

    result: Evaluation
    span: float = 0.0

    def merit(self, name: str) -> float:
        """A return loses one unseen outcome that far off, so that a few lucky ones do not last."""
        figure = self[name]
        return figure.value - (name == "episode_return") * self.span / max(figure.count, 1)

    def of_rival(self, model: Any, latest: Score | None) -> Score:
        if isinstance(latest, EvaluatedScore) and latest.span != self.span:
            return replace(latest, span=self.span)
        return super().of_rival(model, latest)


class TrainingScore(Score):
    """From the training episodes. A model carries its own, also in its file."""

    @classmethod
    def given(cls, model: Any, mean_return: float) -> "TrainingScore":
        model._gym_loop_return = mean_return
        return cls.of(model)

    @classmethod
    def of(cls, model: Any) -> "TrainingScore":
        mean = float(getattr(model, "_gym_loop_return", math.nan))
        return cls({"episode_return": Estimate(mean, math.nan, math.nan, math.nan, 0)})

    def of_rival(self, model: Any, latest: Score | None) -> Score:
        return self.of(model)
