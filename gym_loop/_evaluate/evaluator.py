"""The options of `evaluate`, and the run that they call for."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gym_loop._base.checks import as_count, as_flag, as_positive, check_choice
from gym_loop._base.notes import Note, has_code
from gym_loop._estimators.arguments import EstimatorLike, make_estimator, refuse_instance
from gym_loop._evaluate.evaluation import AVERAGES, Evaluation
from gym_loop._evaluate.measurement import Measurement
from gym_loop._evaluate.rollout import Listener, Plan
from gym_loop._evaluate.run import Run
from gym_loop._evaluate.workers import as_workers
from gym_loop._intervals.interval import Interval
from gym_loop._policies import model_gamma
from gym_loop._steps.states import Names, StateFn, to_states

_WELL_SEEN, _PATIENCE = 30, 20_000


@dataclass(kw_only=True)
class Options:
    """Those of `evaluate`, which explains them, with their defaults and their checks."""

    gamma: float | None = None
    n_steps: int = 100_000
    precision: float | None = None
    precision_of: str = "value"
    min_steps: int = 10_000
    deterministic: bool = True
    estimator: EstimatorLike = "loop"
    states: Iterable[Any] | None = None
    state_fn: StateFn | None = None
    confidence: float = 0.95
    interval: str = "normal"
    return_range: tuple[float, float] | None = None
    n_jobs: int = 1
    cache_policy: bool | None = None
    progress_bar: bool = False
    n_episodes: int | None = None
    keep_steps: int = 1_000_000
    label_fn: Callable[[Any], str] | None = None
    n_envs: int = 1

    def __post_init__(self) -> None:
        self.wanted = Interval.parse(self.confidence, self.interval, self.return_range)
        self.n_steps = as_count("n_steps", self.n_steps)
        self.min_steps = as_count("min_steps", self.min_steps)
        self.deterministic = as_flag("deterministic", self.deterministic)
        self.n_jobs, self.n_envs = as_workers(self.n_jobs), as_count("n_envs", self.n_envs, 1)
        if self.precision is not None:
            self.precision = as_positive("precision", self.precision)
        check_choice("precision_of", self.precision_of, ("value", *AVERAGES))
        if self.states is not None:
            self.states = to_states(self.states)
        if self.cache_policy is not None:
            self.cache_policy = as_flag("cache_policy", self.cache_policy)
        if self.n_episodes is not None:
            self.n_episodes = as_count("n_episodes", self.n_episodes, 1)


class Evaluator:
    """A `Run`, and the `Measurement` of it. What the options cannot give shows before any step."""

    def __init__(
        self, policy: Any, env: Any, options: Options, listeners: Iterable[Listener] = ()
    ) -> None:
        made = make_estimator(
            options.estimator, options.gamma, options.states, model_gamma=model_gamma(policy)
        )
        dry_run = made._estimate(options.wanted)
        if (
            options.precision
            and options.precision_of == "value"
            and has_code(dry_run.notes, "no_intervals")
        ):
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
        plan = Plan(
            policy,
            env,
            options.n_steps,
            options.deterministic,
            options.state_fn,
            options.cache_policy,
            options.n_episodes,
            needs_states=bool(made._settings.get("states")),
            n_envs=options.n_envs,
            n_jobs=n_jobs,
        )
        self._options, self._precise = options, False
        names = Names(options.label_fn)
        self.measurement = Measurement(made, options.wanted, options.keep_steps, names)
        self.run = Run(plan, [self.measurement, *listeners])

    def evaluate(self, seed: Any) -> Evaluation:
        """Run until the budget is spent, or the value is known well enough."""
        return self.run.complete(seed, self.result, self._options.progress_bar, self._advance)

    def play_episodes(self, seed: Any, longest: int) -> Evaluation:
        """Run until ``n_episodes`` have ended, or one has gone on for over ``longest`` steps."""

        def advance() -> list[Note]:
            for goal in itertools.count(longest, longest):
                if self.run.advance(goal, self._options.n_episodes):
                    break
                if self.measurement.longest_unfinished() >= longest:
                    text = f"An episode was still running after {longest:,} steps."
                    return [Note("long_episode", text)]
            return []

        return self.run.complete(seed, self.result, advance=advance)

    def result(self, notes: Iterable[Note] = ()) -> Evaluation:
        """Of the steps so far. ``notes`` say how the run ended."""
        return self.measurement.result(self.run.notes(), list(notes), self._precise)

    def _advance(self) -> list[Note]:
        precision, n_episodes = self._options.precision, self._options.n_episodes
        for goal in self._looks():
            finished = self.run.advance(goal, n_episodes)
            if precision and self._is_precise(precision):
                self._precise = True
                break
            if finished:
                break
        notes = []
        if precision and not self._precise:
            text = f"The budget ran out before the precision {precision:g} was reached."
            notes.append(Note("budget_spent", text))
        if n_episodes and not (finished or self._precise):
            text = f"The budget ran out before {n_episodes:,} episodes had ended: raise n_steps."
            notes.append(Note("budget_spent", text))
        return notes

    def _is_precise(self, precision: float) -> bool:
        name = "start" if self._options.precision_of == "value" else self._options.precision_of
        if name == "start" and not self.measurement.rough_start().half_width <= precision:
            return False
        result = self.result()
        if result.n_steps < _PATIENCE and _is_at_a_frontier(result):
            return False
        estimate = getattr(result, name)
        return estimate.half_width <= precision and not math.isnan(estimate.value)

    def _looks(self) -> Iterator[int]:
        """When to look at the precision. Workers start afresh after a look, so they get fewer."""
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
