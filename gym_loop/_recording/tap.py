"""Listens to an SB3 ``VecEnv`` beneath its ``VecNormalize``, where observations are still raw."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Tap:
    """Stands in for one layer's ``step_wait``, and changes nothing that it returns.

    ``VecNormalize`` keeps the raw form of every observation but an episode's last. That one it
    scales and clips, in place in the ``info``.

    Attributes:
        n_steps: The steps that have been begun, whether or not they returned.
        lasts: By environment, the last observation of each episode that the latest step ended.
    """

    def __init__(self, step_wait: Any) -> None:
        self._step_wait = step_wait
        self.n_steps = self.n_users = 0
        self.lasts: dict[int, Any] = {}

    def __call__(self) -> Any:
        self.n_steps += 1
        outcome = _, _, dones, infos = self._step_wait()
        self.lasts = {i: infos[i].get("terminal_observation") for i in dones.nonzero()[0].tolist()}
        return outcome


@contextmanager
def tapped(env: Any) -> Iterator[Tap]:
    """A tap on ``env``, which all who listen at one time share."""
    replaced = vars(env).get("step_wait")
    tap = env.step_wait = replaced if isinstance(replaced, Tap) else Tap(env.step_wait)
    tap.n_users += 1
    try:
        yield tap
    finally:
        tap.n_users -= 1
        if not tap.n_users and vars(env).get("step_wait") is tap:
            del env.step_wait
            if env.step_wait != tap._step_wait:  # The user had put a function of their own there.
                env.step_wait = tap._step_wait
