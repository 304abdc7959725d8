"""Runs a policy with some exploration, to find where it goes wrong."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numpy.random import SeedSequence

from gym_loop._analysis.action_values import ActionValues
from gym_loop._analysis.actions import action_values
from gym_loop._analysis.keeper import Keeper
from gym_loop._analysis.trajectory import steps_of
from gym_loop._checks import as_count, as_number, as_probability
from gym_loop._core.kernel import as_flag
from gym_loop._core.names import Names
from gym_loop._core.results import with_notes
from gym_loop._core.states import StateFn
from gym_loop._estimators.choice import first_gamma
from gym_loop._evaluation.evaluation import Interrupted
from gym_loop._evaluation.parallel import as_workers, running
from gym_loop._evaluation.rollout import Plan, Stretch
from gym_loop._policies.choice import model_gamma


def evaluate_actions(
    policy: Any,
    env: Any,
    *,
    explore: float = 0.2,
    gamma: float | None = None,
    n_steps: int = 100_000,
    deterministic: bool = True,
    state_fn: StateFn | None = None,
    confidence: float = 0.95,
    seed: int | SeedSequence | None = None,
    n_jobs: int = 1,
    label_fn: Callable[[Any], str] | None = None,
    progress_bar: bool = False,
) -> ActionValues:
    """The value of each action, the policy's costliest mistakes, and what mending each would gain.

    Each step takes a random allowed action with the chance ``explore``. The results are those of
    the policy itself. The other arguments are as for `evaluate`; actions must be discrete.

    Raises:
        Interrupted: On Ctrl-C, with the result so far.

    Example:
        >>> timid = [1, 1, 1, 1, 1, 0]
        >>> result = evaluate_actions(timid, "gym_loop/RiverSwim-v0", seed=0)
        >>> result.mistakes[0].state, result.mistakes[0].better
        (5, 1)
    """
    if not 0 <= as_number("explore", explore) <= 1:
        raise ValueError(f"explore must be a chance from 0 to 1, got {explore!r}")
    gamma, names = first_gamma(gamma, model_gamma(policy)), Names(label_fn)
    confidence, n_steps = as_probability("confidence", confidence), as_count("n_steps", n_steps)
    deterministic, keeper = as_flag("deterministic", deterministic), Keeper(n_steps)
    plan = Plan(
        policy,
        env,
        state_fn,
        deterministic,
        None,
        n_steps,
        needs_states=True,
        explore=float(explore),
    )

    def consume(run: int, bunch: list[Stretch]) -> None:
        for number, stretch in enumerate(bunch):
            keeper.add(run, number, stretch.steps)

    def result(*notes: str) -> ActionValues:
        found = action_values(
            steps_of(keeper.trajectory()),
            gamma,
            confidence,
            names,
            policy,
            detours=run.detours,
            state_fn=state_fn,
            notes=(*notes, *run.notes()),
        )
        return replace(found, values=with_notes(found.values, [], aliased=state_fn is not None))

    with running(plan, seed, as_workers(n_jobs), progress_bar) as (run, progress):
        try:
            run.run_to(n_steps, consume, progress)
        except KeyboardInterrupt:
            raise Interrupted(
                result(f"Interrupted after {run.n_steps:,} of {n_steps:,} steps.")
            ) from None
    return result()
