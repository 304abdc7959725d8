"""Runs a policy, and measures how far its critic is from the truth, on any observations."""

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.random import SeedSequence

from gym_loop._base.checks import as_count, as_flag, as_probability
from gym_loop._base.extras import is_from_sb3
from gym_loop._base.notes import Note
from gym_loop._critic.calibration import Calibration, calibration_of
from gym_loop._critic.critics import Critic, FunctionCritic, Unreadable, learns_stochastic
from gym_loop._critic.probe import Probe
from gym_loop._estimators.arguments import first_gamma
from gym_loop._evaluate.rollout import Plan
from gym_loop._evaluate.run import Run
from gym_loop._policies import model_gamma
from gym_loop._recording.views import EnvView


def evaluate_critic(
    policy: Any,
    env: Any,
    *,
    critic: Callable[[Any], Any] | None = None,
    gamma: float | None = None,
    n_steps: int = 20_000,
    deterministic: bool | None = None,
    n_envs: int = 1,
    confidence: float = 0.95,
    seed: int | SeedSequence | None = None,
    progress_bar: bool = False,
) -> Calibration:
    """Run a policy, and estimate by how much a critic overestimates its value.

    The truth ignores the time limit, as a critic does. Any observations will do, and none is kept.

    Args:
        policy: Anything that `evaluate` takes.
        env: Likewise.
        critic: A function from a batch of observations, as the policy sees them, to their values.
            A torch module, or a method of one, is given a tensor. By default it is the SB3
            model's own.
        gamma: The discount factor that the critic learnt; by default the SB3 model's, else 0.99.
        n_steps: The whole budget, over all sub-environments.
        deterministic: Passed to ``predict``. By default it gives the policy that the SB3 model's
            critic describes, and is True for other models.
        n_envs: Step this many copies of an id or a function together.
        confidence: The level of the intervals.
        seed: The policy's and the environment's seeds are spawned from it.
        progress_bar: Whether to show one, on stderr.

    Raises:
        Interrupted: On Ctrl-C. It is a ``KeyboardInterrupt`` that holds the result so far.

    Example:
        >>> hopeful = lambda states: [1.0] * len(states)
        >>> result = evaluate_critic("random", "FrozenLake-v1", critic=hopeful, seed=0)
        >>> round(result.start_bias.value, 1)
        1.0
    """
    gamma = first_gamma(gamma, model_gamma(policy))
    confidence, n_steps = as_probability("confidence", confidence), as_count("n_steps", n_steps)
    if deterministic is None:
        deterministic = not learns_stochastic(policy)
    deterministic = as_flag("deterministic", deterministic)
    probe = Probe(_critic_maker(policy, critic, gamma, deterministic))
    n_envs = as_count("n_envs", n_envs, 1)
    run = Run(Plan(policy, env, n_steps, deterministic, n_envs=n_envs, blind=True), [probe])

    def result(more: list[Note]) -> Calibration:
        of_states = ("no_states", "policy_memory")  # A bias needs neither states nor their values.
        notes = [note for own in run.notes() for note in own if note.code not in of_states]
        return calibration_of(probe, gamma, confidence, [*more, *notes])

    return run.complete(seed, result, progress_bar)


def _critic_maker(
    policy: Any, critic: Any, gamma: float, deterministic: bool
) -> Callable[[EnvView], Critic]:
    if callable(critic):
        return partial(FunctionCritic, critic)
    if critic is not None:
        raise TypeError(
            f"critic must be a function of a batch of observations, got {reprlib.repr(critic)}"
        )
    if not is_from_sb3(policy):
        raise TypeError(
            "only an SB3 model has a critic of its own: pass critic, a function from a batch of "
            f"observations to their values. Got policy={reprlib.repr(policy)}"
        )
    from gym_loop._critic.sb3 import ModelCritic, why_unreadable

    if reason := why_unreadable(policy, gamma):
        raise Unreadable(reason)
    return partial(ModelCritic, policy, deterministic)
