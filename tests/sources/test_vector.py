import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import gym_loop
from gym_loop.vector import RecordStateValues
from testbed.envs import Spy
from tests.support import CHAIN_VALUES, CLONES, ESTIMATORS, Chain, assert_same, replay, values_of

each_mode = pytest.mark.parametrize("mode", AutoresetMode)


def lake():
    return Spy(gym.make("FrozenLake-v1", map_name=None, desc=["SFH", "FFG"], max_episode_steps=5))


def run(envs, n_calls, mode, resets=0.0):
    """Random steps, and at the rate ``resets``, manual resets of all or some environments."""
    rng, n = np.random.default_rng(0), envs.num_envs
    envs.reset(seed=1)
    for _ in range(n_calls):
        actions = rng.integers(envs.single_action_space.n, size=n)
        _, _, terminated, truncated, infos = envs.step(actions)
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
        if rng.random() < resets:
            mask = rng.random(n) < 0.5
            envs.reset(options={"reset_mask": mask} if mask.any() else None)
    return infos


@each_mode
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("resets", [0, 0.1])
def test_it_sees_exactly_what_the_sub_environments_do(kind, mode, resets):
    envs = RecordStateValues(kind([lake] * 3, autoreset_mode=mode), 0.9)
    run(envs, 400, mode, resets)
    assert_same(envs.estimate(), replay(envs.unwrapped.get_attr("events"), 0.9).estimate())
    envs.close()


@each_mode
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_it_agrees_with_the_single_wrapper(mode, estimator):
    single = gym_loop.RecordStateValues(lake(), estimator=estimator, stats_key="own")
    envs = RecordStateValues(
        SyncVectorEnv([lambda: single], autoreset_mode=mode), estimator=estimator
    )
    infos = run(envs, 500, mode)
    assert_same(envs.estimate(), single.estimate())
    assert infos["state_value"]["value"] == infos["own"]["value"]


@each_mode
@pytest.mark.parametrize(
    ("space", "show"),
    [
        (spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2)]), lambda s: (s, 1)),
        (
            spaces.Dict([("z", spaces.Discrete(4)), ("a", spaces.MultiBinary(2))]),
            lambda s: {"z": s, "a": np.ones(2, np.int8)},
        ),
        (spaces.Text(2), lambda s: f"s{s}"),
    ],
)
def test_structured_observations(mode, space, show):
    def make():
        return gym.wrappers.TimeLimit(Chain(space, show), next(limits))

    limits = iter([2, 9])
    envs = RecordStateValues(SyncVectorEnv([make] * 2, autoreset_mode=mode), 0.5)
    run(envs, 12, mode)
    result = envs.estimate()
    assert len(result) == 3 and {s: result[show(s)].value for s in range(3)} == CHAIN_VALUES


def test_infos_have_steady_types_and_masks():
    envs = RecordStateValues(SyncVectorEnv([Chain] * 2), 0.5)
    infos = run(envs, 3, AutoresetMode.NEXT_STEP)
    assert infos["state_value"]["value"].tolist() == [0, 0]
    mask = np.array([False, True])
    _, infos = envs.reset(options={"reset_mask": mask})
    stats = infos["state_value"]
    assert (stats["value"][1], stats["count"][1]) == (1.75, 2)
    assert (stats["value"].dtype, stats["count"].dtype.kind) == (float, "i")
    for shown in (infos["_state_value"], stats["_value"], stats["_count"]):
        assert shown.tolist() == [False, True]


def test_dict_info_to_list_goes_on_either_side():
    envs = DictInfoToList(RecordStateValues(SyncVectorEnv([Chain] * 2), 0.5))
    infos = run(envs, 5, AutoresetMode.NEXT_STEP)
    assert infos == [{"state_value": {"value": 1.5, "count": 2}}] * 2
    envs = RecordStateValues(DictInfoToList(SyncVectorEnv([Chain] * 2)), 0.5)
    assert run(envs, 5, AutoresetMode.NEXT_STEP) == infos


def test_vector_environments_in_different_modes_live_side_by_side():
    both = {mode: SyncVectorEnv([Chain], autoreset_mode=mode) for mode in AutoresetMode}
    for mode, inner in both.items():
        run(envs := RecordStateValues(inner, 0.5), 12, mode)
        assert values_of(envs) == CHAIN_VALUES


def test_a_natively_vectorised_environment_with_state_fn():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    run(envs := RecordStateValues(envs, 1, state_fn=lambda _: 0), 300, AutoresetMode.NEXT_STEP)
    result = envs.estimate()
    ended = result.n_episodes
    assert 1200 - ended <= result.n_steps <= 1200 - ended + 4  # A call after each end is a reset.
    assert envs.estimator.estimate()[0].value == pytest.approx(result.n_steps / ended)
    assert result.monte_carlo == (0,)


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_goes_on_by_itself(clone):
    envs = RecordStateValues(SyncVectorEnv([Chain]))
    run(envs, 50, AutoresetMode.NEXT_STEP)
    twin = clone(envs)
    for each in (envs, twin):
        run(each, 50, AutoresetMode.NEXT_STEP)
    assert_same(twin.estimate(), envs.estimate())
