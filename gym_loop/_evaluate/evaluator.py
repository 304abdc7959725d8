"""Takes the steps that the options of `evaluate` call for, and measures them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gym_loop._base.notes import Note
from gym_loop._estimators.arguments import make_estimator, refuse_instance
from gym_loop._estimators.kernel import FEW_EPISODES
from gym_loop._estimators.kinds import SegmentEstimator
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.measurement import Measurement
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.rollout import Listener
from gym_loop._evaluate.runner import Runner
from gym_loop._policies import model_gamma
from gym_loop._steps.states import StateNames

_WELL_SEEN, _PATIENCE = 30, 20_000


class Evaluator:
    """Evaluates one policy, with a `Runner` that takes steps and a `Measurement` that consumes
    them.

    Options that cannot be met raise an error before any step is taken.
    """

    def __init__(
        self, policy: Any, env: Any, options: Options, listeners: Iterable[Listener] = ()
    ) -> None:
        made = make_estimator(
            options.estimator, options.gamma, options.states, model_gamma=model_gamma(policy)
        )
        made._estimate(options.wanted)  # It raises if it cannot give that interval.
        has_intervals = isinstance(made, SegmentEstimator)
        if options.precision and options.precision_of == "value" and not has_intervals:
            raise ValueError(
                f"{type(made).__name__} has no intervals, so it cannot reach "
                f"precision={options.precision}"
            )
        if (n_jobs := options.n_jobs) > 1:
            refuse_instance(options.estimator, f"n_jobs={n_jobs}")
            try:  # The order in which the workers' steps come must not matter.
                made.merge(make_estimator(options.estimator, made.gamma, options.states))
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"n_jobs={n_jobs} must merge the workers' data, but {error}"
                ) from None
        options = replace(options, needs_states=bool(made._settings.get("states")))
        self._options, self._precise = options, False
        names = StateNames(options.label_fn)
        self.measurement = Measurement(
            made, options.wanted, options.keep_steps, names, tuple(options.user_metrics)
        )
        self.runner = Runner(policy, env, options, [self.measurement, *listeners])

    def evaluate(self, seed: Any) -> Evaluation:
        """Run until the budget is spent, or the value is known well enough."""
        return self.runner.complete(seed, self.result, self._options.progress_bar, self._advance)

    def play_episodes(self, seed: Any, longest: int) -> Evaluation:
        """Run until ``n_episodes`` have ended, or one has gone on for over ``longest`` steps."""

        def advance() -> list[Note]:
            for goal in itertools.count(longest, longest):
                finished = self.runner.advance(goal, self._options.n_episodes)
                if finished or self.measurement.longest_unfinished() >= longest:
                    break
            return []

        return self.runner.complete(seed, self.result, advance=advance)

    def result(self, notes: Iterable[Note] = ()) -> Evaluation:
        """The `Evaluation` of the steps so far. ``notes`` say how the run ended."""
        return self.measurement.result(self.runner.noticed(), list(notes), self._precise)

    def _advance(self) -> list[Note]:
        """Take steps until the precision, the episodes or the budget is reached, and say which."""
        precision, n_episodes = self._options.precision, self._options.n_episodes
        for goal in self._precision_checks():
            finished = self.runner.advance(goal, n_episodes)
            if precision and self._is_precise(precision):
                self._precise = True
                break
            if finished:
                break
        if self.measurement.has_seen_few_starts:
            self.measurement.drawn_starts = tuple(self.runner.draw_starts(FEW_EPISODES))
        notes = []
        if precision and not self._precise:
            text = (
                f"The budget ran out before the precision {precision:g} was reached, so the "
                "interval is wider than you asked for. Raise n_steps."
            )
            notes.append(Note("budget_spent", text))
        if n_episodes and not (finished or self._precise):
            text = (
                f"The budget ran out before {n_episodes:,} episodes had ended, so the averages "
                "are of fewer. Raise n_steps."
            )
            notes.append(Note("budget_spent", text))
        return notes

    def _is_precise(self, precision: float) -> bool:
        """Whether the half-width has reached ``precision``. A cheap estimate is tried first."""
        name = self._options.precision_of
        if name == "value" and not self.measurement.rough_start().half_width <= precision:
            return False
        result = self.result()
        if result.n_steps < _PATIENCE and _is_at_a_frontier(result):
            return False
        estimate = result.start if name == "value" else result._average(name)
        return estimate.half_width <= precision and not math.isnan(estimate.value)

    def _precision_checks(self) -> Iterator[int]:
        """The step counts at which to check the precision.

        Workers start afresh after each check, so they get fewer.
        """
        options = self._options
        in_workers = options.n_jobs > 1
        if options.precision and not (options.n_episodes and in_workers):
            goal = options.min_steps
            while goal < options.n_steps:
                yield goal
                goal += max(goal // (2 if in_workers else 10), 100)
        yield options.n_steps


def _is_at_a_frontier(result: Evaluation) -> bool:
    """Whether most states are well seen, but not all. What lies past the others may be missing.

    A run that has missed a large reward seems precise, so a stop would favour it.
    """
    visits = result._estimates.count
    return bool(len(visits) and visits.min() < _WELL_SEEN <= np.median(visits))
