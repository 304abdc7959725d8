"""Notices when the ends of episodes that were taken for terminations may be a time limit's."""

from typing import Any

from gym_loop._base.notes import Note
from gym_loop._recording.episodes import EpisodeCounter, EpisodeLengths

_CAUSE = (
    "The VecEnv does not say whether episodes were truncated, and several end at the greatest "
    "length seen, as they would under a time limit. Have it set info['TimeLimit.truncated'], to "
    "False if it never truncates."
)
UNCLEAR_NOTE = Note(
    "ends_unclear",
    f"{_CAUSE} Until then, states and critics get no values, and the start value's interval allows "
    "for both kinds of end. The episode averages are not affected.",
)
# A count under z² is within its own noise of 0, so every interval allows for that many false ones.
_HARMLESS = 3


def unclear_ends() -> ValueError:
    return ValueError(f"states cannot be valued. {_CAUSE}")


class EndDetector:
    """Tests whether the ends of a ``VecEnv`` that never reports a truncation are a time limit's.

    No episode outlives a time limit, so an end at an age that one has outlived is a termination.
    """

    def __init__(self, n_envs: int) -> None:
        self._n_envs, self._are_told = n_envs, False
        self._ages = EpisodeLengths()  # In which every end counts as a truncation.
        self.reset()

    @property
    def many_are_unclear(self) -> bool:
        return not self._are_told and self._ages.n_truncated_at_longest > _HARMLESS

    @property
    def are_unclear(self) -> bool:
        """Whether many ends came at the greatest length, or most of a few did."""
        most = not self._are_told and 2 * self._ages.n_truncated_at_longest > self._ages.n_ended
        return self.many_are_unclear or most

    def reset(self) -> None:
        self._episodes = EpisodeCounter(self._n_envs)

    def step(self, rewards: list[float], dones: list[bool], infos: Any) -> None:
        self._are_told = self._are_told or any("TimeLimit.truncated" in info for info in infos)
        if self._are_told:
            return
        for episode in self._episodes.step(rewards, dones):
            self._ages = self._ages.joined(EpisodeLengths(episode.length, 1, 1, 1))
        if oldest := self._episodes.oldest:  # An episode that goes on will reach the next age.
            self._ages = self._ages.joined(EpisodeLengths(longest=oldest + 1))
