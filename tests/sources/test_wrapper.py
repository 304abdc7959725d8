import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from gym_loop import LoopEstimator, ModelBasedEstimator, RecordStateValues, TDEstimator, vector
from testbed.envs import RIVER, TAXI, Spy
from tests.support import (
    CHAIN_VALUES,
    CLONES,
    ESTIMATORS,
    Chain,
    Frugal,
    act_randomly,
    assert_same,
    replay,
    values_of,
)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", TAXI, "Blackjack-v1"])
def test_only_the_info_key_is_added(env_id):
    bare, wrapped = gym.make(env_id), RecordStateValues(gym.make(env_id))
    pair = [env.reset(seed=0) for env in (bare, wrapped)]
    for action in np.random.default_rng(1).integers(bare.action_space.n, size=300).tolist():
        stats = pair[1][-1].pop("state_value")
        assert [type(stats[key]) for key in stats] == [float, int]
        assert data_equivalence(*pair, exact=True)
        over = len(pair[0]) == 5 and any(pair[0][2:4])
        pair = [env.reset() if over else env.step(action) for env in (bare, wrapped)]


def test_info_speaks_of_the_observation_that_comes_with_it():
    env = RecordStateValues(Chain(), 0.5)
    first = env.reset()[1]["state_value"]
    assert math.isnan(first["value"]) and first["count"] == 0
    act_randomly(env, 3)
    infos = [env.reset()[1], *(env.step(0)[-1] for _ in range(3))]
    expected = [(1.75, 1), (1.5, 1), (1.0, 1), (0.0, 0)]
    assert [tuple(info["state_value"].values()) for info in infos] == expected


@pytest.mark.parametrize("estimator", ["loop", "model"])
def test_the_running_value_stays_near_the_solve(estimator):
    env = RecordStateValues(gym.make(RIVER, max_episode_steps=20), estimator=estimator)
    env.reset(seed=0)
    for _ in range(20_000):
        if env.step(1)[3]:
            env.reset()
    for state, estimate in env.estimate().items():
        assert abs(env.estimator.value(state) - estimate.value) < estimate.half_width


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_estimator_gets_the_transitions(name):
    spy = Spy(gym.make("FrozenLake-v1", max_episode_steps=6))
    env = act_randomly(RecordStateValues(spy, 0.9, estimator=name), 3000)
    assert_same(env.estimate(), replay([spy.events], 0.9, ESTIMATORS[name]).estimate())


def test_a_time_limit_may_be_inside_or_outside():
    inside = RecordStateValues(gym.wrappers.TimeLimit(gym.make(RIVER), 7))
    outside = gym.wrappers.TimeLimit(RecordStateValues(gym.make(RIVER)), 7)
    results = [act_randomly(env, 3000).get_wrapper_attr("estimate")() for env in (inside, outside)]
    assert_same(*results)


def test_autoreset_may_be_inside_or_outside():
    autoreset = gym.wrappers.Autoreset
    for env in (
        RecordStateValues(autoreset(Chain()), 0.5),
        autoreset(RecordStateValues(Chain(), 0.5)),
    ):
        env.reset()
        for _ in range(12):
            env.step(0)
        estimator = env.get_wrapper_attr("estimator")
        assert values_of(estimator) == CHAIN_VALUES and estimator.n_steps == 9


def test_ours_twice_sees_what_is_inside_each():
    inner = RecordStateValues(Chain(), 0.5)
    doubled = gym.wrappers.TransformReward(inner, lambda reward: 2 * reward)
    with pytest.raises(ValueError, match="another stats_key"):
        RecordStateValues(doubled)
    with pytest.raises(ValueError, match="each step twice"):
        RecordStateValues(doubled, estimator=inner.estimator, stats_key="doubled")
    outer = act_randomly(RecordStateValues(doubled, 0.5, stats_key="doubled"), 3)
    assert {key: stats["value"] for key, stats in outer.reset()[1].items()} == {
        "state_value": 1.75,
        "doubled": 3.5,
    }


def test_an_instance_is_shared_and_each_source_has_its_stream():
    shared = ModelBasedEstimator(0.5)
    envs = [RecordStateValues(Chain(), estimator=shared) for _ in range(2)]
    for env in envs:
        env.reset()
    for env in envs * 3:
        env.step(0)
    assert envs[0].estimator is shared and shared.count(0) == 2
    assert values_of(shared) == CHAIN_VALUES


def test_gamma_comes_from_the_argument_or_the_instance_or_is_099():
    def gamma(*arguments, **options):
        return RecordStateValues(Chain(), *arguments, **options).estimator.gamma

    assert (gamma(), gamma(0), gamma(estimator=LoopEstimator(0.3))) == (0.99, 0, 0.3)
    assert gamma(0.7, estimator=lambda g: TDEstimator(g, k=3)) == 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 0.9, "estimator": LoopEstimator(0.5)}, "gamma=0.9 contradicts"),
        ({"window": 9, "estimator": LoopEstimator(0.5)}, "window=9 contradicts"),
        ({"states": [0], "estimator": "td"}, "no states"),
        ({"estimator": "mc"}, "estimator.*'mc'"),
        ({"estimator": lambda gamma: 3}, "new estimator, got 3"),
        ({"state_fn": 3}, "state_fn.*3"),
        ({"stats_key": None}, "stats_key.*None"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RecordStateValues(Chain(), **options)


def test_each_twin_points_to_the_other():
    with pytest.raises(TypeError, match=r"gym_loop\.vector"):
        RecordStateValues(gym.make_vec(RIVER))
    with pytest.raises(TypeError, match="vector environment"):
        vector.RecordStateValues(Chain())


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_goes_on_by_itself(clone):
    env = act_randomly(RecordStateValues(gym.make(RIVER)), 100)
    twin = clone(env)
    for each in (env, twin):
        for _ in range(100):
            each.step(1)
    assert twin.estimator.n_steps == 200
    assert_same(twin.estimate(), env.estimate())


def test_it_can_be_made_again_from_its_spec():
    env = RecordStateValues(gym.make(RIVER), 0.5, states=iter([0, 1]), window=50)
    again = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert repr(again.estimator) == repr(env.estimator) and again.estimator is not env.estimator


def test_buffers_that_change_in_place():
    env = act_randomly(RecordStateValues(Frugal(), 0.5), 9)
    assert values_of(env) == {(state,): value for state, value in CHAIN_VALUES.items()}
    assert env.unwrapped.info == {}


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("fault", [RuntimeError, ValueError])
def test_a_step_that_fails_is_left_out(fault, reset):
    class Faulty(Chain):
        def step(self, action):
            state, reward, *rest = super().step(0)
            if action and fault is RuntimeError:
                raise RuntimeError
            return state, math.nan if action else reward, *rest

    env = RecordStateValues(Faulty(), 0.5)
    env.reset(), env.step(0), env.step(0), env.step(0), env.reset()
    with pytest.raises(fault):
        env.step(1)
    if reset:
        env.reset()
    while not env.step(0)[2]:
        pass
    assert values_of(env) == CHAIN_VALUES and env.estimate().start.value == 1.75


@pytest.mark.parametrize("reward", [10**400, -(10**400)], ids=["gain", "loss"])
def test_a_whole_reward_too_large_for_a_float_is_named(reward):
    env = RecordStateValues(gym.wrappers.TransformReward(Chain(), lambda _: reward))
    env.reset()
    with pytest.raises(ValueError, match=r"reward.*1000"):
        env.step(0)


def test_steps_after_the_end_are_ignored_with_a_warning():
    env = RecordStateValues(Chain(), 0.5)
    env.reset()
    with pytest.warns(UserWarning, match="left out"):
        infos = [env.step(0)[-1] for _ in range(6)]
    assert values_of(env) == CHAIN_VALUES and env.estimator.n_steps == 3
    assert infos[-1]["state_value"] == {"value": 0.0, "count": 0}


def test_wrapping_in_mid_episode():
    inner = Chain()
    inner.reset()
    env = RecordStateValues(inner, 0.5)
    for _ in range(3):
        env.step(0)
    assert values_of(env) == {1: 1.5, 2: 1}


def test_specs_that_users_have_saved_still_lead_here():
    """Minari datasets hold them, with the paths of our modules."""
    spec = RecordStateValues(gym.make(RIVER)).spec
    assert spec.entry_point == "gym_loop._envs.river_swim:RiverSwim"
    assert spec.additional_wrappers[0].entry_point == "gym_loop._sources.wrapper:RecordStateValues"
