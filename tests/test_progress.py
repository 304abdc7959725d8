"""The callback's figures in a hand-written loop, and a stop by the return's precision."""

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import Progress, RecordStateValues, evaluate, exact_values, vector
from gym_loop.plotting import plot_history
from testbed.envs import LAKE, Rule, optimal
from tests.support import Z


def explore(env, policy, n_steps, rng):
    state, _ = env.reset(seed=int(rng.integers(2**31)))
    for _ in range(n_steps):
        action = int(rng.integers(4) if rng.random() < 0.2 else policy[state])
        state, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            state, _ = env.reset()


def test_a_look_rests_on_all_steps_however_few_are_kept(tmp_path):
    best, rng = optimal(LAKE).argmax(1), np.random.default_rng(0)
    env = RecordStateValues(gym.make(LAKE), keep_steps=100)
    progress = Progress(gym.wrappers.RecordEpisodeStatistics(env), reward_threshold=0.4)
    for _ in range(2):
        explore(env, best, 20_000, rng)
        found = progress.look(best).episode_return
    assert abs(found.value - exact_values(best, LAKE).episode_return) <= Z * found.stderr < 0.2
    assert progress.reached
    progress.look([3] * 16)
    assert not progress.reached

    progress.save(tmp_path / "new")
    ax = plot_history(tmp_path / "new", metric="episode_return")
    assert ax.lines[0].get_xdata().tolist() == [20_000, 40_000, 40_000]
    assert ax.lines[0].get_ydata()[1] == found.value
    with pytest.raises(ValueError, match="no estimates of 'success_rate'"):
        plot_history(tmp_path / "new", metric="success_rate")


def test_it_takes_a_vector_wrapper_and_the_steps_that_it_has_kept():
    envs = vector.RecordStateValues(gym.make_vec(LAKE, 2, is_slippery=False, desc=["SG"]))
    envs.reset(seed=0)
    for _ in range(20):
        envs.step(np.array([2, 2]))
    assert Progress(envs).look([2, 2]).episode_return.value == 1


def test_it_says_what_is_missing():
    with pytest.raises(ValueError, match="keeps no steps"):
        Progress(RecordStateValues(gym.make(LAKE), keep_steps=0))
    with pytest.raises(TypeError, match="RecordStateValues"):
        Progress(gym.make(LAKE))
    first = Progress(env := RecordStateValues(gym.make(LAKE)))
    assert Progress(env).look([0] * 16).notes[0].code == "no_steps"
    with pytest.raises(RuntimeError, match="taken over"):
        first.look([0] * 16)


def test_evaluate_stops_by_the_precision_of_the_return():
    options = {"precision": 0.05, "min_steps": 1000, "seed": 0}
    by_value = evaluate(optimal(LAKE).argmax(1), LAKE, gamma=0.5, **options)
    found = evaluate(
        optimal(LAKE).argmax(1), LAKE, gamma=0.5, precision_of="episode_return", **options
    )
    assert found.converged and 0.04 < found.episode_return.half_width <= 0.05
    assert by_value.n_steps != found.n_steps < 100_000
    with pytest.raises(ValueError, match=r"precision_of.*'reward'"):
        evaluate("random", LAKE, precision_of="reward")


def test_a_stop_by_the_return_waits_for_states_that_are_seldom_seen():
    def rule(state, action, rng):
        return int(rng.choice(3, p=[0.5, 0.499, 0.001])), rng.random(), rng.random() < 0.1

    options = {"precision": 5, "min_steps": 8000, "seed": 0}
    by_return = evaluate("random", Rule(rule), precision_of="episode_return", **options)
    assert by_return.n_steps == evaluate("random", Rule(rule), **options).n_steps > 8000


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: gym.wrappers.StickyAction(env, 0.5),
        lambda env: gym.wrappers.RecordEpisodeStatistics(gym.wrappers.ClipReward(env, 0, 0.5)),
    ],
)
def test_a_wrapper_outside_that_may_change_the_task_is_refused(wrap):
    with pytest.raises(ValueError, match=r"RecordStateValues outside (StickyAction|ClipReward)"):
        Progress(wrap(RecordStateValues(gym.make(LAKE))))
    assert not Progress(RecordStateValues(wrap(gym.make(LAKE)))).reached


def test_a_return_that_rests_on_untried_actions_is_withheld():
    env = RecordStateValues(Rule(lambda s, a, rng: (1, 1, s or rng.random() > 0.2), 2, 2))
    progress = Progress(env, reward_threshold=0)
    env.reset(seed=0)
    for _ in range(1000):
        if env.step(0)[2]:
            env.reset()
    found = progress.look([0, 1])
    assert np.isnan(found.episode_return.value) and "never tried" in found.notes[0]
    assert not progress.reached and progress.look([0, 0]).episode_return.low > 1
    assert progress.reached


def test_save_overwrites_no_history_but_its_own(tmp_path):
    def run(n_steps):
        progress = Progress(env := RecordStateValues(gym.make(LAKE)))
        for _ in range(2):
            explore(env, [0] * 16, n_steps, np.random.default_rng(0))
            progress.look([0] * 16)
            progress.save(tmp_path)

    run(10)
    with pytest.warns(UserWarning, match="history of another run") as caught:
        run(20)
    assert np.load(tmp_path / "previous" / "training.npz")["timesteps"].tolist() == [10, 20]
    assert np.load(tmp_path / "training.npz")["timesteps"].tolist() == [20, 40] and len(caught) == 1
