import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse

from gym_loop import LoopEstimator, MarkovRewardProcess, RecordStateValues, exact_values
from testbed.envs import CLIFF, RIGHT, RIVER, TAXI, dense_model, optimal
from tests.support import SURE, Z, assert_covers

RIVER_PROCESS = MarkovRewardProcess.from_env(RIVER, RIGHT)


def test_riverswims_published_figures():
    figures = [
        (RIVER_PROCESS.values(0.9), [0.510, 0.699, 1.021, 1.507, 2.227, 3.292]),
        (RIVER_PROCESS.values(0.99), [18.896, 19.532, 20.402, 21.379, 22.424, 23.528]),
        (RIVER_PROCESS.recurrence_times(), [155.714, 51.905, 17.302, 5.767, 1.922, 4.486]),
        (RIVER_PROCESS.max_hitting_times(), [752.857, 237.143, 68.571, 15.714, 17.531, 22.510]),
    ]
    for found, published in figures:
        assert found.round(3).tolist() == published


def test_hitting_times_satisfy_their_identity():
    y, p = RIVER_PROCESS.hitting_times(), RIVER_PROCESS.transitions.toarray()
    np.testing.assert_allclose(y, p @ (y - np.diag(y.diagonal()) + 1))


def test_a_state_that_may_never_come_takes_infinitely_long():
    process = MarkovRewardProcess([[0, 1, 0], [0, 0.5, 0.5], [0, 0, 0.5]], [0, 0, 0])
    inf = np.inf
    assert process.hitting_times().tolist() == [[inf, 1, 3], [inf, inf, 2], [inf, inf, inf]]


def test_appendix_b1_needs_resets():
    fork = MarkovRewardProcess([[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]], [0, 1, 0])
    truth = 0.9 / (2 * 0.1)
    assert fork.values(0.9)[0] == pytest.approx(truth)
    assert fork.recurrence_times()[0] == np.inf

    one_path, many = LoopEstimator(0.9), LoopEstimator(0.9)
    one_path.update_batch(*fork.sample(5000, 0))
    assert one_path.count(0) == 1
    assert abs(one_path.value(0) - truth) == pytest.approx(truth)
    for seed in range(300):
        many.begin_episode()
        many.update_batch(*fork.sample(3, seed))
    start = many.estimate(confidence=SURE).start
    assert_covers(start, truth)
    assert start.half_width < truth / 2


@pytest.mark.parametrize("k", [3, 4, 10, 40])
def test_appendix_b2_has_a_short_recurrence_and_a_long_hitting_time(k):
    p = np.roll(np.eye(k), 1, axis=1)
    p[0, :2] = 1 - 1 / (k - 1), 1 / (k - 1)
    process = MarkovRewardProcess(p, np.zeros(k))
    assert process.recurrence_times()[0] == pytest.approx(2)
    assert process.max_hitting_times()[0] == pytest.approx(k - 1)


def test_samples_follow_the_transitions_and_restart():
    p = np.array([[0.2, 0.5], [0.6, 0.4]])
    states, rewards, onto, terminated, truncated = MarkovRewardProcess(p, [3, 4], 1).sample(9999, 0)
    assert (rewards == states + 3).all() and not truncated.any()
    assert (states == np.append(1, np.where(terminated, 1, onto)[:-1])).all()
    for s, t in np.ndindex(2, 2):
        hits = ((onto == t) & ~terminated)[states == s]
        assert abs(hits.mean() - p[s, t]) <= Z * np.sqrt(p[s, t] * (1 - p[s, t]) / len(hits))


def test_a_large_sparse_process():
    chain = MarkovRewardProcess(sparse.eye(100_000, k=1), np.ones(100_000))
    np.testing.assert_allclose(chain.values(1), np.arange(100_000, 0, -1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.5, 0.6], [0, 1]], [0, 0]), "row 0 sums to 1.1"),
        (([[-0.1, 1], [0, 1]], [0, 0]), "transitions.*-0.1"),
        (([[1, 0]], [0]), r"square.*\(1, 2\)"),
        (([[1]], [0, 0]), r"rewards.*\(2,\)"),
        (([[1]], [np.nan]), "rewards.*nan"),
        (([[1]], [0], 1), "start.*1"),
        (([[1]], [0], [0.5]), "start.*0.5"),
    ],
)
def test_a_bad_process_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        MarkovRewardProcess(*arguments)


@pytest.mark.parametrize(
    ("env_id", "start"),
    [("FrozenLake-v1", 0.54203), ("FrozenLake8x8-v1", 0.41464), (TAXI, 6.32746)],
)
def test_optimal_start_values(env_id, start):
    assert round(exact_values(optimal(env_id), env_id).start.value, 5) == start


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", TAXI, CLIFF])
def test_exact_values_are_the_dense_solve(env_id):
    p, r = dense_model(env_id)
    truth = np.linalg.solve(np.eye(len(r)) - 0.9 * p.mean(axis=1), r.mean(axis=1))
    found = exact_values("random", env_id, gamma=0.9).to_array(len(r))
    np.testing.assert_allclose(found, truth, atol=1e-9)


def test_exact_values_at_gamma_1():
    lake = exact_values(optimal("FrozenLake-v1"), "FrozenLake-v1", gamma=1)
    assert lake.start.value == pytest.approx(14 / 17)
    assert exact_values([3] * 16, "FrozenLake-v1", gamma=1).start.value == 0  # It never pays.
    stuck = exact_values([3] * 48, CLIFF, gamma=1)
    assert np.isnan(stuck.start.value) and "never cease" in stuck.notes[0]


def test_wrappers_that_change_nothing_are_allowed():
    env = RecordStateValues(gym.wrappers.RecordEpisodeStatistics(gym.make(RIVER)))
    assert exact_values(RIGHT, env) == exact_values(dict.fromkeys(range(6), 1), RIVER)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Blackjack-v1"), "transition table"),
        (lambda: gym.wrappers.TransformReward(gym.make(RIVER), abs), "TransformReward"),
        pytest.param(
            lambda: gym.make(TAXI, fickle_passenger=True),
            "fickle_passenger",
            marks=pytest.mark.skipif(TAXI == "Taxi-v3", reason="it may lack the option"),
        ),
    ],
)
def test_a_table_that_is_missing_or_untrue_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        exact_values("random", make)


def test_a_table_needs_discrete_actions():
    env = gym.make(RIVER).unwrapped
    env.action_space = gym.spaces.MultiBinary(1)
    with pytest.raises(ValueError, match="Discrete actions, got MultiBinary"):
        exact_values("random", env)


def test_a_function_that_acts_at_random_has_no_exact_values():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="array of probabilities"):
        exact_values(lambda _: rng.random() > 0.01, RIVER)


def test_float32_rounding_is_no_termination():
    process = MarkovRewardProcess(np.float32([[0.1, 0.9], [0.3, 0.7]]), [1, 1])
    assert process.recurrence_times() == pytest.approx([4, 4 / 3])
    assert np.isnan(process.values(1)).all()
