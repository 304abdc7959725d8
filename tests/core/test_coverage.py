"""The default interval covers the truth as often as it says.

A run's states are correlated, so the unit of sampling is the run. Each test fails if the data rules
out a coverage of 92%; `make coverage` measures it more finely.
"""

import numpy as np
import pytest

from gym_loop import MarkovRewardProcess
from testbed.envs import CLIFF, RIVER, TAXI, optimal
from tests.support import ESTIMATORS, Z, assert_rate_at_most

RUNS = 300
PROBLEMS = {
    "RiverSwim": (RIVER, 0),
    "FrozenLake, optimal": ("FrozenLake-v1", 0),
    "FrozenLake, random": ("FrozenLake-v1", 1),
    "Taxi": (TAXI, 0.1),
    "CliffWalking": (CLIFF, 0.1),
}


@pytest.mark.parametrize(("env_id", "epsilon"), PROBLEMS.values(), ids=PROBLEMS)
def test_coverage(env_id, epsilon):
    process = MarkovRewardProcess.from_env(env_id, optimal(env_id, epsilon))
    truth = process.values(0.99)
    shares, start_misses = {"loop": [], "model": []}, {"loop": 0, "model": 0}
    for run in range(RUNS):
        path = process.sample(5000, run)
        for kind in shares:
            estimator = ESTIMATORS[kind](0.99)
            estimator.begin_episode()
            estimator.update_batch(*path)
            result = estimator.estimate()
            columns = result.columns()
            own, known = truth[columns["state"]], ~np.isnan(columns["value"])
            shares[kind].append(((columns["low"] <= own) & (own <= columns["high"]))[known].mean())
            start_misses[kind] += not result.start.low <= process.start @ truth <= result.start.high
    for kind, share in shares.items():
        assert np.mean(share) >= 0.92 - Z * np.std(share) / np.sqrt(RUNS)
        assert_rate_at_most(start_misses[kind], RUNS, 0.08)


@pytest.mark.parametrize("kind", ["loop", "model"])
def test_the_standard_error_is_the_spread_over_runs(kind):
    process, starts = MarkovRewardProcess.from_env(RIVER, optimal(RIVER)), []
    for run in range(RUNS):
        estimator = ESTIMATORS[kind](0.9)
        estimator.update_batch(*process.sample(5000, run))
        starts.append(estimator.estimate()[4])
    ratio = np.std([e.value for e in starts]) / np.mean([e.stderr for e in starts])
    assert abs(ratio - 1) <= Z / np.sqrt(2 * RUNS)
