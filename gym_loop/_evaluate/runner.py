"""Runs a policy in an environment.

Whatever takes steps for an answer does so through a `Runner`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from gym_loop._base.checks import as_seeds
from gym_loop._base.interrupts import uninterrupted
from gym_loop._base.notes import Note
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.rollout import Chunk, Listener, Rollout, RunFindings
from gym_loop._evaluate.seeding import PairedSeeds, run_seeds
from gym_loop._evaluate.workers import Workers
from gym_loop._steps.repeats import Openings
from gym_loop._steps.states import State

Result = TypeVar("Result")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `evaluate`, `evaluate_actions`, `evaluate_critic` or `compare`.

    Attributes:
        result: The result so far.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the result so far is in this exception's .result")
        self.result = result


def despite_ctrl_c(make: Callable[[], Result]) -> Result:
    """Work out a result from steps that have been taken. At Ctrl-C, `Interrupted` carries it."""
    made = []
    try:
        with uninterrupted():
            made.append(make())
    except KeyboardInterrupt:
        raise Interrupted(made[0] if made else make()) from None
    return made[0]


class Runner:
    """Takes steps in this process or in workers, and tells its listeners of each.

    It can be advanced again and again.

    Its steps come in *rollouts*, each of which begins with a reset: one for each time that it is
    opened, or one for each task of a worker. They are numbered in the order of time.

    Attributes:
        n_steps: Those taken so far.
        progress: Is told of steps as they are taken, by their number.
    """

    def __init__(
        self, policy: Any, env: Any, options: Options, listeners: Iterable[Listener]
    ) -> None:
        self.policy, self.env, self.options = policy, env, options
        self.listeners = list(listeners)
        self.n_steps = 0
        self.progress: Callable[[int], object] = lambda n_steps: None
        self._source: Rollout | Workers | None = None
        self._n_rollouts = self._first_rollout = 0
        self._noticed_earlier, self._openings = RunFindings(), Openings()

    @contextmanager
    def open(self, seed: Any) -> Iterator[None]:
        """Reset the environment, or start the workers. On leaving, all is as it was."""
        options, self._first_rollout = self.options, self._n_rollouts
        if isinstance(seed, PairedSeeds):
            options, seed = replace(options, episode_seed=seed.shared), seed.own
        opening: Any
        if options.n_jobs == 1:
            seeds = None if seed is None else as_seeds(seed)
            opening = Rollout.open(self.policy, self.env, options, seeds, self.listeners)
        else:
            opening = Workers.open(self.policy, self.env, options, run_seeds(seed))
        with opening as source:
            self._source = source
            try:
                yield
            finally:
                self._noticed_earlier = self._noticed_earlier.joined(source.noticed())
                self._source = None

    def advance(self, n_steps: int, n_episodes: int | None = None) -> bool:
        """Go on up to these totals since it was opened. Returns whether it has the episodes."""
        assert self._source is not None
        self._source.run_to(n_steps, n_episodes, self._pass_on, self.progress)
        return self._source.finished

    def complete(
        self,
        seed: Any,
        result: Callable[[list[Note]], Result],
        progress_bar: bool = False,
        advance: Callable[[], list[Note]] | None = None,
    ) -> Result:
        """Open the environment, take the steps, and return the ``result``, which Ctrl-C does not
        lose.

        Args:
            seed: As users give it.
            result: Makes it, given the notes on how the run ended.
            progress_bar: Whether to show one.
            advance: Takes the steps, and gives those notes. By default the whole budget is spent.
        """
        from tqdm import tqdm

        budget, notes = self.options.n_steps, []
        with self.open(seed), tqdm(total=budget, unit="step", disable=not progress_bar) as bar:
            self.progress = bar.update
            try:
                if advance:
                    notes = advance()
                else:
                    self.advance(budget)
            except KeyboardInterrupt:
                text = (
                    f"Ctrl-C stopped the run after {self.n_steps:,} of {budget:,} steps. All "
                    "estimates are of those steps."
                )
                notes = [Note("interrupted", text)]
                raise Interrupted(despite_ctrl_c(lambda: result(notes))) from None
        return despite_ctrl_c(lambda: result(notes))

    @property
    def has_masks(self) -> bool:
        """Whether the policy gets action masks, in a run that is open in this process."""
        return isinstance(self._source, Rollout) and self._source.has_masks

    def draw_starts(self, n_starts: int) -> list[State]:
        """Some further start states, once all steps are taken. Workers have none to give."""
        return self._source.draw_starts(n_starts) if isinstance(self._source, Rollout) else []

    def noticed(self) -> RunFindings:
        """What all rollouts so far have noticed."""
        earlier = self._noticed_earlier
        return earlier if self._source is None else earlier.joined(self._source.noticed())

    def _pass_on(self, rollout: int, chunk: Chunk) -> None:
        rollout += self._first_rollout
        self._n_rollouts = max(self._n_rollouts, rollout + 1)
        self.n_steps += len(chunk.steps)
        for env, steps in chunk.by_env():
            self._openings.add(rollout, env, steps)
        for listener in self.listeners:
            listener.add(rollout, chunk)
        self._openings.refuse_repeats()
