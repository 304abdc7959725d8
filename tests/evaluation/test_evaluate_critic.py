import json
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformObservation

from gym_loop import Interrupted, check_critic, evaluate, evaluate_critic, exact_values
from testbed.critics import Linear, OneHot, Visits
from testbed.envs import LAKE, RIGHT, RIVER, Rule, optimal
from tests.support import SURE, Chain, Frugal, assert_covers, assert_rate_at_most, codes

GAMMA = 0.9
CRITICS = {
    "exact": lambda v, x: v,
    "shifted": lambda v, x: v + 3,
    "scaled": lambda v, x: v / 2,
    "constant": lambda v, x: 0 * v,
    "hidden": lambda v, x: v + 3 * np.tanh(x[:, 0]),
}


def on_linear(kind, limit, system=None, **options):
    """The result, and the true bias, start bias and bias by bin of the same steps."""
    system = system or Linear(GAMMA, rate=0.5, start=(2, 1))
    env = Visits(TimeLimit(system, limit))

    def critic(x):
        return CRITICS[kind](system.values(x), x)

    options = {"gamma": system.gamma, "n_steps": 5000, "seed": 0, "confidence": SURE} | options
    found = evaluate_critic(system.policy, env, critic=critic, **options)
    return found, *env.truth(critic, system.values, found.columns()["count"])


def assert_all_cover(found, bias, start, by_bin):
    assert_covers(found.bias, bias)
    assert_covers(found.start_bias, start)
    bins = found.columns()
    truth = bins["predicted"] - by_bin
    assert ((bins["low"] <= truth) & (truth <= bins["high"])).all()


@pytest.mark.parametrize("limit", [10, 50])
@pytest.mark.parametrize("kind", CRITICS)
def test_a_linear_system(kind, limit):
    found, *truth = on_linear(kind, limit)
    assert_all_cover(found, *truth)
    assert found.bias.half_width < 3 / 2  # So no interval holds both 0 and the shift of 3.
    assert codes(found) == (["rests_on_cuts"] if limit == 10 else [])
    assert not any(note.doubts for note in found.notes)


@pytest.mark.parametrize("limit", [10, 50, 10**6])
def test_coverage(limit):
    runs = [on_linear("scaled", limit, n_steps=1000, confidence=0.95, seed=x) for x in range(40)]
    misses = sum(not found.bias.low <= bias <= found.bias.high for found, bias, *_ in runs)
    assert_rate_at_most(misses, len(runs), 0.05)


@pytest.mark.parametrize("kind", ["exact", "shifted", "scaled"])
@pytest.mark.parametrize(("env_id", "gamma"), [(LAKE, 0.95), (LAKE, 1), (RIVER, 0.95)])
def test_a_table_shown_as_floats(env_id, gamma, kind):
    actions = optimal(LAKE).argmax(1).tolist() if env_id == LAKE else RIGHT
    table = np.nan_to_num(exact_values(actions, env_id, gamma=gamma).to_array(len(actions)))
    env = Visits(OneHot(gym.make(env_id, max_episode_steps=40)))

    def critic(x):
        return CRITICS[kind](x @ table, x)

    options = {"gamma": gamma, "n_steps": 8000, "confidence": SURE, "seed": 0}
    found = evaluate_critic(lambda x: actions[x.argmax()], env, critic=critic, **options)
    assert_all_cover(found, *env.truth(critic, lambda x: x @ table, found.columns()["count"]))


def chain_critic(states):
    """Too high by 1, 2 and 3 at gamma 0.5. It knows nothing of the terminal state."""
    return np.array([2.75, 3.5, 4])[np.ravel(states)]


@pytest.mark.parametrize("mode", [None, "copies", *AutoresetMode])
@pytest.mark.parametrize("kind", [Chain, Frugal])
def test_every_driver_gives_the_exact_errors_of_a_chain(kind, mode):
    env, n_envs = (kind, 2) if mode == "copies" else (kind(), 1)
    if isinstance(mode, AutoresetMode):
        env = SyncVectorEnv([kind] * 2, autoreset_mode=mode, copy=False)
    found = evaluate_critic(
        "random", env, critic=chain_critic, gamma=0.5, n_steps=120, n_envs=n_envs
    )
    assert (found.bias.value, found.start_bias.value) == pytest.approx((2, 1))
    bins = found.columns()
    assert bins["predicted"] == pytest.approx([2.75, 3.5, 4])
    assert bins["measured"] == pytest.approx([1.75, 1.5, 1])
    assert bins["count"].tolist() == [40] * 3 and (found.n_steps, found.n_episodes) == (120, 40)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_cut_goes_on_from_the_last_observation(mode):
    """Without noise, an exact critic's TD errors are all 0, unless a wrong observation is read."""
    system = Linear(GAMMA, noise=0)

    def env():
        return TimeLimit(Linear(GAMMA, noise=0), 3)

    envs = SyncVectorEnv([env] * 3, autoreset_mode=mode) if mode else env()
    found = evaluate_critic(system.policy, envs, critic=system.values, gamma=GAMMA, n_steps=303)
    assert found.n_steps == 303 and abs(found.bias.value) < 1e-9


def test_few_episodes_and_none_that_end():
    found, bias, *_ = on_linear("shifted", 10**6)
    assert_covers(found.bias, bias)
    assert np.isnan(found.start_bias.low)
    assert [(note.code, note.doubts) for note in found.notes] == [("few_episodes", ())]
    for n_steps in (1, 2, 150):
        found, *_ = on_linear("shifted", 50, n_steps=n_steps)
        assert "few_episodes" in codes(found)
    empty = evaluate_critic("random", Chain(), critic=chain_critic, n_steps=0)
    assert codes(empty) == ["no_steps"] and "nan" in str(empty)


@pytest.mark.parametrize("n_episodes", [2, 4, 9])
def test_few_episodes_give_intervals_that_hold(n_episodes):
    options = {"n_steps": 50 * n_episodes, "confidence": 0.95}
    runs = [on_linear("scaled", 50, seed=seed, **options) for seed in range(60)]
    misses = sum(not found.bias.low <= bias <= found.bias.high for found, bias, *_ in runs)
    assert_rate_at_most(misses, len(runs), 0.05)


@pytest.mark.parametrize(
    ("limit", "system", "words"),
    [
        (10, Linear(GAMMA, rate=0.9, noise=0.1, start=(5, 0.1)), "still changing"),
        (1, Linear(GAMMA, rate=0.5, start=(0, 2)), "too short"),
        (20, Linear(0.95, rate=0.99, start=(0, 3)), "too slowly"),
    ],
)
def test_cuts_that_cannot_be_bridged_are_bounded(limit, system, words):
    """The state is still on its way, which a constant critic does not show."""
    found, *truth = on_linear("constant", limit, system, confidence=0.95)
    (note,) = found.notes
    assert note.code == "rests_on_cuts" and words in note and not note.doubts
    assert_all_cover(found, *truth)
    assert np.isfinite(found.bias.half_width)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_heavy_tail_leaves_its_side_open(sign):
    """Its mean is 1/(1.1 - 1) = 10, of which a run sees about half."""
    env = Rule(lambda state, action, rng: (0, sign * rng.pareto(1.1), True))
    found = evaluate_critic("random", env, critic=lambda x: 0 * x, n_steps=2000, seed=0)
    assert codes(found) == ["heavy_tails"] and not found.notes[0].doubts
    assert np.isinf([found.bias.low, found.bias.high]).tolist() == [sign > 0, sign < 0]
    assert_covers(found.bias, -sign * 10)
    assert "inf" in str(found) and json.dumps(found.to_dict(), allow_nan=False)


def test_a_policy_with_memory_has_a_bias():
    class Counting:
        def predict(self, observation, state):
            return 0, (state or 0) + 1

    found = evaluate_critic(Counting(), Chain(), critic=chain_critic, gamma=0.5, n_steps=60)
    assert found.bias.value == pytest.approx(2) and not found.notes


def test_gamma_1_without_terminations():
    found = evaluate_critic(RIGHT, RIVER, critic=lambda x: x, gamma=1, n_steps=500, seed=0)
    assert np.isnan(found.bias.value) and codes(found) == ["no_termination"]


def test_a_reward_that_was_never_seen_gives_no_interval():
    env = Rule(lambda state, action, rng: (0, 0, rng.random() < 0.2))
    found = evaluate_critic("random", env, critic=lambda x: 0 * x, n_steps=500, seed=0)
    assert np.isnan(found.bias.low) and codes(found) == ["constant_rewards"]


def test_images_are_asked_about_in_batches_and_not_kept():
    space, sizes = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), []
    env = Rule(
        lambda _, __, rng: (rng.integers(256, size=space.shape, dtype=np.uint8), 1, 0), space
    )
    env.first = lambda rng: space.low

    def critic(images):
        sizes.append(len(images))
        return images[:, 0, 0, 0]

    tracemalloc.start()
    evaluate_critic("random", env, critic=critic, n_steps=3000, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == 3001 and len(sizes) < 30 and peak < 3000 * space.low.size / 4


def test_dicts_tuples_and_a_policy_that_goes_by_state():
    space = gym.spaces.Dict(at=gym.spaces.Discrete(4))
    env = TransformObservation(Chain(), lambda x: {"at": x}, space)
    found = evaluate_critic(
        "random", env, critic=lambda x: chain_critic(x["at"]), gamma=0.5, n_steps=9
    )
    assert found.bias.value == pytest.approx(2)
    result = evaluate("random", env, gamma=0.5, n_steps=9)
    assert check_critic(lambda x: chain_critic(x["at"]), result).bias == pytest.approx(2)
    found = evaluate_critic({0: 0, 1: 1, 2: 0}, Chain(), critic=chain_critic, gamma=0.5, n_steps=9)
    assert found.bias.value == pytest.approx(2)
    found = evaluate_critic("random", "Blackjack-v1", critic=lambda x: x[:, 2], n_steps=200, seed=0)
    assert found.columns()["predicted"].tolist() == [0, 1]


def test_a_function_is_not_held_against_rewards_in_other_units():
    env = gym.wrappers.NormalizeReward(Chain())
    with pytest.raises(ValueError, match="leave NormalizeReward out"):
        evaluate_critic("random", env, critic=chain_critic, n_steps=9)


def test_ctrl_c_keeps_the_result():
    def rule(state, action, rng):
        if state == 100:
            raise KeyboardInterrupt
        return state + 1, 1, False

    with pytest.raises(Interrupted) as caught:
        evaluate_critic("random", Rule(rule, 200), critic=lambda x: 0 * x + 5, gamma=0.5)
    found = caught.value.result
    assert found.bias.value == pytest.approx(3) and codes(found)[0] == "interrupted"


@pytest.mark.parametrize(
    ("critic", "message"),
    [
        (None, "pass critic"),
        ([1, 2], r"function of a batch.*\[1, 2\]"),
        (lambda x: 1.0, "each of its 16 observations"),
        (lambda x: np.zeros((len(x), 2)), r"\(16, 2\).*Q-values"),
        (lambda x: x * np.nan, "finite, got nan"),
    ],
)
def test_bad_critics(critic, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate_critic("random", Chain(), critic=critic)


def test_it_is_repeatable_prints_and_plots():
    found, again = (on_linear("scaled", 50, n_steps=1000)[0] for _ in range(2))
    assert json.dumps(found.to_dict(), allow_nan=False) == json.dumps(again.to_dict())
    assert (
        str(found).splitlines()[4].split() == list(found.columns()) == [*found.to_dict()["bins"][0]]
    )
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from gym_loop.plotting import plot_calibration

    points = plot_calibration(found, ax=figure.subplots()).lines[0]
    assert points.get_xdata() == pytest.approx(found.columns()["predicted"])
    assert points.get_ydata() == pytest.approx(found.columns()["measured"])


def test_check_critic_takes_a_function():
    result = evaluate([0] * 4, Chain(), gamma=0.5, n_steps=9)
    assert check_critic(chain_critic, result).errors == pytest.approx({0: 1, 1: 2, 2: 3})
    q = check_critic(lambda x: np.outer(chain_critic(x), [1, 0]), result)
    assert q.errors == pytest.approx({0: 1, 1: 2, 2: 3}) and not q.notes
    for refused in (
        evaluate("random", "CartPole-v1", n_steps=9),
        evaluate("random", Chain(), n_steps=9, state_fn=int),
    ):
        with pytest.raises(ValueError, match="evaluate_critic"):
            check_critic(chain_critic, refused)


def test_a_greedy_table_against_an_exploring_run():
    table, result = [[1, 0]] * 4, evaluate([0, 0, 1, 0], Chain(), n_steps=9)
    assert "33% of the run's actions were not greedy" in check_critic(table, result).notes[0]
    assert "If the run explored" in check_critic(table, result.estimator.estimate()).notes[0]
    assert not check_critic([[1, 1]] * 4, result).notes
