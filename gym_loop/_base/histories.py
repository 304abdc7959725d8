"""The names and the timesteps of history files, for the code that writes them and the plots."""

import numpy as np

from gym_loop._base.checks import Array

TRAINING, EVALUATIONS = "training.npz", "evaluations.npz"
OWNER = ".gym_loop_run"  # It names the run of a folder that one of our callbacks writes.
# The keys under which SB3's ``evaluations.npz`` has the outcome of each episode.
EPISODE_KEYS = {"episode_return": "results", "episode_length": "ep_lengths"}
SUCCESSES = "successes"


def restart_offsets(timesteps: Array) -> Array:
    """What to add to each timestep, so that they go on rising where ``learn`` began again from 0.

    >>> restart_offsets(np.array([10, 20, 10, 20])).tolist()
    [0, 0, 20, 20]
    """
    return np.append(0, np.cumsum(timesteps[:-1] * (np.diff(timesteps) < 0)))
