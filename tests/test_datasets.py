import gymnasium as gym
import pytest

from gym_loop import LoopEstimator, RecordStateValues, from_minari
from tests.support import Chain, act_randomly, assert_same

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
