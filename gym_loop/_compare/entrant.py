"""One policy's run in a race, which goes on round by round."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numpy.random import SeedSequence

from gym_loop._evaluate.evaluator import Evaluator
from gym_loop._evaluate.rollout import Plan
from gym_loop._evaluate.seeding import PairedSeeds
from gym_loop._intervals.results import Estimate
from gym_loop._recording.envs import layers, opened, sub_envs

_PATIENCE = 5  # Times the steps, which would more than halve an ordinary interval.
_HARDLY_NARROWER = 0.85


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


def can_wait(plan: Plan) -> bool:
    """Whether a run's environment stays as it is while others run. Workers keep none."""
    if plan.n_jobs > 1:
        return False
    with opened(plan.env) as one, opened(plan.env) as other:  # A function may give the same one.
        cores = [layers((sub_envs(env) or [env])[0])[-1] for env in (one, other)]
    return cores[0] is not cores[1]


class Entrant:
    """Each round begins at a reset, unless it is told to `stay_open`.

    Args:
        name: The policy's.
        evaluator: What runs and measures it.
        seeds: Its own; and what its episodes' seeds are made from, if they are paired.

    Attributes:
        is_spent: Whether it has had its budget.
    """

    def __init__(self, name: Any, evaluator: Evaluator, seeds: SeedSequence | PairedSeeds) -> None:
        self.name, self.evaluator, self.run, self._seeds = name, evaluator, evaluator.run, seeds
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
        left, cap = run.plan.n_steps - before, run.plan.n_episodes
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
