import math

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from gym_loop import evaluate, exact_values
from testbed.envs import RIVER
from tests.support import SURE, Z, assert_covers

QUEUE = "gym_loop/Queue-v0"


@pytest.mark.parametrize("env_id", [RIVER, QUEUE])
def test_gymnasiums_checker_passes(env_id):
    env = gym.make(env_id).unwrapped
    check_env(env)
    with pytest.raises(ValueError, match="got 2"):
        env.step(2)


def test_riverswim_steps_as_its_table_says():
    env, policy = gym.make(RIVER, n_states=4), [[0.3, 0.7]] * 4
    result = evaluate(policy, env, gamma=0.9, n_steps=50_000, confidence=SURE, seed=0)
    for state, truth in exact_values(policy, env, gamma=0.9).items():
        assert_covers(result[state], truth.value)
    assert exact_values([0] * 6, RIVER).start.value == pytest.approx(5 / 3000 * 100)


@pytest.mark.parametrize("arrival", [0.4, 0.6])  # The second queue grows without bound.
def test_the_empty_queue_has_its_closed_form_value(arrival):
    gamma, p, q = 0.9, arrival, 1 - arrival
    # v(n) = a + b·n + c·zⁿ, where z solves z = γ(p·z² + q), and c fits the equation of state 0.
    z = (1 - math.sqrt(1 - 4 * gamma**2 * p * q)) / (2 * gamma * p)
    b = -0.1 / (1 - gamma)
    a = (p + gamma * b * (p - q)) / (1 - gamma)
    c = gamma * q * b / (1 - gamma * (p * z + q))
    env = gym.make(QUEUE, arrival=arrival, max_episode_steps=None if p < q else 200)
    result = evaluate(lambda _: 1, env, gamma=gamma, states=[0], confidence=SURE, seed=0)
    assert_covers(result.start, a + c)
    assert abs(result.start.value - (a + c)) <= Z * result.start.stderr
