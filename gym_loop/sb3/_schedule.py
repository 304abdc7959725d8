"""When the training callback records, and when it also looks at the greedy policy."""

_MANY_STATES, _STEPS_PER_STATE = 1000, 2


class Schedule:
    """In the timesteps of the whole run.

    Attributes:
        owes_record: Whether this call of ``learn`` has logged nothing yet, or put a record off.
    """

    def __init__(self, log_freq: int) -> None:
        self._log_freq = log_freq
        self._next_record = self._next_look = 0
        self.owes_record = False

    def start(self, now: int, n_states: int) -> None:
        """The last call of ``learn``, if there was one, ended with a look."""
        self._next_record, self.owes_record = self._after(now), True
        self.looked(now, n_states)

    def record_is_due(self, now: int) -> bool:
        return now >= self._next_record

    def skips(self, now: int, next_read: int) -> bool:
        """Whether the record that is due would be replaced by ``next_read``, and so go unseen."""
        self._next_record = self._after(now)
        self.owes_record = self._next_record <= next_read
        return self.owes_record

    def look_is_due(self, now: int) -> bool:
        return now >= self._next_look

    def looked(self, now: int, n_states: int) -> None:
        """A look asks the network about every state, so with many of those it comes less often."""
        self._next_look = now + (_STEPS_PER_STATE * n_states if n_states > _MANY_STATES else 0)

    def _after(self, timestep: int) -> int:
        return (timestep // self._log_freq + 1) * self._log_freq
