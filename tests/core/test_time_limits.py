"""Time limits and short streams do not bias the values."""

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import MarkovRewardProcess, evaluate
from testbed.envs import RIGHT, RIVER, optimal
from tests.support import ESTIMATORS, SURE, Z, assert_covers

pytestmark = pytest.mark.parametrize("estimator", ["loop", "model"])


@pytest.mark.parametrize(
    ("env_id", "limit", "truth"), [("FrozenLake8x8-v1", 100, 0.41464), (RIVER, 20, 18.89588)]
)
def test_a_time_limit(estimator, env_id, limit, truth):
    env = gym.make(env_id, max_episode_steps=limit)
    result = evaluate(
        optimal(env_id), env, n_steps=200_000, estimator=estimator, confidence=SURE, seed=0
    )
    assert_covers(result.start, truth)
    assert result.discounted_return.high < result.start.low  # The plain average is biased.


@pytest.mark.parametrize("window", [None, 20_000])
def test_64_short_streams(estimator, window):
    river, errors = MarkovRewardProcess.from_env(RIVER, RIGHT), []
    length = 624 if window else 312
    for run in range(8):
        paths = [river.sample(length, [run, stream]) for stream in range(64)]
        fed = ESTIMATORS[estimator](0.99, window=window)
        for first in range(0, length, 104):
            for stream, path in enumerate(paths):
                fed.update_batch(*(column[first : first + 104] for column in path), stream=stream)
        start = fed.estimate().start
        errors.append((start.value - 18.89588, start.stderr))
    bias, stderr = np.mean(errors, axis=0)
    assert abs(bias) <= Z * stderr / np.sqrt(8) < 1.2  # The shortcuts are off by 1.26 and 4.7.
