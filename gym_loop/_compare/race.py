"""Runs policies in rounds, and gives further steps only to those that could still win."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import SeedSequence
from tqdm import tqdm

from gym_loop._base.notes import LASTING, Note, has_code
from gym_loop._compare.comparison import Comparison
from gym_loop._compare.judges import Judge
from gym_loop._compare.pooling import Pool
from gym_loop._compare.ranking import INTERRUPTED, Rule, contenders, rank
from gym_loop._estimators import make_estimator
from gym_loop._evaluate.evaluation import Evaluation, Interrupted
from gym_loop._evaluate.measurement import Measurement
from gym_loop._evaluate.repeats import Openings
from gym_loop._evaluate.rollout import Chunk, Plan, RunNotes
from gym_loop._evaluate.run import as_workers, running
from gym_loop._evaluate.seeding import PairedSeeds, borrowed_generators
from gym_loop._intervals.interval import Interval
from gym_loop._steps.states import Names

_GROWTH = 1.5
_FIRST_EPISODES, _FIRST_HORIZONS, _FIRST_STEPS = 10, 5, 100


@contextmanager
def blaming(title: str) -> Iterator[None]:
    """An error keeps its type, and names the policy."""
    try:
        yield
    except Exception as error:
        error.args = (f"{title}: {error}",)
        if title not in str(error):  # It makes its text from something else.
            raise RuntimeError(f"{title}: {error!r}") from error
        raise


def most_telling(judge: Judge, rule: Rule, leader: Any, rivals: list[Any]) -> list[Any]:
    """Whose steps would do most to end the race: the leader's, or those of its worst rival.

    That is LUCB (Kalyanakrishnan et al., 2012). The leader is in every comparison, so it gets as
    much weight as all rivals together (Glynn and Juneja, 2004). Without intervals, all are named.
    """
    risk = rule.risk(judge)
    leads = [judge.lead(leader, rival, risk) for rival in rivals]
    if np.isnan(leads).any():
        return [leader, *rivals]
    own, *others = (judge.estimate(x, judge.level(risk)) for x in (leader, *rivals))
    margins = np.array([own.value - own.low, *(x.high - x.value for x in others)])
    steps = np.array([judge.results[x].n_steps for x in (leader, *rivals)])
    with np.errstate(divide="ignore"):
        prices = steps / margins**2  # In steps, of taking one unit off each squared margin.
    return [leader if prices[0] < prices[1:].sum() else rivals[int(np.argmin(leads))]]


class Entrant:
    """One policy's run, which goes on round by round. Each round begins at a reset.

    Args:
        name: The policy's.
        options: All the arguments of `evaluate`.
        interval: The one that they ask for.
        seeds: Its own; and what its episodes' seeds are made from, if they are paired.
    """

    def __init__(
        self,
        name: Any,
        options: dict[str, Any],
        interval: Interval,
        seeds: SeedSequence | PairedSeeds,
    ) -> None:
        self.name, self._options, self._seeds = name, options, seeds
        estimator = make_estimator(options["estimator"], options["gamma"], options["states"])
        names = Names(options["label_fn"])
        self._measurement = Measurement(estimator, interval, options["keep_steps"], names)
        self._plan = Plan(
            options["policy"],
            options["env"],
            options["state_fn"],
            options["deterministic"],
            options["cache_policy"],
            n_steps=0,
            needs_states=bool(options["states"]),
            n_envs=int(options["n_envs"]),
        )
        self._notes, self._openings = RunNotes(), Openings()
        self._rollouts: dict[tuple[int, int], int] = {}
        self.n_rounds = self.n_steps = self.n_episodes = 0
        self.is_spent = False

    def advance(
        self,
        n_steps: int | None,
        n_episodes: int | None,
        pool: Pool | None,
        progress: Callable[[int], object],
    ) -> None:
        """Take a round of so many steps or episodes, or what the budget has left."""
        left, cap = int(self._options["n_steps"]) - self.n_steps, self._options["n_episodes"]
        if cap is not None:
            n_episodes = min(n_episodes or cap, cap - self.n_episodes)
        plan = replace(self._plan, n_steps=min(n_steps or left, left), n_episodes=n_episodes)

        def consume(rollout: int, chunks: list[Chunk]) -> None:
            number = self._rollouts.setdefault((self.n_rounds, rollout), len(self._rollouts))
            self._measurement.consume(number, chunks)
            for env, chunk in enumerate(chunks):
                self.n_steps += len(chunk.steps)
                self._openings.add(number, env, chunk.steps)
                if pool:
                    pool.add(self.name, number, env, chunk.steps)

        before, n_jobs = self.n_steps, as_workers(self._options["n_jobs"])
        with blaming(repr(self.name)), running(plan, self._next_seed(), n_jobs, False) as (run, _):
            try:
                run.run_to(plan.n_steps, consume, progress)
            finally:
                self._notes = self._notes.joined(run.notes())
        self.n_rounds += 1
        self.n_episodes = self._measurement.n_counted()
        ran_out = plan.n_steps == left and not run.finished
        self.is_spent = ran_out or self.n_steps == before or self.n_episodes >= (cap or math.inf)

    def result(self) -> Evaluation:
        notes = self._notes.joined(RunNotes(tuple(self._openings.notes())))
        return self._measurement.result(*self._measurement.values(notes), notes, [])

    def _next_seed(self) -> Any:
        if isinstance(self._seeds, PairedSeeds):
            return PairedSeeds(self._seeds.own.spawn(1)[0], (*self._seeds.shared, self.n_rounds))
        return self._seeds.spawn(1)[0]


class Race:
    """Best-arm identification, in which each policy's rounds grow by half.

    No policy is out for good. If the lead changes, all must lie behind the new leader.

    Args:
        entrants: The policies.
        judge: From their results, what compares each by its own steps.
        pool: What takes the steps of all, if they are pooled.
        tolerance: With None, all get their whole budget.
        options: All the arguments of `evaluate`, with ``min_steps`` 0 unless it was given.
        dry_run: A result of no steps, which shows what kind of task this is.
    """

    def __init__(
        self,
        entrants: list[Entrant],
        judge: Callable[[dict[Any, Any]], Judge],
        pool: Pool | None,
        tolerance: float | None,
        options: dict[str, Any],
        dry_run: Evaluation,
    ) -> None:
        self._entrants, self._judge, self._pool, self._options = entrants, judge, pool, options
        self._results: dict[Any, Evaluation] = {}
        self._width = as_workers(options["n_jobs"]) * max(dry_run._n_envs, 1)
        horizon = 1 / (1 - dry_run.gamma) if dry_run.gamma < 1 else math.inf
        by = judge({}).by
        # Without states to go on from, a round must not end in mid-episode.
        self._in_steps = by == "average_reward" or (by == "value" and dry_run._has_states)
        self._first = max(_FIRST_EPISODES, self._width)
        if self._in_steps:
            self._first = round(
                max(_FIRST_HORIZONS * min(horizon, 1000), _FIRST_STEPS) * self._width
            )
        n_looks = 2 + math.log(max(options["n_steps"] / self._first, 1), _GROWTH)
        self._rule = Rule(tolerance, math.floor(n_looks))

    def run(self) -> Comparison:
        total = len(self._entrants) * int(self._options["n_steps"])
        with tqdm(total=total, unit="step", disable=not self._options["progress_bar"]) as bar:
            try:
                while due := self._due(bar):
                    for entrant in due:
                        self._advance(entrant, bar.update)
            except KeyboardInterrupt:
                self._results = {x.name: x.result() for x in self._entrants if x.n_steps}
                raise Interrupted(self._ranked([INTERRUPTED])) from None
        return self._ranked([])

    def _due(self, bar: Any) -> list[Entrant]:
        """Those that take the next round: of those most in need, the ones that have had fewest."""
        needy = [x for x in self._entrants if not x.is_spent]
        early = [x for x in needy if not x.n_rounds or x.n_steps < self._options["min_steps"]]
        if early:
            return early
        if self._rule.tolerance is not None:
            judge = self._current_judge()
            doubts = {x.name: judge.doubts(x.name) for x in self._entrants}
            names = contenders(judge, self._rule)
            bar.set_postfix(contenders=len(names))
            if len(names) == 1 or any(x.code in LASTING for own in doubts.values() for x in own):
                return []
            if any(doubts.values()):  # Nothing can be decided until they have lifted.
                needy = [x for x in needy if doubts[x.name]]
            else:
                needy = [x for x in needy if x.name in names]
                if judge.method != "paired":  # Pairs need equal numbers.
                    chosen = most_telling(judge, self._rule, names[0], names[1:])
                    needy = [x for x in needy if x.name in chosen] or needy
        fewest = min((x.n_rounds for x in needy), default=0)
        return [x for x in needy if x.n_rounds == fewest]

    def _advance(self, entrant: Entrant, progress: Callable[[int], object]) -> None:
        size: float = self._first
        if entrant.n_rounds:
            size *= _GROWTH**entrant.n_rounds - _GROWTH ** (entrant.n_rounds - 1)
        amount = self._width * math.ceil(size / self._width)
        if self._rule.tolerance is None and entrant.n_rounds:
            entrant.advance(None, None, self._pool, progress)
        elif self._in_steps:
            entrant.advance(amount, None, self._pool, progress)
        else:
            entrant.advance(None, amount, self._pool, progress)
        result = self._results[entrant.name] = entrant.result()
        if self._pool and has_code(result.notes, "policy_memory"):
            raise ValueError(f"pool=True needs policies without memory, got {entrant.name!r}")

    def _current_judge(self) -> Judge:
        own = self._judge(dict(self._results))
        if self._pool is None:
            return own
        with borrowed_generators(SeedSequence(0), []):  # To ask a random policy takes draws.
            return self._pool.judge(own)

    def _ranked(self, notes: list[Note]) -> Comparison:
        judge = self._current_judge()
        if self._pool and self._pool.failure:
            notes = [*notes, self._pool.failure]
        return rank(judge, self._rule, notes)
