import gymnasium as gym
import joblib
import numpy as np
import pytest

from gym_loop import LoopEstimator, evaluate
from testbed.envs import RIGHT, RIVER, Bandit
from tests.support import SURE, assert_covers, assert_same


def run(policy=RIGHT, env=RIVER, **options):
    return evaluate(policy, env, **{"n_steps": 20_001, "n_jobs": 2, "seed": 0} | options)


@pytest.mark.parametrize("estimator", ["loop", "model"])
def test_workers_are_merged_and_repeatable(estimator):
    env = gym.make(RIVER, max_episode_steps=20)
    result = run(env=env, estimator=estimator, confidence=SURE)
    assert result.n_steps == 20_001 and result.episode_length.count == 1000
    assert_covers(result.start, 18.89588)
    assert_same(result, run(env=env, estimator=estimator, confidence=SURE))
    assert result.start != run(env=env, estimator=estimator, confidence=SURE, seed=1).start


class Dice(Bandit):
    """Shows the action, a draw from Gymnasium's generator, and one from its own."""

    def __init__(self):
        super().__init__([0])
        self.action_space = gym.spaces.Discrete(10**9)
        self.own, self.secret = np.random.default_rng(0), 0

    def step(self, action):
        reward, self.secret = action == self.secret, int(self.own.integers(10**9))
        return (action, int(self.np_random.integers(10**9)), self.secret), reward, False, False, {}


def test_workers_do_not_repeat_each_other():
    rng = np.random.default_rng(0)
    result = run(lambda _: rng.integers(10**9), Dice(), n_steps=40)
    assert [len({state[part] for state in result if state != 0}) for part in range(3)] == [38] * 3


def test_workers_that_repeat_each_other_anyway_are_refused():
    class Stubborn(gym.Wrapper):
        def reset(self, **options):
            return self.env.reset(seed=0)

    with pytest.raises(ValueError, match="its own seed"):
        run(env=Stubborn(gym.make(RIVER)))
    assert run().notes == ()


def test_a_policy_may_look_into_its_env():
    env = Dice()
    assert "rewards seen from 1 to 1" in str(run(lambda _: env.secret, env, n_steps=40, gamma=0))


def test_precision_and_the_progress_bar(capsys):
    result = run(n_steps=500_000, precision=1.3, progress_bar=True)
    assert result.converged and result.n_steps < 100_000 and result.start.half_width <= 1.3
    assert f"{result.n_steps}/500000" in capsys.readouterr().err


def test_a_workers_error_comes_with_its_cause():
    def broken_policy(state):
        raise KeyError("no such weight")

    with pytest.raises(KeyError, match="no such weight") as caught:
        run(broken_policy)
    assert "broken_policy" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("estimator", "message"), [(LoopEstimator(0.9), "not an instance"), ("td", "cannot merge")]
)
def test_what_cannot_be_merged_is_refused(estimator, message):
    with pytest.raises(ValueError, match=f"n_jobs=2.*{message}"):
        run(estimator=estimator)


def test_an_env_that_only_this_process_has_registered():
    gym.register("LocalBandit-v0", Bandit, kwargs={"rates": [1.0]})
    assert run([0], "LocalBandit-v0", n_steps=10).start.value == 1


def test_threads_give_the_same_result():
    def policy(state):
        return np.random.random() < 0.9

    with joblib.parallel_config(backend="threading"):
        result = run(policy)
    assert_same(result, run(policy))


def test_a_dask_cluster_gives_the_same_result():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    cluster = distributed.LocalCluster(**options, dashboard_address="127.0.0.1:0")
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config(backend="dask"):
        result = run()
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(tasks.values()) > 0
    assert_same(result, run())
