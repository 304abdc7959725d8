"""Notes: the sentences that explain a result. docs/notes.md lists their codes.

Notes are output only. What decides an estimate is a typed finding, from which the note is written.
"""

from typing import Any

# What a note can withhold: the start value; the values of states and actions; the averages
# over whole episodes.
START_VALUE, STATE_VALUES, EPISODES = "start", "states", "episodes"
VALUES = (START_VALUE, STATE_VALUES)

# Every code, and what its note withholds unless the note says otherwise. A code never changes.
CODES: dict[str, tuple[str, ...]] = {
    "beyond_episodes": (),
    "beyond_time_limit": (),
    "borrowed_normalizer": (),
    "budget_spent": (),
    "constant_rewards": (),
    "critic_incomplete": (),
    "critic_units": (),
    "cuts_at_groups": (),
    "different_starts": (START_VALUE,),
    "drift": VALUES,
    "ends_unclear": (),
    "episodes_left_out": (),
    "few_episodes": (),
    "few_seeds": (),
    "few_segments": (),
    "few_starts": (),
    "files_left_out": (),
    "gaps": (),
    "heavy_tails": (),
    "in_doubt": (),
    "interrupted": (),
    "label_failed": (),
    "long_episode": (EPISODES,),
    "masks_guessed": (),
    "masks_vary": (),
    "merged_states": (),
    "monitor_differs": (),
    "no_episodes": (),
    "no_intervals": VALUES,
    "no_masks": (),
    "no_reset_seen": (START_VALUE,),
    "no_start_value": (),
    "no_states": (),
    "no_steps": (),
    "no_termination": (),
    "not_markov": VALUES,
    "not_pooled": (),
    "other_policy": (),
    "policy_memory": VALUES,
    "policy_sees_more": (),
    "rarely_meet": VALUES,
    "real_episodes": (),
    "rests_on_cuts": (),
    "rewards_correlated": VALUES,
    "scaled_rewards": (),
    "short_run": (),
    "smoothing": (),
    "start_disagrees": (STATE_VALUES,),
    "time_limit_unknown": (),
    "too_many_states": (),
    "trap": (),
    "undecided": (),
    "uneven_times": (),
    "unlike_envs": (),
    "unresolved": (),
    "unseeded": (),
    "unvisited": (),
}


class Note(str):
    """A sentence that explains a result. Its wording may change, and its ``code`` does not.

    Args:
        code: Which kind of note it is. This stays the same from release to release.
        text: The sentence, which is the note's value as a ``str``.
        doubts: The estimates that it withholds, which are NaN: any of ``"start"``, ``"states"``
            (actions too) and ``"episodes"``.

    >>> note = Note("not_markov", "The states fail.")
    >>> note.code, note.doubts, note.upper()
    ('not_markov', ('start', 'states'), 'THE STATES FAIL.')
    """

    code: str
    doubts: tuple[str, ...]

    def __new__(cls, code: str, text: str, doubts: tuple[str, ...] | None = None) -> "Note":
        note, usual = super().__new__(cls, text), CODES[code]
        note.code, note.doubts = code, usual if doubts is None else doubts
        return note

    def __reduce__(self) -> Any:
        return Note, (self.code, str(self), self.doubts)
