import gymnasium as gym
import numpy as np
import pytest

from gym_loop import LoopEstimator, RecordStateValues, from_minari, read_log, read_minari
from tests.support import CHAIN_VALUES, Chain, act_randomly, assert_same, values_of

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def dict_chain():
    space = gym.spaces.Dict(z=gym.spaces.Discrete(4), a=gym.spaces.Tuple([gym.spaces.Discrete(2)]))
    return Chain(space, lambda s: {"z": s, "a": (1,)})


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("FrozenLake-v1", desc=["SFH", "FFG"], max_episode_steps=5),
        lambda: gym.make("Blackjack-v1"),
        dict_chain,
    ],
)
def test_a_dataset_gives_what_watching_live_did(make):
    live = RecordStateValues(make(), 0.9)
    collector = act_randomly(minari.DataCollector(live), 100)
    dataset = collector.create_dataset("local/walk-v0")
    live.reset()  # Minari marks the unfinished episode as truncated.
    for source in (dataset, "local/walk-v0"):
        assert_same(from_minari(source, 0.9).estimate(), live.estimate())
    instance = LoopEstimator(0.9)
    assert from_minari(dataset, 0.9, estimator=instance) is instance


def test_minari_can_record_our_infos():
    env = minari.DataCollector(RecordStateValues(Chain(), 0.5), record_infos=True)
    episode = act_randomly(env, 6).create_dataset("local/chain-v0")[1]
    assert episode.infos["state_value"]["value"].tolist() == [1.75, 1.5, 1, 0]


def test_continuous_observations_need_state_fn():
    collector = act_randomly(minari.DataCollector(gym.make("CartPole-v1")), 60)
    dataset = collector.create_dataset("local/pole-v0")
    with pytest.raises(ValueError, match="state_fn"):
        from_minari(dataset, 0.9)
    assert list(from_minari(dataset, 0.9, state_fn=lambda x: x[2] > 0).estimate()) == [0, 1]


def test_what_is_no_dataset_is_named():
    with pytest.raises(FileNotFoundError, match="local/none-v0"):
        from_minari("local/none-v0", 0.9)
    with pytest.raises(TypeError, match=r"dataset_or_id.*42"):
        from_minari(42, 0.9)


def test_a_dataset_becomes_a_trajectory_with_its_actions():
    live = RecordStateValues(gym.make("Blackjack-v1"), keep_steps=999)
    dataset = act_randomly(minari.DataCollector(live), 100).create_dataset("local/cards-v0")
    for run in (read_minari(dataset), read_log(dataset)):
        for name in ("state", "reward", "next_state", "terminated", "action"):
            assert run.columns()[name].tolist() == live.trajectory.columns()[name].tolist()


def written(episodes, space):
    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(2)}
    return minari.create_dataset_from_buffers("local/made-v0", buffers, **spaces)


def episode(observations, n, terminated):
    flags = [False] * (n - 1)
    ends = {"terminations": [*flags, terminated], "truncations": [*flags, not terminated]}
    return {"observations": observations, "actions": [0] * n, "rewards": [1.0] * n, **ends}


def test_episodes_that_lack_their_last_observation():
    episodes = [episode([0, 1, 2], 3, True), episode([0, 1], 2, False)]
    dataset = written(episodes, gym.spaces.Discrete(4))
    assert values_of(from_minari(dataset, 0.5)) == CHAIN_VALUES
    assert read_minari(dataset).columns()["next_state"].tolist() == [1, 2, None, 1, None]


def test_images_stored_as_jpeg_earn_a_warning():
    space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    dataset = written([episode(np.zeros((2, 32, 32, 3), np.uint8), 1, True)], space)
    with pytest.warns(UserWarning, match="JPEG"):
        assert len(read_minari(dataset)) == 1
