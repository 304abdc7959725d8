"""Runs policies in rounds, and gives further steps only to those that could still win."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random import SeedSequence
from tqdm import tqdm

from gym_loop._base.notes import LASTING, Note, has_code
from gym_loop._compare.comparison import Comparison
from gym_loop._compare.judges import Judge
from gym_loop._compare.pooling import Pool
from gym_loop._compare.ranking import INTERRUPTED, Rule, contenders, rank
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.evaluator import Evaluator, Options
from gym_loop._evaluate.run import Interrupted
from gym_loop._evaluate.seeding import PairedSeeds, borrowed_generators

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
        evaluator: What runs and measures it.
        seeds: Its own; and what its episodes' seeds are made from, if they are paired.
    """

    def __init__(self, name: Any, evaluator: Evaluator, seeds: SeedSequence | PairedSeeds) -> None:
        self.name, self.evaluator, self.run, self._seeds = name, evaluator, evaluator.run, seeds
        self.n_rounds = self.n_episodes = 0
        self.is_spent = False

    def advance(self, n_steps: int | None, n_episodes: int | None) -> None:
        """Take a round of so many steps or episodes, or what the budget has left."""
        run, before = self.run, self.run.n_steps
        left, cap = run.plan.n_steps - before, run.plan.n_episodes
        if cap is not None:
            n_episodes = min(n_episodes or cap, cap - self.n_episodes)
        n_steps = min(n_steps or left, left)
        with blaming(repr(self.name)), run.open(self._next_seed()):
            finished = run.advance(n_steps, n_episodes)
        self.n_rounds += 1
        self.n_episodes = self.evaluator.measurement.n_counted()
        ran_out = n_steps == left and not finished
        self.is_spent = ran_out or run.n_steps == before or self.n_episodes >= (cap or math.inf)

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
        options: Those of `evaluate`, with ``min_steps`` 0 unless it was given.
        dry_run: A result of no steps, which shows what kind of task this is.
    """

    def __init__(
        self,
        entrants: list[Entrant],
        judge: Callable[[dict[Any, Any]], Judge],
        pool: Pool | None,
        tolerance: float | None,
        options: Options,
        dry_run: Evaluation,
    ) -> None:
        self._entrants, self._judge, self._pool, self._options = entrants, judge, pool, options
        self._results: dict[Any, Evaluation] = {}
        self._width = options.n_jobs * max(dry_run._n_envs, 1)
        horizon = 1 / (1 - dry_run.gamma) if dry_run.gamma < 1 else math.inf
        self._in_steps = not judge({}).metric.needs_whole_episodes(dry_run)
        self._first = max(_FIRST_EPISODES, self._width)
        if self._in_steps:
            self._first = round(
                max(_FIRST_HORIZONS * min(horizon, 1000), _FIRST_STEPS) * self._width
            )
        n_looks = 2 + math.log(max(options.n_steps / self._first, 1), _GROWTH)
        self._rule = Rule(tolerance, math.floor(n_looks))

    def run(self) -> Comparison:
        total = len(self._entrants) * self._options.n_steps
        with tqdm(total=total, unit="step", disable=not self._options.progress_bar) as bar:
            for entrant in self._entrants:
                entrant.run.progress = bar.update
            try:
                while due := self._due(bar):
                    for entrant in due:
                        self._advance(entrant)
            except KeyboardInterrupt:
                begun = [x for x in self._entrants if x.run.n_steps]
                self._results = {x.name: x.evaluator.result() for x in begun}
                raise Interrupted(self._ranked([INTERRUPTED])) from None
        return self._ranked([])

    def _due(self, bar: Any) -> list[Entrant]:
        """Those that take the next round: of those most in need, the ones that have had fewest."""
        needy = [x for x in self._entrants if not x.is_spent]
        early = [x for x in needy if not x.n_rounds or x.run.n_steps < self._options.min_steps]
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

    def _advance(self, entrant: Entrant) -> None:
        size: float = self._first
        if entrant.n_rounds:
            size *= _GROWTH**entrant.n_rounds - _GROWTH ** (entrant.n_rounds - 1)
        amount = self._width * math.ceil(size / self._width)
        if self._rule.tolerance is None and entrant.n_rounds:
            entrant.advance(None, None)
        elif self._in_steps:
            entrant.advance(amount, None)
        else:
            entrant.advance(None, amount)
        result = self._results[entrant.name] = entrant.evaluator.result()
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
