"""The one form that checked transitions take, whether an environment or a log gave them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gym_loop._base.arrays import factorize
from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._steps.states import AFTER, StateFn, StateIndex, StateNames

STEP_COLUMNS = {
    **dict.fromkeys(["state", "action", "next_state"], np.intc),
    "reward": float,
    **dict.fromkeys(["terminated", "truncated", "begins"], bool),
}
_COLUMNS = {**STEP_COLUMNS, "paused": bool}


def lost_state_fn(observation: Any) -> NoReturn:
    """Stands in a pickled `Origin` for its ``state_fn``, which may not pickle."""
    raise ValueError(
        "this needs the state_fn that made the states, which a pickled run lacks: ask the run "
        "before you pickle it"
    )


class Facts(NamedTuple):
    """What was noticed while some steps were taken, and decides how they can be valued.

    Attributes:
        why_no_states: Why the observations gave no states; empty if they did.
        ends_are_unclear: Whether ends that were taken for terminations may well be truncations.
        envs_are_unlike: Whether the sub-environments differ in the lengths of their episodes.
        rewards_are_scaled: Whether the rewards are those of Gymnasium's ``NormalizeReward``.
        has_memory: Whether the behaviour policy carries a hidden state.
        masks_vary: Whether one state has had several action masks.
    """

    why_no_states: str = ""
    ends_are_unclear: bool = False
    envs_are_unlike: bool = False
    rewards_are_scaled: bool = False
    has_memory: bool = False
    masks_vary: bool = False

    def joined(self, other: "Facts") -> "Facts":
        return Facts._make(ours or theirs for ours, theirs in zip(self, other, strict=True))


NO_FACTS = Facts()


@dataclass(frozen=True, eq=False)
class Origin:
    """Where some steps came from. A log has no spaces.

    Attributes:
        observation_space, action_space: Those of one environment, before any normalising.
        state_fn: What made states of the observations, if anything did.
        names: What the states are called.
        facts: What was noticed as the steps were taken.
        notes: What a reader must know of the steps.
        discount_notes: The same, if gamma is below 1.
        policy_notes: The same, of the behaviour policy, which took them.
        is_valued_whole: Whether they are a dataset's episodes, of which the latest are no fair
            sample. Otherwise they are a run in the order taken.
        by_state: Whether that policy is known to have gone by the state alone.
        time_limit: The least ``TimeLimit`` that could be seen, if all environments have the same.
            Real truncations may come sooner: by a limit outside our wrapper, or a user's frame
            skip.
    """

    observation_space: Any = None
    action_space: Any = None
    state_fn: StateFn | None = None
    names: StateNames = field(default_factory=StateNames)
    facts: Facts = NO_FACTS
    notes: tuple[Note, ...] = ()
    discount_notes: tuple[Note, ...] = ()
    policy_notes: tuple[Note, ...] = ()
    is_valued_whole: bool = False
    by_state: bool = False
    time_limit: int | None = None

    @property
    def is_log(self) -> bool:
        return self.observation_space is None

    def notes_at(self, gamma: float) -> tuple[Note, ...]:
        """The notes on the steps that bear on values at this gamma."""
        return self.notes + (self.discount_notes if gamma < 1 else ())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"state_fn": None if self.state_fn is None else lost_state_fn}


class Successors(NamedTuple):
    """``count`` steps led from ``state`` to ``next_state``, or terminated where that is 0."""

    state: Array
    next_state: Array
    count: Array  # type: ignore[assignment]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Steps:
    """Transitions in the order taken, in 24 bytes each.

    A *fragment* is an unbroken chain of steps. It ends with its episode, its stream, or a gap.

    Attributes:
        state_names, action_names: The ``states`` of a `StateIndex` each. Some may go unused.
        state, action, next_state: Rows in those, as C ints; 0 for what is not known.
        begins: Whether a reset is known to have come just before.
        paused: Whether the next step is another stream's.
        time: For a log, the rank of each step's time, from 0; all 0 if it has none. None if the
            steps' own order is that of time.
        success: ``info["is_success"]`` on an episode's last step, else NaN; None if none has it.
        observed: Under a ``state_fn``, the fingerprints of each step's observation and next one.
    """

    origin: Origin
    state_names: list[Any]
    action_names: list[Any]
    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminated: Array
    truncated: Array
    begins: Array
    paused: Array
    time: Array | None = None
    success: Array | None = None
    observed: Array | None = None

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, which: Any) -> "Steps":
        columns = {name: getattr(self, name) for name in (*_COLUMNS, "time", "success", "observed")}
        return replace(self, **{name: x[which] for name, x in columns.items() if x is not None})

    def with_origin(self, **changes: Any) -> "Steps":
        return replace(self, origin=replace(self.origin, **changes))

    @property
    def ended(self) -> Array:
        """Whether each step is the last of an episode."""
        ended: Array = self.terminated | self.truncated
        return ended

    @property
    def follows_end(self) -> Array:
        """Whether each step is the very first, or comes after the last of an episode."""
        return np.append(True, self.ended)[:-1]

    @property
    def starts_fragment(self) -> Array:
        """Whether each step is the first of a fragment."""
        starts: Array = self.begins | self.follows_end
        starts[1:] |= self.paused[:-1] | (self.next_state[:-1] != self.state[1:])
        return starts

    @property
    def ends_fragment(self) -> Array:
        """Whether each step is the last of a fragment."""
        return np.roll(self.starts_fragment, -1)

    @property
    def age(self) -> Array:
        """For each step, the number of earlier steps in its fragment."""
        time = np.arange(len(self))
        firsts = np.flatnonzero(self.starts_fragment)
        time -= np.repeat(firsts, np.diff(firsts, append=len(self)))
        return time

    @property
    def n_gaps(self) -> int:
        """The number of fragments that break off in mid-episode without a reset."""
        expected = self.begins | self.follows_end | np.roll(self.paused, 1)
        return int(np.count_nonzero(self.starts_fragment & ~expected))

    @property
    def censored(self) -> Array:
        """Whether a log stops at each step: the episode went on, to a state that is not known."""
        censored: Array = ~self.terminated & (self.next_state == 0)
        return censored

    def streams(self) -> list["Steps"]:
        """The steps of each environment, apart."""
        bounds = [0, *(np.flatnonzero(self.paused[:-1]) + 1).tolist(), len(self)]
        return [self[first:last] for first, last in pairwise(bounds)]

    def uncensored(self) -> tuple["Steps", Successors]:
        """These steps with a next state for each, and where the added states lead.

        To drop a right-censored step would favour those that terminate, and to take it for an end
        would lose the future. So it leads to a pseudo-state, "what follows this state and action
        when the episode goes on", which leads on as the known steps of that kind did.
        """
        censored, n_states, n_actions = self.censored, len(self.state_names), len(self.action_names)
        if not censored.any():
            return self, Successors(*np.zeros((3, 0), dtype=int))
        pairs, pair = factorize(self.state.astype(np.int64) * n_actions + self.action)
        censored_pairs, which = factorize(pair[censored])
        added = [
            (AFTER, self.state_names[x // n_actions], self.action_names[x % n_actions] or 0)
            for x in pairs[censored_pairs].tolist()
        ]
        next_state = self.next_state.copy()
        next_state[censored] = n_states + which

        place = np.full(len(pairs), -1)  # Of each pair among the censored ones.
        place[censored_pairs] = np.arange(len(censored_pairs))
        pair = place.take(pair)
        known = ~self.terminated & ~censored & (pair >= 0)
        links, link = factorize(pair[known] * n_states + self.next_state[known])
        return (
            replace(self, state_names=[*self.state_names, *added], next_state=next_state),
            Successors(n_states + links // n_states, links % n_states, np.bincount(link)),
        )

    def renumbered(self, states: StateIndex, actions: StateIndex) -> "Steps":
        """The same steps, with rows of other indices, which grow as needed."""
        state, next_state = _renumber(self.state_names, states, self.state, self.next_state)
        (action,) = _renumber(self.action_names, actions, self.action)
        return replace(
            self,
            state_names=states.states,
            action_names=actions.states,
            state=state,
            action=action,
            next_state=next_state,
        )


def _renumber(old: list[Any], index: StateIndex, *columns: Array) -> list[Array]:
    if old is index.states:
        return list(columns)
    rows = np.zeros(len(old), np.intc)
    for column in columns:
        rows[column] = 1
    rows[0] = 0
    used = np.flatnonzero(rows)
    rows[used] = [index.add(old[row]) for row in used.tolist()]
    return [rows[column] for column in columns]


def concatenate_steps(parts: Sequence[Steps]) -> Steps:
    """Join steps end to end. The result has indices of its own, and the origin of the last part."""
    states, actions = StateIndex(), StateIndex()
    parts = [part.renumbered(states, actions) for part in parts]
    success = None
    if any(part.success is not None for part in parts):
        success = np.concatenate(
            [np.full(len(x), np.nan) if x.success is None else x.success for x in parts]
        )
    observed = [part.observed for part in parts if part.observed is not None]
    return Steps(
        success=success,
        observed=np.concatenate(observed) if observed else None,
        origin=parts[-1].origin if parts else Origin(),
        state_names=states.states,
        action_names=actions.states,
        **{
            name: np.concatenate([np.zeros(0, kind), *(getattr(part, name) for part in parts)])
            for name, kind in _COLUMNS.items()
        },
    )
