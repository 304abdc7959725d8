"""Runs policies in rounds, and gives further steps only to those that could still win."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.random import SeedSequence

from gym_loop._base.notes import Note
from gym_loop._compare.comparators import Comparator
from gym_loop._compare.comparison import Comparison
from gym_loop._compare.pooling import Pool
from gym_loop._compare.ranking import Rule, contenders, rank
from gym_loop._evaluate.evaluation import Evaluation
from gym_loop._evaluate.evaluator import Evaluator
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.runner import Interrupted, Runner, despite_ctrl_c
from gym_loop._evaluate.seeding import PairedSeeds, borrowed_generators
from gym_loop._intervals.results import Estimate
from gym_loop._recording.envs import cores, opened

_PATIENCE = 5  # Times the steps, which would more than halve an ordinary interval.
_HARDLY_NARROWER = 0.85
_GROWTH, _LEAST_GROWTH = 1.5, 1.05
_ONE_RIVAL_IN = 12
_FIRST_EPISODES, _FIRST_HORIZONS, _FIRST_STEPS = 10, 5, 100


@contextmanager
def blaming(title: str) -> Iterator[None]:
    """A context in which an error keeps its type, and names the policy by its ``title``."""
    try:
        yield
    except Exception as error:
        error.args = (f"{title}: {error}",)
        if title not in str(error):  # It makes its text from something else.
            raise RuntimeError(f"{title}: {error!r}") from error
        raise


def _can_wait(run: Runner) -> bool:
    """Whether a run's environment stays as it is while others run. Workers keep none."""
    if run.options.n_jobs > 1:
        return False
    with opened(run.env) as one, opened(run.env) as other:  # A function may give the same one.
        return cores(one)[0] is not cores(other)[0]


class Arm:
    """One policy in a race. Each of its rounds begins at a reset, unless it is told to `stay_open`.

    Args:
        name: The policy's.
        evaluator: What runs and measures it.
        seeds: Its own; and what its episodes' seeds are made from, if they are paired.

    Attributes:
        is_spent: Whether it has had its budget.
    """

    def __init__(
        self, name: Hashable, evaluator: Evaluator, seeds: SeedSequence | PairedSeeds
    ) -> None:
        self.name, self.evaluator, self.run, self._seeds = name, evaluator, evaluator.runner, seeds
        self.n_rounds = self.n_episodes = 0
        self.is_spent = self._is_open = False
        self._widths: dict[int, float] = {}  # Of its interval, by its steps at the time.

    def stay_open(self, stack: ExitStack) -> None:
        """Until ``stack`` closes, each round goes on from where the last one stopped."""
        with blaming(repr(self.name)):
            stack.enter_context(self.run.open(self._next_seed()))
        self._is_open = True

    def advance(self, n_steps: int | None, n_episodes: int | None) -> None:
        """Take a round of so many steps or episodes, or what the budget has left."""
        run, before = self.run, self.run.n_steps
        left, cap = run.options.n_steps - before, run.options.n_episodes
        n_steps = min(n_steps or left, left)
        with blaming(repr(self.name)):
            if self._is_open:
                finished = run.advance(before + n_steps, cap)
            else:
                if cap is not None:
                    n_episodes = min(n_episodes or cap, cap - self.n_episodes)
                with run.open(self._next_seed()):
                    finished = run.advance(n_steps, n_episodes)
        self.n_rounds += 1
        self.n_episodes = self.evaluator.measurement.n_counted()
        ran_out = n_steps == left and not finished
        self.is_spent = ran_out or run.n_steps == before or self.n_episodes >= (cap or math.inf)

    def note_width(self, estimate: Estimate) -> None:
        width = estimate.half_width
        self._widths.setdefault(self.run.n_steps, math.inf if math.isnan(width) else width)

    @property
    def is_stalled(self) -> bool:
        """Whether many more steps have left its interval as wide as it was, or still missing."""
        since = max((n for n in self._widths if n * _PATIENCE <= self.run.n_steps), default=None)
        if since is None:
            return False
        widths = [width for n, width in self._widths.items() if n >= since]
        return min(widths) >= _HARDLY_NARROWER * max(widths)

    def _next_seed(self) -> Any:
        if isinstance(self._seeds, PairedSeeds):
            return PairedSeeds(self._seeds.own.spawn(1)[0], (*self._seeds.shared, self.n_rounds))
        return self._seeds.spawn(1)[0]


def _most_telling(
    comparator: Comparator, rule: Rule, leader: Hashable, rivals: list[Hashable]
) -> list[Any]:
    """Whose steps would do most to end the race: the leader's, or those of its worst rivals.

    That is LUCB (Kalyanakrishnan et al., 2012). The leader is in every comparison, so it gets as
    much weight as all rivals together (Glynn and Juneja, 2004). A look at a large field takes long,
    so there several rivals go at once.
    """
    risk, names = rule.risk(comparator), [leader, *rivals]
    of_leader, *others = (comparator.estimate(name, comparator.level(risk)) for name in names)
    margins = np.array([of_leader.value - of_leader.low, *(x.high - x.value for x in others)])
    if unknown := [name for name, x in zip(names, margins, strict=True) if not math.isfinite(x)]:
        return unknown
    steps = np.array([comparator.results[name].n_steps for name in names])
    with np.errstate(divide="ignore"):
        prices = steps / margins**2  # In steps, of taking one unit off each squared margin.
    if prices[0] < prices[1:].sum():
        return [leader]
    worst = sorted(rivals, key=lambda rival: comparator.lead(leader, rival, risk))
    return worst[: math.ceil(len(comparator.results) / _ONE_RIVAL_IN)]


class Race:
    """Best-arm identification, in which each round adds a half to a policy's steps.

    No policy is out for good. If the lead changes, all must lie behind the new leader.

    Args:
        arms: The policies.
        comparator: From their results, what compares each by its own steps.
        pool: What takes the steps of all, if they are pooled.
        tolerance: With None, all get their whole budget.
        options: Those of `evaluate`, with ``min_steps`` 0 unless it was given.
        dry_run: A result of no steps, which shows what kind of task this is.
        notes: What the result must say in any case.
    """

    def __init__(
        self,
        arms: list[Arm],
        comparator: Callable[[dict[Any, Any]], Comparator],
        pool: Pool | None,
        tolerance: float | None,
        options: Options,
        dry_run: Evaluation,
        notes: tuple[Note, ...],
    ) -> None:
        self._arms = {arm.name: arm for arm in arms}
        self._comparator, self._pool, self._options, self._notes = comparator, pool, options, notes
        self._results: dict[Any, Evaluation] = {}
        self._width = options.n_jobs * max(dry_run._n_envs, 1)
        nobody = comparator({})
        self._in_steps = not nobody.metric.needs_whole_episodes(dry_run)
        if self._in_steps:
            horizon = 1 / (1 - dry_run.gamma) if dry_run.gamma < 1 else math.inf
            self._first = round(max(_FIRST_HORIZONS * min(horizon, 1000), _FIRST_STEPS))
            self._first *= self._width
        elif pool or nobody.metric.is_bounded(nobody.interval):
            self._first = max(_FIRST_EPISODES, self._width)
        else:  # No sooner look could decide anything.
            self._first = max(Rule(tolerance).trials_needed(nobody, leads=False), self._width)
        n_rankings = 2 + math.log(max(options.n_steps / self._first, 1), _GROWTH)
        self._rule = Rule(tolerance, math.floor(n_rankings))

    def run(self) -> Comparison:
        try:
            self._run()
        except KeyboardInterrupt:
            raise Interrupted(despite_ctrl_c(self._so_far)) from None
        return despite_ctrl_c(self._ranked)

    def _run(self) -> None:
        from tqdm import tqdm

        arms, options = list(self._arms.values()), self._options
        total = len(arms) * options.n_steps
        # A round of episodes stops at an end, and so loses nothing by a reset.
        goes_on = self._in_steps and _can_wait(arms[0].run)
        with (
            tqdm(total=total, unit="step", disable=not options.progress_bar) as bar,
            ExitStack() as stack,
        ):
            for arm in arms:
                arm.run.progress = bar.update
                if goes_on:
                    arm.stay_open(stack)
            while due := self._due(bar):
                for name, growth in due.items():
                    self._advance(self._arms[name], growth)

    def _due(self, bar: Any) -> dict[Any, float]:
        """The arms that take the next round, each with the factor that its steps grow by."""
        able = {name: arm for name, arm in self._arms.items() if not arm.is_spent}
        least = max(self._options.min_steps, 1)
        if early := [name for name, arm in able.items() if arm.run.n_steps < least]:
            return dict.fromkeys(early, _GROWTH)
        if self._rule.tolerance is None:
            return dict.fromkeys(able, math.inf)
        comparator = self._current_comparator()
        left = contenders(comparator, self._rule)
        bar.set_postfix(contenders=len(left))
        untried = self._rule.untried(comparator, left)
        if lacking := [name for name in untried if name in able]:
            return {name: _growth(untried[name], comparator) for name in lacking}
        if left[0] in untried:
            return {}
        return dict.fromkeys(
            self._needed(comparator, [x for x in left if x not in untried]), _GROWTH
        )

    def _needed(self, comparator: Comparator, left: list[Hashable]) -> list[Any]:
        """Among the leader and its rivals, the arms whose steps could best put a rival out."""
        arms = {name: self._arms[name] for name in left}
        # A pooled interval rests on the steps of others, and one in a known range may long fill it.
        should_narrow = comparator.method != "pooled" and not comparator.metric.is_bounded(
            comparator.interval
        )
        for name, arm in arms.items():
            estimate = comparator.estimate(name, comparator.interval.confidence)
            if should_narrow or math.isnan(estimate.half_width):
                arm.note_width(estimate)
        able = {name for name, x in arms.items() if not (x.is_spent or x.is_stalled)}
        leader, *rivals = left
        if not (rivals := [x for x in rivals if self._could_go(comparator, leader, x, able)]):
            return []
        if comparator.method != "paired":  # Pairs need equal numbers.
            chosen = _most_telling(comparator, self._rule, leader, rivals)
            if chosen := [name for name in chosen if name in able]:
                return chosen
        needy = [name for name in (leader, *rivals) if name in able]
        fewest = min((arms[name].n_rounds for name in needy), default=0)
        return [name for name in needy if arms[name].n_rounds == fewest]

    def _could_go(
        self, comparator: Comparator, leader: Hashable, rival: Hashable, able: set[Hashable]
    ) -> bool:
        """Whether the rival would be out, if those ``able`` to go on came to be known exactly."""
        if leader in able and rival in able:
            return True
        if comparator.method == "paired" or comparator.doubts(leader) or comparator.doubts(rival):
            return False
        if comparator.method == "pooled":  # The steps of either tell of both.
            return True
        level = comparator.level(self._rule.risk(comparator))
        ours, theirs = comparator.estimate(leader, level), comparator.estimate(rival, level)
        low = ours.value if leader in able else ours.low
        high = theirs.value if rival in able else theirs.high
        return low - high > -(self._rule.tolerance or 0)

    def _advance(self, arm: Arm, growth: float) -> None:
        """Give an arm a round that multiplies its steps or episodes by ``growth``."""
        so_far = arm.run.n_steps if self._in_steps else arm.n_episodes
        size = min(so_far * (growth - 1), self._options.n_steps) if so_far else self._first
        amount = self._width * math.ceil(size / self._width)
        if self._in_steps:
            arm.advance(amount, None)
        else:
            arm.advance(None, amount)
        result = self._results[arm.name] = arm.evaluator.result()
        if self._pool and result._facts.has_memory:
            raise ValueError(f"pool=True needs policies without memory, got {arm.name!r}")

    def _current_comparator(self) -> Comparator:
        unpooled = self._comparator(dict(self._results))
        if self._pool is None:
            return unpooled
        with borrowed_generators(SeedSequence(0), []):  # To ask a random policy takes draws.
            return self._pool.comparator(unpooled)

    def _so_far(self) -> Comparison:
        begun = [x for x in self._arms.values() if x.run.n_steps]
        self._results = {x.name: x.evaluator.result() for x in begun}
        return self._ranked(finished=False)

    def _ranked(self, finished: bool = True) -> Comparison:
        comparator, notes = self._current_comparator(), list(self._notes)
        if self._pool and self._pool.failure:
            notes.append(self._pool.failure)
        stalled = frozenset(name for name, x in self._arms.items() if x.is_stalled)
        return rank(comparator, self._rule._replace(stalled=stalled), notes, finished)


def _growth(shortfall: float, comparator: Comparator) -> float:
    """The factor that makes up for too few trials.

    It is at most 2, since a few trials say little of what more will cost.
    """
    if comparator.method == "pooled":  # The others' rounds add to its trials too.
        shortfall **= 0.5
    return min(max(shortfall, _LEAST_GROWTH), 2)
