"""Notices when nearly every observation is new, so that collecting states is of no use."""

from gym_loop._core.packed import n_packed_bytes
from gym_loop._sources.recorder import Recorder

_NEARLY_ALL = 0.9
_LEAST_STEPS, _MOST_STEPS = 1000, 50_000
_MOST_BYTES = 2**25


class Novelty:
    """A large world is all new at first too, so it gets half the budget, memory allowing."""

    def __init__(self, budget: int) -> None:
        self._patience = min(max(budget // 2, _LEAST_STEPS), _MOST_STEPS)
        self._seen: set[int] | None = set()
        self._bytes = 0

    def is_endless(self, recorders: list[Recorder], n_steps: int) -> bool:
        """Call it before the recorders' steps are taken."""
        if self._seen is None or n_steps < _LEAST_STEPS:
            return False
        for state in (state for recorder in recorders for state in recorder.index.rows):
            if (key := hash(state)) not in self._seen:
                self._seen.add(key)
                self._bytes += n_packed_bytes(state)
        new = len(self._seen) > _NEARLY_ALL * n_steps
        if not (new or self._bytes > _LEAST_STEPS * n_steps):
            self._seen = None
        return new and (n_steps >= self._patience or self._bytes > _MOST_BYTES)
