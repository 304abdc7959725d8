"""When the training callback records, and when it also evaluates the greedy policy."""

# Work is counted, in units of about 4 ns, and not timed, so that a seeded run can be repeated.
_OF_AN_EVALUATION, _OF_A_STATE, _OF_TWO_STATES, _MOST_INVERTED = 3_000_000, 6000, 30, 1000
_LITTLE_WORK, _MUCH_WORK = 2_000_000, 40_000_000
# What evaluations may take: about 1.5% of PPO's work for a timestep, and for a call of its network.
_FOR_A_TIMESTEP, _FOR_A_CALL = 2000, 2000


class Schedule:
    """Spaces records and evaluations by their work, in the timesteps of the whole run.

    Args:
        log_freq: The timesteps between records. None: 1,000, but only those with an evaluation.

    Attributes:
        owes_record: Whether this call of ``learn`` has logged nothing yet, or put a record off.
    """

    def __init__(self, log_freq: int | None) -> None:
        self._log_freq, self._only_evaluations = log_freq or 1000, log_freq is None
        self._next_record = self._next_evaluation = 0
        self.owes_record = False

    def start(self, now: int) -> None:
        self._next_record, self.owes_record = self._after(now), True

    def record_is_due(self, now: int) -> bool:
        return now >= self._next_record

    def skips(self, now: int, next_read: int) -> bool:
        """Whether to put off the record that is due, as one that would be overwritten unread is."""
        self._next_record = self._after(now)
        waits = self._only_evaluations and not self.evaluation_is_due(now)
        self.owes_record = waits or self._next_record <= next_read
        return self.owes_record

    def evaluation_is_due(self, now: int) -> bool:
        return now >= self._next_evaluation

    def evaluated(self, now: int, work: int, n_states: int, n_envs: int) -> None:
        """Set when the next evaluation is due: once training has outweighed this one, or the steps
        have trebled.

        ``work`` is that of valuing policies. The network is also asked about every state, and the
        intervals invert a matrix of them.
        """
        work += _OF_A_STATE * n_states + _OF_TWO_STATES * min(n_states, _MOST_INVERTED) ** 2
        wait = (work + _OF_AN_EVALUATION) / (_FOR_A_TIMESTEP + _FOR_A_CALL / n_envs)
        waits = work > (_LITTLE_WORK if self._only_evaluations else _MUCH_WORK)
        self._next_evaluation = now + waits * min(int(wait), 2 * now)

    def _after(self, timestep: int) -> int:
        return (timestep // self._log_freq + 1) * self._log_freq
