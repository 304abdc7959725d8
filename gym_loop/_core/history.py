"""What an estimator remembers of episodes: enough to say what its start value means."""

from dataclasses import dataclass, field

from gym_loop._core.states import State
from gym_loop._text import plural

FEW_EPISODES = 30


@dataclass(slots=True)
class History:
    """Counts, in constant memory.

    Attributes:
        starts: The start states of the first `FEW_EPISODES` episodes.
        starts_vary: Whether episodes have begun in more than one state.
        aliased: Whether a source made its states with a ``state_fn``.
    """

    first_state: "State | None" = None
    starts: list[State] = field(default_factory=list)
    starts_vary: bool = False
    n_ended: int = 0
    n_terminated: int = 0
    n_gaps: int = 0
    aliased: bool = False

    def merge(self, other: "History") -> None:
        if self.first_state is None:
            self.first_state = other.first_state
        self.starts_vary |= other.starts_vary or len({*self.starts, *other.starts}) > 1
        self.starts = [*self.starts, *other.starts][:FEW_EPISODES]
        self.n_ended += other.n_ended
        self.n_terminated += other.n_terminated
        self.n_gaps += other.n_gaps
        self.aliased |= other.aliased

    def start_states(self) -> tuple[State, ...]:
        """The states whose mean value is the start value; none if episodes must speak for it."""
        if not self.starts:
            return () if self.first_state is None else (self.first_state,)
        if not self.starts_vary:
            return (self.starts[0],)
        few = len(self.starts) < FEW_EPISODES and not self.n_terminated
        return tuple(self.starts) if few else ()

    def starts_are_mixed_up(self) -> bool:
        """With many gaps, the row after an episode's end may be the middle of another."""
        return self.starts_vary and 0 < self.n_ended < 100 * self.n_gaps

    def notes(self) -> list[str]:
        if self.first_state is None:
            return ["No steps have been seen."]
        notes = []
        if self.n_gaps:
            notes.append(
                f"The data has {plural(self.n_gaps, 'gap')}, where a step did not start from the "
                "last step's next state. Each was treated as a cut. If trajectories take turns, "
                "give each its own stream=, or sort the rows by episode."
                + " There is no start value, since it is unclear where episodes begin."
                * self.starts_are_mixed_up()
            )
        if self.n_ended > 1 and not self.starts:
            notes.append(
                "Episodes have ended, but none is known to have begun, so the start value is just "
                "the first state's. Call begin_episode for a stream that starts at a reset."
            )
        return notes
