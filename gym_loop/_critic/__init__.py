"""Runs a policy, and measures how far its critic is from the truth, on any observations."""

import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.random import SeedSequence

from gym_loop._base.extras import is_from_sb3
from gym_loop._base.notes import Note
from gym_loop._critic.calibration import Calibration, calibration_of
from gym_loop._critic.critics import Critic, FunctionCritic, Unreadable, learns_stochastic
from gym_loop._critic.probe import Probe
from gym_loop._estimators.arguments import first_gamma
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.runner import Runner
from gym_loop._policies import model_gamma
from gym_loop._recording.views import EnvView
from gym_loop._saved import open_policy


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
    norm_reward: bool | None = None,
) -> Calibration:
    """Run a policy, and estimate by how much a critic overestimates its value.

    The truth ignores the time limit, as a critic does. Any observations will do, and none is kept.

    Args:
        policy: The policy, in any form that `evaluate` takes.
        env: The environment, in any form that `evaluate` takes.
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
        progress_bar: Whether to show a progress bar on stderr.
        norm_reward: Whether ``VecNormalize`` scaled the rewards that the SB3 model learnt from. It
            is needed only if that flag is off now, and may have been on in training.

    Raises:
        Interrupted: On Ctrl-C. It is a ``KeyboardInterrupt`` that holds the result so far.

    Example:
        >>> hopeful = lambda states: [1.0] * len(states)
        >>> result = evaluate_critic("random", "FrozenLake-v1", critic=hopeful, seed=0)
        >>> round(result.start_bias.value, 1)
        1.0
    """
    policy, env = open_policy(policy, env)
    gamma = first_gamma(gamma, model_gamma(policy))
    if deterministic is None:
        deterministic = not learns_stochastic(policy)
    options = Options(
        n_steps=n_steps,
        deterministic=deterministic,
        n_envs=n_envs,
        confidence=confidence,
        blind=True,
    )
    probe = Probe(_critic_maker(policy, critic, gamma, options.deterministic, norm_reward))
    runner = Runner(policy, env, options, [probe])

    def result(more: list[Note]) -> Calibration:
        _, of_steps, of_policy = runner.noticed()
        notes = [*more, *of_steps, *of_policy]
        return calibration_of(probe, gamma, options.wanted.confidence, notes)

    calibration = runner.complete(seed, result, progress_bar)
    bins = calibration.columns()
    probe.critic.check_units(bins["predicted"], bins["measured"], bins["count"])
    return calibration


def _critic_maker(
    policy: Any, critic: Any, gamma: float, deterministic: bool, norm_reward: bool | None
) -> Callable[[EnvView], Critic]:
    """A function that makes the `Critic` once the environment is open."""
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

    if reason := why_unreadable(policy, gamma, norm_reward):
        raise Unreadable(reason)
    return partial(ModelCritic, policy, deterministic, norm_reward=norm_reward)
