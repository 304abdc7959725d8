"""Records vector environments, in any autoreset mode.

Cython compiles this file, with the types in vector.pxd.
"""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from gym_loop._recording.envs import as_batched, unbatch
from gym_loop._recording.recorder import UNKNOWN, Recorder
from gym_loop._steps.cache import row_of

_LAST_KEYS = ("final_obs", "final_observation", "terminal_observation")
_READ_AT_AN_END = frozenset(["final_info", "is_success", "episode"])
_NEXT_STEP, _SAME_STEP, _ARRAY = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, np.ndarray


def info_of(infos: Any, env: int) -> dict[str, Any]:
    """One sub-environment's part of ``infos``. Native environments may leave out the masks."""
    if isinstance(infos, list | tuple | np.ndarray):
        return infos[env] or {}
    return {
        key: info_of(x, env) if isinstance(x, dict) else x[env]
        for key, x in infos.items()
        if (isinstance(x, dict) or np.ndim(x)) and (f"_{key}" not in infos or infos[f"_{key}"][env])
    }


def whole_last_info(infos: Any, env: int) -> dict[str, Any]:
    """The info of an episode's last step, in any autoreset mode."""
    info = info_of(infos, env)
    if (final := info.get("final_info")) is None:
        return info
    # The rest is the next episode's, except what a wrapper of the whole batch says of this one.
    return {"episode": info["episode"], **final} if "episode" in info else dict(final)


def last_info(infos: Any, env: int) -> dict[str, Any]:
    """The part of `whole_last_info` that tells of success and of totals. It is quicker to get."""
    if isinstance(infos, dict):
        if _READ_AT_AN_END.isdisjoint(infos):
            return {}
        infos = {
            key: x for key, x in infos.items() if str(key).removeprefix("_") in _READ_AT_AN_END
        }
    return whole_last_info(infos, env)


class VectorRecorder:
    """Takes a step of all sub-environments in one call, and passes each to its `Recorder`.

    Args:
        recorders: One for each sub-environment, from `recorders_of`.
        mode: How the environment resets. If it does not say, its first episode's end tells.

    Attributes:
        ended: The sub-environments whose episodes the latest step has ended.
    """

    def __init__(self, recorders: list[Recorder], mode: Any) -> None:
        self.recorders, origin = recorders, recorders[0].origin
        self.space, self.action_space = origin.observation_space, origin.action_space
        self.mode_is_guessed = mode is None
        self.mode = AutoresetMode(mode or _NEXT_STEP)
        self.ended: list[int] = []
        self.values, self.counts = np.zeros(len(recorders)), np.zeros(len(recorders), np.int64)
        self.value_of: Any = self.values.data
        self.count_of: Any = self.counts.data

    def reset(self, observations: Any, mask: Any = None) -> Any:
        """Report a reset, and return the mask of what was really reset.

        A native environment may ignore ``mask``.
        """
        n, states = len(self.recorders), self.states_in(observations)
        resets = [True] * n if mask is None else np.ravel(mask).tolist()
        for i in range(n):
            recorder = self.recorders[i]
            if resets[i] or (states[i] is not None and states[i] == recorder.state):
                continue
            if recorder.has_moved(row_of(self.space, observations, i)):
                resets = [True] * n
        for i in range(n):
            if resets[i]:
                self.begin(self.recorders[i], observations, i, states[i])
        return np.array(resets, dtype=bool)

    def step(
        self,
        actions: Any,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        infos: Any,
        lasts: dict[int, Any] | None = None,
    ) -> None:
        """Report one step of all sub-environments, by the rules of the autoreset mode.

        ``lasts`` has the last observations of the episodes that ended, if ``infos`` are not to be
        read for them.
        """
        recorders, n = self.recorders, len(self.recorders)
        paid, terminations, truncations = (
            _listed(rewards, n),
            _listed(terminated, n),
            _listed(truncated, n),
        )
        taken, states = self.actions_in(actions), self.states_in(observations)
        self.ended = []
        each = unbatch(self.space, observations) if states[0] is None else None
        for i in range(n):
            recorder, state, ended, is_truncated = (
                recorders[i],
                states[i],
                terminations[i],
                truncations[i],
            )
            observation = None
            if state is None:
                observation = row_of(self.space, observations, i) if each is None else each[i]
            if recorder.over:  # NEXT_STEP: this call was a reset, not a transition.
                if self.mode is _NEXT_STEP:
                    recorder.begin(observation, state)
                continue
            if not (ended or is_truncated):
                recorder.record(taken[i], observation, state, paid[i], ended, is_truncated, None)
                continue
            self.ended.append(i)
            if self.mode_is_guessed:
                self.mode_is_guessed = False
                if self.last_in(infos, i) is not UNKNOWN:  # So the observation is the next one's.
                    self.mode = _SAME_STEP
            info = last_info(infos, i) if recorder.buffer is not None else None
            if self.mode is not _SAME_STEP:
                recorder.record(taken[i], observation, state, paid[i], ended, is_truncated, info)
                continue
            last = UNKNOWN
            if recorder.needs_last(ended):
                last = self.last_in(infos, i) if lasts is None else lasts[i]
            if not ended and recorder.doubts(last, observation if state is None else state):
                last = UNKNOWN
            recorder.record(taken[i], last, None, paid[i], ended, is_truncated, info)
            recorder.begin(observation, state)

    def readings(self) -> tuple[Any, Any]:
        """The running value and the count of each current state; 0 once terminated."""
        for i in range(len(self.recorders)):
            recorder = self.recorders[i]
            known = recorder.running_value()
            if known is None:
                self.value_of[i], self.count_of[i] = 0.0, 0
            else:
                self.value_of[i], self.count_of[i] = known.estimate(), known.count
        return self.values.copy(), self.counts.copy()

    def present(self) -> tuple[list[Any], list[bool]]:
        """Each state, or None where the episode is over; and whether an episode begins there."""
        states, fresh = [], []
        for recorder in self.recorders:
            states.append(None if recorder.over else recorder.state)
            fresh.append(recorder.fresh)
        return states, fresh

    def begin(self, recorder: Recorder, observations: Any, env: int, state: Any) -> None:
        recorder.begin(row_of(self.space, observations, env) if state is None else None, state)

    def states_in(self, observations: Any) -> list[Any]:
        """The state of each observation in a batch; None where its recorder must work it out."""
        recorder, n = self.recorders[0], len(self.recorders)
        if recorder.blind:
            return [0] * n
        if recorder.state_fn is not None:
            return [None] * n
        return _listed(recorder.cache.find_all(self.space, observations, n), n)

    def actions_in(self, actions: Any) -> list[Any]:
        """Each sub-environment's action, if it is to be kept and can be told from the others."""
        recorder, n = self.recorders[0], len(self.recorders)
        if recorder.with_actions:
            try:
                taken = unbatch(self.action_space, actions)
                if len(taken) == n:
                    return taken
            except (TypeError, ValueError):  # A native environment may take them in any form.
                pass
        return [None] * n

    def last_in(self, infos: Any, env: int) -> Any:
        """The last observation of an episode, where ``infos`` has it."""
        listed = not isinstance(infos, dict)
        holder = infos[env] if listed else infos
        for key in _LAST_KEYS:
            lasts = holder.get(key)
            if lasts is None:
                continue
            if not listed and isinstance(lasts, dict | tuple):
                return row_of(self.space, lasts, env)
            return as_batched(self.space, lasts if listed else lasts[env])
        return UNKNOWN

    def __reduce__(self) -> Any:
        return VectorRecorder, (self.recorders, None if self.mode_is_guessed else self.mode)


def _listed(column: Any, n: int) -> list[Any]:
    """A column of ``n`` entries as a list, since Python's own numbers are quicker than NumPy's."""
    if type(column) is not list:
        column = (
            column if type(column) is _ARRAY and column.ndim == 1 else np.ravel(column)
        ).tolist()
    if len(column) != n:
        raise ValueError(f"a step of {n} sub-environments gave {len(column)} entries: {column!r}")
    listed: list[Any] = column
    return listed
