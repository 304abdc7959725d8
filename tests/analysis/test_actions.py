import json
import math
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import (
    Interrupted,
    Trajectory,
    check_critic,
    evaluate,
    evaluate_actions,
    exact_values,
)
from gym_loop._cli import main
from testbed import actions as exact
from testbed import zoo
from testbed.envs import LAKE, RIGHT, RIVER, TAXI, Rule, optimal
from tests.support import SURE, Chain, Z, assert_covers, assert_rate_at_most

BEST = optimal(LAKE).argmax(1).tolist()
WRONG = [*BEST[:4], 2, *BEST[5:]]
# From home, "walk" goes to the shop, where "buy" pays 4 and "leave" 1. "stay" pays 1 and ends.
SHOP = Trajectory(
    ["home", "shop", "home", "shop", "home"] * 200,
    [0, 4, 0, 1, 1] * 200,
    ["shop", "end", "shop", "end", "end"] * 200,
    [0, 1, 0, 1, 1] * 200,
    actions=["walk", "buy", "walk", "leave", "stay"] * 200,
)


def test_a_log_of_words_by_hand():
    result = SHOP.action_values(0.5, {"home": "walk", "shop": "leave"})
    assert {pair: result[pair].value for pair in result} == {
        ("home", "stay"): 1,
        ("home", "walk"): 0.5,
        ("shop", "buy"): 4,
        ("shop", "leave"): 1,
    }
    found = [(x.state, x.action, x.better, x.advantage.value, x.gain) for x in result.mistakes]
    assert found == [("shop", "leave", "buy", 3, 1.5), ("home", "walk", "stay", 0.5, 0.5)]
    assert str(result).startswith("2 mistakes") and result.notes == ()
    assert SHOP.action_values(0.5, result.improved).values.start.value == 1
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["mistakes"][0]["gain"] == 1.5
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


@pytest.mark.parametrize(
    ("policy", "value"),
    [
        (None, 2 / 3 * 1.25 + 1 / 3),
        (lambda state: "walk" if state == "home" else "buy", 2),
        ({"home": {"walk": 0.5, "stay": 0.5}, "shop": "buy"}, 1.5),
    ],
)
def test_forms_of_policy_on_a_log(policy, value):
    assert SHOP.action_values(0.5, policy).values.start.value == pytest.approx(value)


def test_the_policy_that_acted_has_the_models_values_and_errors():
    steps = evaluate("random", LAKE, n_steps=20_000, seed=0).trajectory
    ours, model = steps.action_values(0.9).values, steps.estimate(0.9, estimator="model")
    np.testing.assert_allclose(ours.to_array(16), model.to_array(16))
    # Ours divides each pair's squares by n − 1, and the model by n.
    least = steps.action_values(0.9).columns()["count"].min()
    np.testing.assert_allclose(*(x.to_array(16, "stderr") for x in (ours, model)), rtol=1 / least)


def test_what_rests_on_an_action_never_tried_is_unresolved():
    half = SHOP.action_values(0.5, {"home": {"walk": 0.1, "stay": 0.9}, "shop": "steal"})
    assert math.isnan(half.values["shop"].value) and half.notes[0].startswith("5.0% of the start")
    assert half.values.start.half_width > 0.05 * 3
    assert math.isnan(SHOP.action_values(0.5, lambda _: "buy").values.start.value)


def test_one_step_that_stayed_put_is_no_trap():
    columns = [0] * 99 + [1] * 31, [1] * 130, [1] * 130, [1] * 98 + [0, 0] + [1] * 30
    result = Trajectory(*columns, actions=[0] * 100 + [1] * 30).action_values(1, [0, 0])
    assert_covers(result.values[0], 1.02)
    assert "unsupported" in result.notes[0] and "trap" not in str(result)


@pytest.mark.parametrize("explore", [0.2, 1])
@pytest.mark.parametrize("env_id", [LAKE, RIVER, exact.RANDOM_MDP])
def test_intervals_cover(env_id, explore):
    rngs = map(np.random.default_rng, range(25))
    runs = np.array([exact.coverage_run(env_id, explore, 30_000, rng) for rng in rngs])
    assert_rate_at_most(runs[:, 1].sum(), 25, 0.07)
    for i in (2, 4):
        missed = runs[:, i + 1] / runs[:, i].clip(1)
        assert missed.mean() <= 0.07 + Z * missed.std() / 5


def test_the_standard_errors_are_the_spread_over_runs():
    rngs, policy = map(np.random.default_rng, range(200)), [0] * 30
    runs = [
        exact.sample(exact.RANDOM_MDP, policy, 0.6, 4000, x).action_values(0.9, policy)
        for x in rngs
    ]
    for read in (lambda x: x.values.start, lambda x: x[0, 1], lambda x: x.advantage(0, 1)):
        values, stderrs = np.transpose([(e.value, e.stderr) for e in map(read, runs)])
        assert abs(values.std() / np.sqrt(np.mean(stderrs**2)) - 1) <= Z / math.sqrt(2 * 200)


def test_a_large_systems_errors_are_near_the_exact_ones(monkeypatch):
    steps = exact.sample(LAKE, BEST, 0.5, 20_000, np.random.default_rng(0))
    small = steps.action_values(0.99, WRONG).columns()
    monkeypatch.setattr("gym_loop._solve.equations.EXACT_ERRORS_UP_TO", 0)
    large = steps.action_values(0.99, WRONG).columns()
    for name in ("stderr", "advantage_stderr"):  # 100 probes are off by 7%, and 13% is added.
        np.testing.assert_allclose(large[name], 1.13 * small[name], rtol=Z * 0.071)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_jobs": 2}, {"env": lambda: gym.make_vec(LAKE, 8), "policy": WRONG.__getitem__}],
)
def test_a_planted_mistake_is_found_and_mended(options):
    options = {"policy": WRONG, "env": LAKE, "n_steps": 70_000, "confidence": SURE} | options
    result = evaluate_actions(**options, seed=0)
    start, v, q, _ = exact.truth(LAKE, WRONG)
    mistake = result.mistakes[0]
    assert (mistake.state, mistake.action, mistake.better) == (4, 2, BEST[4])
    assert_covers(mistake.advantage, q[4, BEST[4]] - v[4])
    assert_covers(result.values.start, start)
    assert exact_values(result.improved, LAKE).start.value > start + 0.3
    assert evaluate(result.improved, LAKE, n_steps=5000, seed=0).start.low > start


def test_the_gain_is_exact_in_the_model():
    steps = exact.sample(LAKE, WRONG, 0.5, 50_000, np.random.default_rng(0))
    result = steps.action_values(0.99, WRONG)
    assert result.mistakes
    for one in result.mistakes:
        mended = steps.action_values(0.99, dict(enumerate(WRONG)) | {one.state: one.better})
        assert one.gain == pytest.approx(mended.values.start.value - result.values.start.value)


def test_the_best_policy_is_seldom_accused():
    rngs = map(np.random.default_rng, range(30))
    results = [exact.sample(LAKE, BEST, 0.2, 20_000, rng).action_values(0.99, BEST) for rng in rngs]
    assert_rate_at_most(sum(bool(x.mistakes) for x in results), 30, 0.05)
    assert "an advantage of up to" in " ".join(
        str(next(x for x in results if not x.mistakes)).split()
    )


def test_a_random_policy_is_valued_as_itself():
    policy = [[0.3, 0.7]] * 6
    result = evaluate_actions(policy, RIVER, explore=0.5, gamma=0.9, confidence=SURE, seed=0)
    for state, truth in exact_values(policy, RIVER, gamma=0.9).items():
        assert_covers(result.values[state], truth.value)


@pytest.mark.parametrize("env", [TAXI, lambda: gym.make_vec(TAXI, 2)])
def test_it_explores_only_allowed_actions(env):
    result, taxi = evaluate_actions(optimal(TAXI), env, explore=1, n_steps=3000), gym.make(TAXI)
    assert all(taxi.unwrapped.action_mask(state)[action] for state, action in result)
    assert len(result) > 100


def test_actions_of_several_parts_under_a_mask():
    class Paying(Chain):
        action_masks = staticmethod(lambda: np.array([1, 1, 1, 0, 1], bool))

        def step(self, action):
            self.reward = float(sum(action))
            return super().step(0)

    (env := Paying()).action_space = gym.spaces.MultiDiscrete([2, 3])
    result = evaluate_actions(lambda _: np.array([0, 0]), env, gamma=0.5, n_steps=9000, seed=0)
    assert {action for _, action in result} == {(0, 0), (0, 2), (1, 0), (1, 2)}
    assert evaluate(result.improved, env, n_steps=3).episode_return.value == 9


def test_the_markov_check_is_given_the_action():
    halves = [
        exact.sample(LAKE, BEST, x, 10_000, np.random.default_rng(0)).columns() for x in (1, 0)
    ]
    halves[0]["truncated"][-1] = True
    *columns, actions = (np.concatenate([half[name] for half in halves]) for name in halves[0])
    changed = Trajectory(*columns, actions=actions)
    assert not changed.check_markov().passed and "Markov" not in str(
        changed.action_values(0.99).notes
    )
    hidden = zoo.hidden_coin(np.random.default_rng(0)).columns().values()
    assert "Markov" in Trajectory(*hidden, actions=[0] * 20_000).action_values(0.9).notes[-1]


def test_ctrl_c_keeps_the_result_so_far(capsys):
    calls = iter(range(10**6))

    def impatient(state):
        return signal.raise_signal(signal.SIGINT) if next(calls) == 1234 else 1

    with pytest.raises(Interrupted) as stop:
        evaluate_actions(impatient, RIVER, progress_bar=True)
    assert stop.value.result.values.n_steps == 1234 and "1000/100000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate_actions("random", "Pendulum-v1", state_fn=len), "discrete actions.*Box"),
        (lambda: evaluate_actions("random", "CartPole-v1"), "state_fn"),
        (lambda: evaluate_actions(RIGHT, RIVER, explore=20), "explore.*20"),
        (lambda: Trajectory([0], [1], [1]).action_values(0.9), "actions="),
        (lambda: Trajectory([0], [1], [1], actions=[0.37]).action_values(0.9), "0.37"),
        (lambda: SHOP.action_values(0.9, {"home": "walk"}), "the state 'shop'"),
        (lambda: SHOP.action_values(0.9, [0, 1]), "the state 'home'"),
        (lambda: SHOP.action_values(0.9, lambda s: int(s)), "the state 'home'.*literal"),
        (lambda: SHOP.action_values(0.9, lambda _: "Buy"), "'Buy'.*'walk', 'buy'"),
        (lambda: check_critic({"x": 1}, SHOP.estimate(0.5)), "none of the result's states"),
    ],
)
def test_what_cannot_be_done_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


Q = {"home": {"walk": 2, "stay": 1}, "shop": {"buy": 4, "leave": 3}}


@pytest.mark.parametrize("table", [Q, {(s, a): q for s in Q for a, q in Q[s].items()}])
def test_a_table_of_q_values_is_checked_by_action(table):
    result = SHOP.action_values(0.5, {"home": "walk", "shop": "buy"})
    check = check_critic(table, result)
    assert (check.worst, check.errors[check.worst], check.bias) == (("shop", "leave"), 2, 0.4)
    assert check_critic(table, result.values).errors == {"home": 0, "shop": 0}


def test_arrays_of_values_and_q_values():
    _, v, q, _ = exact.truth(LAKE, BEST)
    for table in (v, q, q.tolist(), dict(enumerate(q))):
        assert check_critic(table, exact_values(BEST, LAKE)).rmse < 1e-9
    assert "no finite value for 12" in check_critic(v[:4], exact_values(BEST, LAKE)).notes[0]


def test_an_array_has_an_axis_for_each_part_of_a_state():
    run = Trajectory([(0, 1)] * 2, [1, 3], [None] * 2, [1, 1], actions=[0, 1])
    check = check_critic(np.arange(8).reshape(2, 2, 2), run.action_values(1))
    assert check.errors == {((0, 1), 0): 1, ((0, 1), 1): 0}


def test_the_command_line(tmp_path, capsys):
    np.save(path := tmp_path / "wrong.npy", WRONG)
    assert main(f"mistakes {LAKE} --policy {path} --n-steps 2e4 --seed 0 --json".split()) == 0
    expected = evaluate_actions(WRONG, LAKE, n_steps=20_000, seed=0)
    assert json.loads(capsys.readouterr().out) == expected.to_dict()


@pytest.mark.parametrize("space", [gym.spaces.Discrete(2), gym.spaces.MultiDiscrete([2])])
def test_a_correction_gives_way_to_a_mask_that_forbids_it(space):
    env = Rule(lambda state, action, rng: (0, action + rng.normal(0, 0.1), True), 1, 2)
    env = gym.wrappers.TransformAction(env, np.sum, space)
    first = np.zeros(space.shape, dtype=int)
    improved = evaluate_actions(lambda _: first, env, n_steps=1000, seed=0).improved
    masks = np.array([[True, True], [True, False]])
    assert [improved.predict(0, action_masks=mask)[0] for mask in masks] == [1, 0]
    assert improved.predict(np.zeros(2, int), action_masks=masks)[0].ravel().tolist() == [1, 0]


def test_too_few_steps_are_not_taken_for_no_mistakes():
    """Each of 300 starts has one winning action of nine, which the policy never takes."""

    def game():
        def rule(state, action, rng):
            if state == 0:
                return int(rng.integers(1, 301)), 0.0, False
            return 0, float(action == 1 + state % 8), True

        env = Rule(rule, 301)
        env.action_space = gym.spaces.Discrete(9)
        return env

    few, more = (str(evaluate_actions([0] * 301, game, n_steps=n, seed=0)) for n in (400, 2000))
    assert few.startswith("Too few steps to tell") and "No mistakes found" not in few
    assert "mistakes, by what" in more and "Too few steps to tell" in more
    text = str(evaluate_actions(optimal(LAKE), LAKE, seed=0))
    assert text.startswith("No mistakes found")


def test_states_that_only_exploring_reaches_are_not_counted_as_the_policys():
    """The policy stays among three states. Any other action leads into 1,500 more."""

    def rule(state, action, rng):
        is_inside = state < 3 and action == 0
        after = rng.integers(3) if is_inside else rng.integers(3, 1503)
        return int(after), rng.normal(), rng.random() < 0.1

    result = evaluate_actions([0] * 1503, Rule(rule, 1503), explore=0.01, n_steps=60_000, seed=0)
    assert len(result.values) > 1000 and "of the 3 states that the policy reaches" in str(result)
