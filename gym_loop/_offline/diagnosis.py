"""What some steps show, and which estimator that calls for. See docs/method.md.

A `Diagnosis` comes first, and `choose` picks the estimator from it alone. Notes are written from
the diagnosis at the end. They are output only: no code decides anything by a note.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gym_loop._base.notes import VALUES, Note
from gym_loop._intervals.summary import Gaps
from gym_loop._intervals.tails import Tail
from gym_loop._steps.states import State
from gym_loop._steps.steps import NO_FACTS, Facts


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The findings on some steps. One that is text is in words for a note, and empty if not found.

    Attributes:
        facts: What was noticed while the steps were taken.
        has_steps: Whether any steps were kept. Without them, no check below could be made.
        hidden_state: How the Markov check has failed, where what follows depends on the past.
        drift: How what follows a state changes over time.
        suspects: The states that have failed the Markov check, or nearly.
        merged: The states that a ``state_fn`` gave for several observations.
        start_disagrees: How whole episodes and the start state's loops differ, which they would
            not if the states were Markov.
        tail: A heavy tail of the rewards.
        gaps: The places where a step did not start from the last one's next state.
    """

    facts: Facts = NO_FACTS
    has_steps: bool = True
    hidden_state: str = ""
    drift: str = ""
    suspects: tuple[State, ...] = ()
    merged: tuple[State, ...] = ()
    start_disagrees: str = ""
    tail: Tail | None = None
    gaps: Gaps | None = None

    @property
    def no_state_is_markov(self) -> bool:
        """What is hidden may pass unseen through many states, so one finding counts for all."""
        return bool(
            self.hidden_state or self.drift or self.start_disagrees or self.facts.has_memory
        )


class Method(Enum):
    """How the states get their values."""

    NONE = auto()  # They get none.
    AS_ASKED = auto()  # By the user's estimator.
    LATEST_STEPS = auto()  # The earlier steps are dropped, and the rest are diagnosed afresh.
    MONTE_CARLO_WHERE_MERGED = auto()  # By loops, but merged states by the returns after visits.
    MONTE_CARLO = auto()  # All by the mean return after a visit, which needs no Markov state.


class Choice(NamedTuple):
    """The method for the states, and whether the start value is a mean over whole episodes."""

    states: Method
    start_from_episodes: bool = False


def choose(diagnosis: Diagnosis, has_intervals: bool, may_drop_steps: bool) -> Choice:
    """Which estimator a result gets. Every source of state values decides that here.

    Args:
        diagnosis: The findings on the steps.
        has_intervals: Whether the user's estimator has any. TD has none that could be wrong.
        may_drop_steps: Whether the user wants the values of now, as in a live run. A log is valued
            whole, since its latest rows are no fair sample: its latest finished cases are the
            short ones.
    """
    facts = diagnosis.facts
    if facts.why_no_states or facts.ends_are_unclear:
        return Choice(Method.NONE, start_from_episodes=True)
    if facts.has_memory and not diagnosis.has_steps:
        return Choice(Method.NONE if has_intervals else Method.AS_ASKED, start_from_episodes=True)

    if not (has_intervals and diagnosis.has_steps):
        states = Method.AS_ASKED
    elif diagnosis.drift and may_drop_steps:
        states = Method.LATEST_STEPS
    elif diagnosis.no_state_is_markov:
        states = Method.MONTE_CARLO
    elif diagnosis.merged:
        states = Method.MONTE_CARLO_WHERE_MERGED
    else:
        states = Method.AS_ASKED
    # Unlike environments blend the values of a state that they share, but not their episodes.
    return Choice(states, start_from_episodes=facts.envs_are_unlike)


def memory_note(doubts: tuple[str, ...]) -> Note:
    text = (
        "The policy has memory, so a state's value depends on the way there. If the steps were "
        "kept, each value is the mean over those ways, and there is nothing to do. If not, read "
        "episode_return or discounted_return."
    )
    return Note("policy_memory", text, doubts)


class Support(NamedTuple):
    """Which estimates an empirical MDP can give for one policy, with no Monte Carlo to turn to.

    Attributes:
        notes: On all findings, harmful or not.
        why_no_values: The note on what rules out every value, if anything does.
        why_no_start: The note on what rules out the start value and the averages over episodes.
        is_not_markov: Whether hidden state, drift or the policy's memory rules them out.
    """

    notes: tuple[Note, ...]
    why_no_values: Note | None
    why_no_start: Note | None
    is_not_markov: bool


def support_for(diagnosis: Diagnosis, has_memory: bool, rests_on_suspects: bool) -> Support:
    """Which estimates an empirical MDP may give.

    Args:
        diagnosis: The findings on its steps, given their actions.
        has_memory: Whether the policy has memory.
        rests_on_suspects: Whether much of the estimate rests on states that fail the Markov check.
    """
    fatal, harmless = [memory_note(VALUES)] if has_memory else [], []
    no_value = (
        "Estimates that rest on such states are NaN. To get them, add what is missing to the "
        "observation."
    )
    if diagnosis.hidden_state and rests_on_suspects:
        fatal.append(Note("not_markov", f"{diagnosis.hidden_state}. {no_value}"))
    elif diagnosis.hidden_state:
        harmless.append(Note("not_markov", f"{diagnosis.hidden_state}. {no_value}", ()))
    if diagnosis.drift:
        fatal.append(Note("drift", f"{diagnosis.drift}. {no_value}"))
    is_not_markov = bool(fatal)
    if diagnosis.tail:  # Any action's value may lack what is missing.
        text = f"{diagnosis.tail.finding}, so there are no values. To get them, clip the rewards."
        fatal.append(Note("heavy_tails", text, VALUES))
    why_no_start = why_no_values = next(iter(fatal), None)
    if gaps := diagnosis.gaps:
        harmless.append(gaps.note())
        if gaps.hide_the_starts:
            why_no_start = why_no_start or gaps.note()
    return Support((*fatal, *harmless), why_no_values, why_no_start, is_not_markov)
