import numpy as np
import pytest

from gym_loop import Trajectory
from testbed import zoo
from tests.support import assert_rate_at_most

FAULTS, SOUND = zoo.planted_faults(), zoo.markov_problems()


def checks(make, n_runs):
    return [make(np.random.default_rng(seed)).check_markov() for seed in range(n_runs)]


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(fault):
    assert_rate_at_most(sum(check.passed for check in checks(FAULTS[fault], 12)), 12, 0.01)


def test_false_alarms_are_rare():
    alarms = [not check.passed for make in SOUND.values() for check in checks(make, 12)]
    assert_rate_at_most(sum(alarms), len(alarms), 0.01)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("RiverSwim, the middle merged", "what follows state 1 depends on the state before it"),
        ("A hidden clock", "depends on how long the episode has lasted"),
        ("A policy that changed half way", "changes over the run"),
    ],
)
def test_it_says_why(fault, words):
    (check,) = checks(FAULTS[fault], 1)
    assert any(words in note for note in check.notes) and "failed" in str(check)


def test_rare_states_near_a_time_limit_raise_no_alarm():
    """Half the steps lead to state 0, and the others to a state that is seldom seen again."""

    def make(rng, n=20_000):
        next_states = rng.integers(1, n, n) * (rng.random(n) < 0.5)
        cut = np.arange(n) % 5 == 4
        states = np.roll(next_states * ~cut, 1)
        return Trajectory(states, rng.random(n), next_states, truncated=cut)

    assert_rate_at_most(sum(not check.passed for check in checks(make, 12)), 12, 0.01)
