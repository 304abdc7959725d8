"""Runs a policy with some random actions, to find its mistakes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import SeedSequence

from gym_loop._base.checks import as_number
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._estimators.arguments import first_gamma
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.rollout import Chunk, Listener
from gym_loop._evaluate.runner import Runner
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.actions import action_values
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.trajectory import Trajectory
from gym_loop._offline.transitions import checked_mdp
from gym_loop._offline.valuation import Valuation
from gym_loop._policies import model_gamma
from gym_loop._policies.base import OWN_CHOICE, PolicyTable
from gym_loop._saved import open_policy
from gym_loop._steps.buffer import StepBuffer
from gym_loop._steps.states import StateFn, StateIndex, StateNames
from gym_loop._steps.steps import Steps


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
    """The value of each action, the policy's costliest mistakes, and what correcting each gains.

    Each step takes a random allowed action with the probability ``explore``. The results are
    those of the policy itself.

    Args:
        policy: The policy, in any form that `evaluate` takes.
        env: The environment, in any form that `evaluate` takes. Its actions must be discrete.
        explore: The probability of a random action at each step.
        gamma: The discount factor. By default it is the SB3 model's, or else 0.99.
        n_steps: The number of steps to take, over all sub-environments and workers.
        deterministic: It is passed to a model's ``predict``.
        state_fn: A function from an observation to a discrete state, such as the cell of a grid.
        confidence: The confidence level of the intervals.
        seed: The seed from which those of the policy, the environment and each worker are spawned.
        n_jobs: The number of joblib workers, or −1 for one on each core.
        label_fn: A function that gives a state its name in tables, notes and plots.
        progress_bar: Whether to show a progress bar on stderr.

    Raises:
        Interrupted: On Ctrl-C, with the result so far.

    Example:
        >>> timid = [1, 1, 1, 1, 1, 0]
        >>> result = evaluate_actions(timid, "gym_loop/RiverSwim-v0", seed=0)
        >>> result.mistakes[0].state, result.mistakes[0].better
        (5, 1)
    """
    if not 0 <= as_number("explore", explore) <= 1:
        raise ValueError(f"explore must be a probability from 0 to 1, got {explore!r}")
    policy, env = open_policy(policy, env)
    gamma, names = first_gamma(gamma, model_gamma(policy)), StateNames(label_fn)
    options = Options(
        n_steps=n_steps,
        deterministic=deterministic,
        state_fn=state_fn,
        confidence=confidence,
        n_jobs=n_jobs,
        needs_states=True,
        explore=float(explore),
    )
    explored = _Explored(options.n_steps)
    runner = Runner(policy, env, options, [explored])

    def result(notes: list[Note]) -> ActionValues:
        facts, of_steps, of_policy = runner.noticed()
        steps = explored.steps().with_origin(facts=facts, notes=(*notes, *of_steps))
        steps = Trajectory._of(steps, names)._steps
        overruled = explored.overruled()
        table = _chosen(steps, overruled)._replace(notes=of_policy, has_memory=facts.has_memory)
        if state_fn is not None and not steps.origin.by_state and len(steps):
            steps, table = _unconfounded(steps, overruled, table)
        valuation = Valuation(checked_mdp(steps, gamma), table, gamma, options.wanted)
        found = action_values(valuation, policy)
        return replace(found, improved=replace(found.improved, _deterministic=deterministic))

    return runner.complete(seed, result, progress_bar)


class _Explored(Listener):
    """Keeps the steps of a run that explores, and the policy's choice where it was overruled."""

    def __init__(self, n_steps: int) -> None:
        self._buffer = StepBuffer(n_steps)
        self._overruled: dict[tuple[int, int], list[Any]] = {}

    def add(self, rollout: int, chunk: Chunk) -> None:
        self._buffer.add(rollout, chunk.envs, chunk.steps)
        for env, overruled in enumerate(chunk.overruled):
            self._overruled.setdefault((rollout, env), []).extend(overruled)

    def steps(self) -> Steps:
        return self._buffer.steps()

    def overruled(self) -> list[Any]:
        """For each of `steps` that took a random action, the policy's own; else None."""
        return [action for key in sorted(self._overruled) for action in self._overruled[key]]


def _chosen(steps: Steps, overruled: list[Any]) -> PolicyTable:
    """The policy, read from what it chose before exploring overruled it."""
    actions = StateIndex(steps.action_names[1:])
    rows = np.array([0 if action is None else actions.add(action) for action in overruled], np.intc)
    chosen = replace(steps, action_names=actions.states, action=np.where(rows, rows, steps.action))
    return PolicyTable.from_counts(EmpiricalMDP.of(chosen).tried())


def _unconfounded(
    steps: Steps, overruled: list[Any], table: PolicyTable
) -> tuple[Steps, PolicyTable]:
    """The steps and the policy, with its own choice as an action apart where that varies in a
    state.

    It may choose by what the state hides, and then its own steps flatter each action. Only the
    random ones tell what an action is worth to someone who sees the state alone.
    """
    varied = {
        state: by_choice for state, by_choice in table.probabilities.items() if len(by_choice) > 1
    }
    if not varied:
        return steps, table
    by_choice = np.array([state in varied for state in steps.state_names])[steps.state]
    by_choice &= np.array([action is None for action in overruled])
    steps = replace(
        steps,
        action_names=[*steps.action_names, OWN_CHOICE],
        action=np.where(by_choice, len(steps.action_names), steps.action).astype(np.intc),
    )
    text = (
        f"The policy's action varies within {plural(len(varied), 'state')} "
        f"({steps.origin.names.some(list(varied))}), so it may see more than state_fn shows. "
        "There, action values rest on the random steps alone, and a mistake is an action that is "
        "better whatever the observation."
    )
    return steps, table._replace(
        probabilities={**table.probabilities, **{state: {OWN_CHOICE: 1.0} for state in varied}},
        notes=(*table.notes, Note("policy_sees_more", text)),
        choices=varied,
    )
