"""What the start value is the value of, and the notes about it."""

import math

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import LoopEstimator, evaluate, exact_values
from testbed.envs import RIGHT, RIVER, TAXI, optimal
from tests.support import SURE, assert_covers


def test_without_a_known_beginning_it_is_the_first_states():
    estimator = LoopEstimator(0.5)
    estimator.update_batch([4, 5, 4], [1, 0, 1], [5, 4, 5])
    result = estimator.estimate()
    assert result.start == result[4] and "(state 4)" in str(result)


def test_joining_in_mid_episode_and_gaps_begin_no_episode():
    estimator = LoopEstimator(0.5)
    estimator.update_batch([2, 0, 1, 2], [1] * 4, [3, 1, 5, 3], [1, 0, 0, 1])
    assert "(state 0)" in str(estimator.estimate())


def test_a_few_endless_episodes_give_the_mean_of_their_start_states():
    estimator = LoopEstimator(0.5)
    for state in (0, 1, 1):
        estimator.begin_episode()
        estimator.update_batch([state] * 4, [state, 3] * 2, [state] * 4)
    result = estimator.estimate()
    assert result.start.value == pytest.approx((3 + 4 + 4) / 3)
    assert result.start.stderr > np.mean([result[state].stderr for state in (0, 1, 1)])
    assert "3 episodes, which began in 2 start states" in result.notes[-1]


@pytest.mark.parametrize("estimator", ["loop", "model"])
@pytest.mark.parametrize("states", [None, [328]])
def test_many_start_states_give_the_value_of_their_distribution(estimator, states):
    options = {"estimator": estimator, "states": states, "confidence": SURE}
    result = evaluate(optimal(TAXI), TAXI, n_steps=20_000, seed=0, **options)
    assert_covers(result.start, 6.32746)
    assert result.start.half_width < 0.5
    assert list(result) == states if states else len(result) > 300


def test_a_start_state_that_was_not_asked_for_is_still_valued_through_cuts():
    env = gym.make(RIVER, max_episode_steps=20)
    result = evaluate(RIGHT, env, states=[4], seed=0, confidence=SURE)
    truth = exact_values(RIGHT, RIVER)
    assert list(result) == [4]
    assert_covers(result.start, truth.start.value)
    assert_covers(result[4], truth[4].value)


def test_chosen_states_with_little_or_no_data_earn_notes():
    result = evaluate(RIGHT, RIVER, states=[0, 9], n_steps=500, seed=0)
    assert math.isnan(result[9].value) and result[9].count == 0
    assert "No visit" in str(result) and "under 50" in " ".join(result.notes)


def test_a_start_state_that_is_not_markov_has_no_loop_value():
    estimator = LoopEstimator(0.5)
    estimator.begin_episode()
    estimator.update_batch([0] * 1000, [0, 1] * 500, [0] * 1000, [0, 1] * 500)
    assert "Whole episodes give a start value of 0.5," in estimator.estimate().notes[0]
    assert math.isnan(estimator.estimate()[0].value) and estimator.estimate().start.value == 0.5


def test_episodes_that_never_began_have_no_start_value():
    estimator = LoopEstimator(0.5)
    for episode in range(3):
        estimator.update(episode, episode, 9, terminated=True, stream=np.array(episode))
    assert "begin_episode" in estimator.estimate().notes[0]
    assert math.isnan(estimator.estimate().start.value)
