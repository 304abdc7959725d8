"""A native vector environment that costs next to nothing, in any autoreset mode."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Walkers(VectorEnv):
    """Walks on a square grid, from its middle. One pays 1 and terminates far enough down and right.

    Args:
        shows: The form of the observation, which is a key of `spaces_of`.
        limit: The steps after which an episode is truncated.
    """

    def __init__(self, num_envs, shows="cell", limit=None, mode=AutoresetMode.NEXT_STEP, side=20):
        self.num_envs, self.shows, self.limit, self.side = num_envs, shows, limit, side
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = spaces_of(side)[shows]
        self.single_action_space = spaces.Discrete(4)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._moves = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
        if shows == "picture":
            self._pictures = np.identity(side**2, np.uint8).reshape(-1, side, side)
        self._at, self._ages = np.zeros((num_envs, 2), int), np.zeros(num_envs, int)
        self._over = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        self._begin((options or {}).get("reset_mask", slice(None)))
        return self._observations(), {}

    def step(self, actions):
        mode, infos = self.metadata["autoreset_mode"], {}
        self._at = np.clip(self._at + self._moves[actions], 0, self.side - 1)
        self._ages += 1
        if mode is AutoresetMode.NEXT_STEP:
            self._begin(self._over)
        terminated = self._at.sum(axis=1) >= 1.5 * self.side
        truncated = self._ages == (self.limit or -1)
        self._over = terminated | truncated
        if mode is AutoresetMode.SAME_STEP and self._over.any():
            infos = {"final_obs": self._observations(), "_final_obs": self._over}
            self._begin(self._over)
        return self._observations(), terminated.astype(float), terminated, truncated, infos

    def _begin(self, which):
        self._at[which], self._ages[which] = self.side // 2, 0
        self._over = self._over.copy()
        self._over[which] = False

    def _observations(self):
        at = self._at
        if self.shows in ("position", "floats"):
            return at.astype(self.single_observation_space.dtype)
        if self.shows == "dict":
            return {"at": at.copy(), "is_low": at[:, 0] * 2 // self.side}
        if self.shows == "tuple":
            return at[:, 0].copy(), at[:, 1].copy()
        cells = at[:, 0] * self.side + at[:, 1]
        return self._pictures[cells] if self.shows == "picture" else cells


def spaces_of(side):
    position, line = spaces.MultiDiscrete([side, side]), spaces.Discrete(side)
    return {
        "cell": spaces.Discrete(side**2),
        "position": position,
        "picture": spaces.Box(0, 1, (side, side), np.uint8),
        "dict": spaces.Dict(at=position, is_low=spaces.Discrete(2)),
        "tuple": spaces.Tuple([line, line]),
        "floats": spaces.Box(0, side, (2,), np.float32),
    }
