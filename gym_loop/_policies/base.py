"""The interface of a policy, and what it is told of its environment."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gym_loop._base.checks import as_number
from gym_loop._base.notes import Note
from gym_loop._recording.views import EnvView
from gym_loop._steps.packed import Packed, unpack
from gym_loop._steps.states import State, StateFn, short_name, to_state

# To find out whether a policy is random: the draws over all states, and the least in each. If it
# is random anywhere, it is drawn from many times everywhere.
_DRAWS_IN_ALL, _FEW_DRAWS, _MANY_DRAWS = 5000, 4, 400

# Stands for an action where the policy chose it by more than the state shows.
OWN_CHOICE = "\0own choice"

Probabilities: TypeAlias = Mapping[State, float]  # By action. One that is left out has none.


class MissingAction(ValueError):
    """A policy has no action for a state that it is asked about."""

    @classmethod
    def at(cls, state: object, cause: str = "") -> "MissingAction":
        return cls(f"the policy has no action for the state {short_name(state)}{cause}")


@dataclass(frozen=True)
class Setting:
    """Where and how a policy is to act. A space is None where there are only steps to go by.

    Attributes:
        state_fn: What makes states of the observations, if anything does.
        view: The environment, if the policy is to run in one. Otherwise observations are raw.
        repeats: Whether answers may be used again, unless ``cache`` says otherwise.
        seen_actions: Those that were taken, if the policy is to be valued from steps.
        rng: A ``random.Random``, or that module itself.
    """

    observation_space: Any
    action_space: Any
    deterministic: bool = True
    cache: bool | None = None
    state_fn: StateFn | None = None
    view: EnvView | None = None
    repeats: bool = True
    seen_actions: tuple[State, ...] = ()
    rng: Any = field(default_factory=random.Random)

    @cached_property
    def actions(self) -> range | None:
        """The actions of a Discrete space."""
        space = self.action_space
        is_discrete = isinstance(space, spaces.Discrete)
        return range(int(space.start), int(space.start) + int(space.n)) if is_discrete else None

    @cached_property
    def generator(self) -> np.random.Generator:
        """NumPy's generator, seeded from ``rng``, which draws for a whole batch at once."""
        return np.random.default_rng(self.rng.getrandbits(128))

    def clean_action(self, action: Any) -> Any:
        """An int for a Discrete space, since the toy-text environments take no arrays."""
        if self.actions is None or (type(action) is int and action in self.actions):
            return action
        number = as_number("the policy's action", action)
        if not (number.is_integer() and int(number) in self.actions):
            raise ValueError(f"the policy's action must be in {self.action_space}, got {action!r}")
        return int(number)


class Batch(NamedTuple):
    """What the sub-environments of a vector environment show, each as a sequence over them."""

    stacked: Any  # The observations as the environment returned them.
    observations: Sequence[Any]
    raw: Sequence[Any]  # The observations before any normalising.
    states: Sequence[Any]  # None where the episode is over, and the action will be ignored.
    masks: Any
    fresh: Sequence[bool]


class PolicyTable(NamedTuple):
    """A policy's action probabilities in some states.

    Attributes:
        n_samples: The draws behind a state's probabilities, unless those are exact.
        choices: In states whose action is `OWN_CHOICE`, the probabilities of what that came to.
        has_memory: Whether the table is only an average, over what the policy remembers.
    """

    probabilities: Mapping[State, Probabilities]
    n_samples: Mapping[State, float]
    notes: tuple[Note, ...] = ()
    choices: Mapping[State, Probabilities] = {}
    has_memory: bool = False

    @classmethod
    def from_counts(cls, counts: Mapping[State, Mapping[State, float]]) -> "PolicyTable":
        """The policy that takes each action as often as ``counts`` says, by state."""
        totals = {state: sum(of_state.values()) for state, of_state in counts.items()}
        probabilities = {
            state: {action: n / totals[state] for action, n in of_state.items() if n > 0}
            for state, of_state in counts.items()
        }
        return cls(probabilities, totals)

    def in_real_actions(self) -> "PolicyTable":
        return self._replace(probabilities={**self.probabilities, **self.choices})

    def likeliest(self, state: State, but: Any = None) -> State:
        """The likeliest action in a state other than ``but``, or ``but`` if there is no other."""
        chances = self.probabilities[state]
        return max(
            (action for action in chances if action != but), key=chances.__getitem__, default=but
        )

    def as_dict(self) -> dict[State, Any]:
        """The table as a dict policy, in the form that users could have given."""
        return {
            state: next(iter(chances)) if len(chances) == 1 else chances
            for state, chances in self.probabilities.items()
        }


class Policy:
    """Chooses actions. A new form of policy defines `act`, and `probabilities` if it knows them.

    Attributes:
        wants_masks: Whether it takes action masks.
        reads_states, reads_observations: What it goes by.
        has_memory: Whether it has been seen to carry a hidden state.
        masks_vary: Whether it has been given several action masks in one state.
        known: For some int observations, the one action that `act` would give without a mask.
        notes: What a reader of its values must know.
    """

    wants_masks = has_memory = masks_vary = reads_states = False
    reads_observations = True
    notes: tuple[Note, ...] = ()

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.known: dict[int, int] = {}

    def act(
        self, observation: Any, state: State | None, mask: ArrayLike | None, fresh: bool
    ) -> Any:
        """The action for one observation, which is the first of an episode if ``fresh``."""
        raise NotImplementedError

    def act_all(self, batch: Batch) -> list[Any]:
        """The actions for a batch, with None where the episode is over."""
        masks = [None] * len(batch.states) if batch.masks is None else batch.masks
        asked = zip(batch.observations, batch.states, masks, batch.fresh, strict=True)
        return [
            None if state is None else self.act(observation, state, mask, fresh)
            for observation, state, mask, fresh in asked
        ]

    def probabilities(
        self, observation: Any, state: State | None, mask: ArrayLike | None
    ) -> Probabilities | None:
        """The probabilities of the actions of `act`; None if only drawing some can tell."""
        return None

    def table(self, masks: Mapping[State, Any]) -> PolicyTable:
        """The action probabilities in each state of ``masks``: exact where they are known, else
        sampled.

        A state that a dict policy leaves out is left out here too.
        """
        exact, counts, space = {}, {}, self.setting.observation_space
        for state, mask in masks.items():
            try:
                found = self.probabilities(observation_of(space, state), state, mask)
                if found is None:
                    counts[state] = self._draws(
                        state, mask, max(_DRAWS_IN_ALL // len(masks), _FEW_DRAWS)
                    )
                else:
                    exact[state] = found
            except MissingAction:
                continue
            except Exception as error:  # A user's function can fail in any way.
                raise MissingAction.at(state, f" ({error!r})") from error
        if self.has_memory:
            raise ValueError(
                "a policy with memory has no exact state values, and cannot be valued from the "
                "steps of another"
            )
        is_random = any(len(taken) > 1 for taken in counts.values())
        if is_random:
            for state, taken in counts.items():
                taken.update(self._draws(state, masks[state], _MANY_DRAWS))
        drawn = PolicyTable.from_counts(counts)
        return PolicyTable({**exact, **drawn.probabilities}, drawn.n_samples if is_random else {})

    def _draws(self, state: State, mask: ArrayLike | None, n: int) -> Counter[State]:
        space = self.setting.observation_space
        return Counter(
            to_state(self.act(observation_of(space, state), state, mask, True)) for _ in range(n)
        )


class Derived:
    """A form of policy that users hold and that is made of another, ``policy``, in any form."""

    policy: Any

    def _in_setting(self, setting: Setting) -> Policy:
        raise NotImplementedError


def observation_of(space: Any, state: Any) -> Any:
    """The observation in ``space`` that a state names; with no space, the state as users see it."""
    if type(state) is int and not getattr(space, "shape", ()):
        return state
    if isinstance(space, spaces.Dict):
        return {key: observation_of(space[key], part) for key, part in state}
    if isinstance(space, spaces.Tuple):
        return tuple(map(observation_of, space, unpack(state)))
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        array = np.array(state.array() if isinstance(state, Packed) else state)
        cast = array.astype(space.dtype)  # A space may be that of normalised observations.
        return cast if (cast == array).all() else array
    return unpack(state)
