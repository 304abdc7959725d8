"""The sums of training steps hold what the averages over episodes need, also once resumed."""

import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from gym_loop._offline.valuation import Valuation
from gym_loop.sb3 import StateValueCallback
from tests.analysis.test_episodes import reaching
from tests.sb3.support import make_model
from tests.support import SURE, assert_covers


def averages(callback):
    sums = callback._rollouts.greedy.transitions.sums()
    return Valuation(sums, [1] * 4, 1).episodes.averages(SURE)


@pytest.mark.filterwarnings("ignore:state_value")
def test_successes_and_ages_are_summed_and_saved(tmp_path):
    model = make_model(PPO, make_vec_env(reaching, 8, seed=0))
    model.learn(3000, first := StateValueCallback(log_path=tmp_path))
    assert averages(first).horizon == 6
    assert_covers(averages(first).success_rate, 0.75 * (1 - 0.9**6) + 0.9**6 * 0.5)
    model.learn(0, second := StateValueCallback(log_path=tmp_path), reset_num_timesteps=False)
    assert averages(second).success_rate.count == averages(first).success_rate.count
    assert vars(averages(second).success_rate) == pytest.approx(vars(averages(first).success_rate))
