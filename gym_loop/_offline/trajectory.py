"""A kept run, which answers further questions with no further steps."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_loop._base.checks import Array, as_count, as_flag, as_gamma, as_probability
from gym_loop._base.notes import Note
from gym_loop._base.text import plural
from gym_loop._estimators.arguments import EstimatorLike, make_estimator
from gym_loop._intervals.interval import Interval
from gym_loop._intervals.means import whole_episodes
from gym_loop._intervals.results import Estimate, StateValues
from gym_loop._offline.action_values import ActionValues
from gym_loop._offline.actions import action_values
from gym_loop._offline.average import average_reward
from gym_loop._offline.diagnosed import DiagnosedEstimator
from gym_loop._offline.episode_averages import EpisodeAverages, plain_means
from gym_loop._offline.episodes import EpisodeValuation
from gym_loop._offline.markov import MarkovCheck, check_markov, thinned
from gym_loop._offline.transitions import checked_mdp
from gym_loop._offline.valuation import Valuation, table_of
from gym_loop._policies.base import OWN_CHOICE
from gym_loop._steps.columns import read_columns
from gym_loop._steps.packed import unpack
from gym_loop._steps.states import StateNames, has_fraction
from gym_loop._steps.steps import Steps, concatenate_steps


class Trajectory:
    """Steps in the order taken, as columns that `Estimator.update_batch` would take.

    The first row begins an episode, and so does each row after an end. Several streams lie end to
    end, with the last row of each marked as truncated. Where a log is censored, a truncated row may
    have None for its next state.

    Args:
        states: The state that each step leaves.
        rewards: The reward of each step.
        next_states: The state that each step leads to.
        terminated: Whether each step terminated its episode. By default none did.
        truncated: Whether each step was the last before a time limit. By default none was.
        actions: The action of each step, which `action_values` needs.

    Example:
        >>> run = Trajectory([0, 1, 2], [1, 1, 1], [1, 2, 3], terminated=[False, False, True])
        >>> run.estimate(0.5).start.value, run.estimate(1).start.value
        (1.75, 3.0)
    """

    def __init__(
        self,
        states: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        actions: Any = None,
    ) -> None:
        chunks = read_columns(
            may_stop=True,
            states=states,
            rewards=rewards,
            next_states=next_states,
            terminated=terminated,
            truncated=truncated,
            actions=actions,
        )
        steps = concatenate_steps(list(chunks))
        self._steps = replace(steps, begins=steps.follows_end)

    @classmethod
    def _of(cls, steps: Steps, names: StateNames | None = None) -> "Trajectory":
        trajectory = cls.__new__(cls)
        trajectory._steps = steps.with_origin(
            names=(names or StateNames()).frozen(steps.state_names[1:])
        )
        return trajectory

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        steps = self._steps
        ended, terminated = int(steps.ended.sum()), int(steps.terminated.sum())
        episodes = plural(ended, "ended episode")
        if ended:
            episodes += f" ({terminated:,} terminated, {ended - terminated:,} truncated)"
        states = plural(len(np.unique(steps.state)), "state")
        actions = "with actions" if steps.action.any() else "without actions"
        return f"<Trajectory of {plural(len(steps), 'step')}, {episodes}, {states}, {actions}>"

    def columns(self) -> dict[str, Any]:
        """Columns of equal length, for ``pandas.DataFrame(trajectory.columns())``."""
        steps = self._steps
        columns = {
            "state": _named(steps.state_names, steps.state),
            "reward": steps.reward.copy(),
            "next_state": _named(steps.state_names, steps.next_state),
            "terminated": steps.terminated.copy(),
            "truncated": steps.truncated | (steps.paused & ~steps.terminated),
        }
        if steps.action.any():
            columns["action"] = _named(steps.action_names, steps.action)
        return columns

    def estimate(
        self,
        gamma: float,
        *,
        estimator: EstimatorLike = "loop",
        confidence: float = 0.95,
        interval: str = "normal",
        return_range: tuple[float, float] | None = None,
    ) -> StateValues:
        """Every state's value, as if the estimator had been fed online.

        If `check_markov` fails, all get Monte Carlo values.

        Args:
            gamma: The discount factor, from 0 to 1.
            estimator: ``"loop"``, ``"model"``, ``"td"``, a function from gamma to a new estimator,
                or an estimator, which is fed as it is.
            confidence: The confidence level of the intervals.
            interval: The kind of interval: ``"normal"``, or ``"guaranteed"``, which holds for all
                states and at all times at once, and needs ``return_range``.
            return_range: A range ``(low, high)`` that holds every possible discounted return. The
                intervals then allow for any outcome in it.
        """
        wanted, steps = Interval.parse(confidence, interval, return_range), self._steps
        made = make_estimator(estimator, gamma)
        made._kernel.feed_trajectory(steps)
        return DiagnosedEstimator(made, steps).values(wanted, steps.origin.names)

    def action_values(
        self, gamma: float, policy: Any = None, *, confidence: float = 0.95, fitted: bool = False
    ) -> ActionValues:
        """The values and mistakes of ``policy``, whoever took these steps; by default, theirs.

        This needs states that are Markov, and a behaviour policy that went by the state alone.
        One that saw more (unobserved confounding) can mislead, and no test can rule that out.

        Args:
            gamma: The discount factor, from 0 to 1.
            policy: The policy to value, in any form that `evaluate` takes but a path. By default it
                is the one that took the steps.
            confidence: The confidence level of the intervals.
            fitted: Whether the policy was learnt from these very steps. They then overrate it, so
                the intervals reach further down.
        """
        self._check_actions()
        gamma, interval = as_gamma(gamma), Interval(as_probability("confidence", confidence))
        valuation = Valuation(checked_mdp(self._steps, gamma), policy, gamma, interval)
        return action_values(valuation, policy, as_flag("fitted", fitted))

    def episode_averages(
        self,
        policy: Any = None,
        *,
        horizon: int | None = None,
        confidence: float = 0.95,
        fitted: bool = False,
    ) -> EpisodeAverages:
        """The return, length and success rate of an episode, from the model of these steps.

        Args:
            policy: Any policy, as for `action_values`. By default the one that took the steps,
                which needs no actions. Within the episode lengths that were seen, it needs no
                Markov states either.
            horizon: The most steps of an episode, which may be more than any here has had. By
                default the time limit: the one age at which episodes were truncated, else the one
                that the environment declares, else none.
            confidence: The level of the intervals.
            fitted: Whether the policy was learnt from these very steps.

        Example:
            >>> run = Trajectory([0] * 4, [10] * 4, [0] * 4, terminated=[0, 1, 0, 1])
            >>> run.episode_averages(horizon=3).episode_return.value  # 10 + 5 + 2.5
            17.5
        """
        horizon = None if horizon is None else as_count("horizon", horizon, 1)
        confidence, fitted = as_probability("confidence", confidence), as_flag("fitted", fitted)
        steps = self._steps
        if policy is None:  # Its choices are then part of what follows a state.
            steps = replace(
                steps, action_names=[None, OWN_CHOICE], action=np.ones_like(steps.action)
            )
        else:
            self._check_actions()
        mdp = checked_mdp(steps, 1)
        episodes, found = EpisodeValuation(mdp, table_of(mdp, policy), horizon), mdp.diagnosis
        # The empirical MDP gives narrower intervals, but the episodes need no assumption.
        is_in_doubt = found.no_state_is_markov or steps.origin.facts.has_memory
        if policy is None and (is_in_doubt or episodes.time_limit_is_unknown):
            means = plain_means(steps, episodes.horizon, confidence, episodes.why_plain_means())
            if means is not None:
                return means
        return episodes.averages(confidence, fitted)

    def _check_actions(self) -> None:
        if not self._steps.action.all():
            raise ValueError(
                "action values need discrete actions, and this trajectory has none: pass actions=, "
                "or name their column in read_log. Continuous ones are not kept"
            )
        if fractions := list(filter(has_fraction, self._steps.action_names)):
            raise ValueError(f"action values need discrete actions, got the action {fractions[0]}")

    def average_reward(self, *, confidence: float = 0.95) -> Estimate:
        """The reward per step in the long run, as if there were no time limit.

        It is NaN, with a warning that says why, if the steps cannot tell.

        Args:
            confidence: The confidence level of the intervals.

        Raises:
            ValueError: If the data splits into parts that never meet, and so has no one average.
        """
        found, notes = self._average_reward(as_probability("confidence", confidence))
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return found

    def _average_reward(self, confidence: float) -> tuple[Estimate, list[Note]]:
        return average_reward(self._steps, self._long_run_check, confidence)

    @cached_property
    def _long_run_check(self) -> MarkovCheck:
        return check_markov(thinned(self._steps), 1)

    def episodes(self, gamma: float = 1.0) -> dict[str, Array]:
        """Whole episodes as columns: return, discounted_return, length and terminated.

        Args:
            gamma: The discount factor of ``discounted_return``.
        """
        return whole_episodes(self._steps, as_gamma(gamma))

    def check_markov(self, gamma: float = 0.99) -> MarkovCheck:
        """Test whether what follows each state depends on the past, as far as gamma sees.

        Args:
            gamma: The discount factor of the values that the test compares.
        """
        return check_markov(self._steps, as_gamma(gamma))


def _named(names: list[Any], rows: Array) -> Array:
    """An array of integers if that is what they are, else one of objects."""
    if rows.all() and all(type(name) is int and abs(name) < 2**63 for name in names[1:]):
        return np.array([0, *names[1:]])[rows]
    return np.fromiter(map(unpack, names), dtype=object)[rows]
