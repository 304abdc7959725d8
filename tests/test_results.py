import dataclasses
import json
import math
import pickle
import re
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import gym_loop
from gym_loop import Estimate, LoopEstimator, evaluate
from gym_loop._intervals.results import Estimates
from gym_loop._steps.states import short_name
from testbed.envs import RIGHT, RIVER


@pytest.fixture(scope="module")
def result():
    return evaluate(RIGHT, RIVER, n_steps=5000, seed=0)


def one_step_episodes(states):
    estimator = LoopEstimator(0.9)
    estimator.update_batch(states, np.arange(len(states)), states, [True] * len(states))
    return estimator.estimate()


def test_an_estimate_is_a_frozen_number():
    estimate = Estimate(1.5, 0.1, 1.3, 1.7, 10)
    assert (float(estimate), f"{estimate:.2f}", f"{estimate}") == (1.5, "1.50", "1.50 [1.30, 1.70]")
    assert f"{estimate:>18}" == " 1.50 [1.30, 1.70]"
    with pytest.raises(dataclasses.FrozenInstanceError):
        estimate.value = 2


def test_it_is_a_read_only_mapping_that_takes_observations(result):
    assert list(result) == list(range(6))
    assert result[np.array(2)] == result[2]
    assert [key in result for key in (6, None, object(), math.nan)] == [False] * 4
    with pytest.raises(TypeError):
        result[0] = result[1]
    result.columns()["value"][:] = 0
    assert result[0].value > 0


def test_arrays_have_nan_for_no_data(result):
    assert result.to_array(8)[:6].tolist() == [e.value for e in result.values()]
    assert np.isnan(result.to_array(8, "low")[6:]).all()
    assert len(result.to_array(2)) == 2
    with pytest.raises(ValueError, match=r"field.*'mean'"):
        result.to_array(6, "mean")
    with pytest.raises(TypeError, match=r"integer states.*'a'"):
        one_step_episodes(["a"]).to_array(1)


def test_a_negative_state_does_not_wrap_round():
    np.testing.assert_array_equal(one_step_episodes([0, -1]).to_array(2), [0, np.nan])


def test_it_converts_to_pandas_and_strict_json():
    result = one_step_episodes([(1, "a"), (2, "b")])
    frame = pd.DataFrame(result.columns())
    assert frame[["state", "value", "count"]].values.tolist() == [
        [(1, "a"), 0, 1],
        [(2, "b"), 1, 1],
    ]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    assert LoopEstimator(0.9).estimate().to_dict()["start"]["value"] is None


def test_the_text_has_the_start_a_table_and_the_rewards_seen(result):
    lines = str(result).splitlines()
    assert lines[0] == f"Start value (state 0): {result.start}"
    assert "rewards seen from 0 to 1" in lines[1]
    assert [line.split()[0] for line in lines[-6:]] == list("012345")


def test_a_large_result_stays_short():
    result = one_step_episodes(np.arange(100_000))
    assert len(str(result).splitlines()) < 24
    assert "10 of 100,000 states" in str(result)
    assert result._repr_html_().count("<tr>") == 11


def test_names_stay_text():
    result = one_step_episodes(["<b>x</b>", "two\nlines\x1b[2J"])
    assert "<b>" not in result._repr_html_()
    assert r"'two\nlines\x1b[2J'" in str(result)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_printed_bounds_are_told_apart_at_any_scale(scale):
    value = 1000.1234 * scale
    text = str(Estimate(value, 0, value - 0.02 * scale, value + 0.02 * scale, 1))
    printed = [float(x) / scale for x in text.replace("[", "").strip("]").replace(",", "").split()]
    assert printed == pytest.approx([1000.1234, 1000.1034, 1000.1434], abs=0.0005)


def test_a_table_that_cannot_show_all_shows_the_most_visited_the_best_and_the_worst():
    lines = str(one_step_episodes([*range(100), 50, 50])).splitlines()
    why = {int(line.split()[0]): line.split()[-1] for line in lines[4:14]}
    assert (why[50], why[99], why[0]) == ("visited", "best", "worst")


def test_to_array_takes_a_shape():
    np.testing.assert_array_equal(
        one_step_episodes([(0, 1), (1, 0), (5, 0)]).to_array((2, 2)), [[np.nan, 0], [1, np.nan]]
    )
    np.testing.assert_array_equal(
        one_step_episodes([1, 2]).to_array((2, 2)), [[np.nan, 0], [1, np.nan]]
    )
    with pytest.raises(TypeError, match=r"shape \(2,\).*\(0, 1\)"):
        one_step_episodes([(0, 1)]).to_array((2,))


def test_labels_are_text_everywhere_and_change_no_number(result):
    named = evaluate(RIGHT, RIVER, n_steps=5000, seed=0, label_fn=lambda s: f"=<${s}>")
    copied = pickle.loads(pickle.dumps(named))
    assert dict(named) == dict(result) and "(state =<$0>)" in str(copied)
    assert "=&lt;$5&gt;" in named._repr_html_() and named.columns()["label"][1] == "=<$1>"
    assert named.to_dict()["states"][2]["label"] == "=<$2>"
    assert "=<$3>" in str(named.trajectory.estimate(0.5))


def test_notes_use_labels():
    options = {"state_fn": lambda s: s // 2, "label_fn": "pair {}".format, "n_steps": 20_000}
    assert "follows state pair" in evaluate(lambda _: 1, RIVER, seed=0, **options).notes[0]


def test_a_label_fn_that_fails_does_not_cost_the_run(result):
    named = evaluate(RIGHT, RIVER, n_steps=5000, seed=0, label_fn={0: "mouth"}.__getitem__)
    assert named.start == result.start and "label_fn failed for the state 1" in named.notes[0]


def test_a_long_state_gets_a_short_name_that_is_always_the_same():
    images = [np.full((9, 9, 3), shade) for shade in (0, 1)]
    names = list(map(short_name, images))
    assert names[0] != names[1] and all(re.fullmatch(r"9x9x3 array #\w{6}", x) for x in names)
    assert names[1] == short_name(images[1].tolist())
    printed = str(one_step_episodes(images))
    assert "#" not in printed and "label_fn" in printed


def test_names_of_up_to_60_characters_are_whole():
    names = ["x" * 59 + "a", "x" * 59 + "b", "y" * 61]
    table = str(one_step_episodes(names))
    assert [name in table for name in names] == [True, True, False]


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_table_tells_its_rows_apart(noise):
    """Two rows are small and close. The others are large, with wide intervals if there is noise."""
    means = np.array([0.01, 0.02, *range(1000, 11_000, 1000)])
    rows = Estimates(
        means, means * noise, means * (1 - noise), means * (1 + noise), np.ones(12, int)
    )
    lines = str(replace(one_step_episodes(range(12)), _estimates=rows)).splitlines()[4:6]
    assert [float(line.split()[1]) for line in lines] == [0.01, 0.02]


def test_the_keys_of_json():
    comparison = gym_loop.compare({"a": "random", "b": "random"}, "FrozenLake-v1", n_steps=9)
    data = comparison.to_dict()
    expected = {
        "best results differences notes note_codes contenders estimates unseen_share n_steps by "
        "paired": data,
        "a b value stderr low high count": data["differences"][0],
        "state value stderr low high count": data["results"]["a"]["states"][0],
        "start states gamma confidence n_steps n_episodes monte_carlo start_is_monte_carlo notes "
        "note_codes converged unseen_share episode_return discounted_return episode_length "
        "success_rate metrics": data["results"]["a"],
    }
    for keys, part in expected.items():
        assert set(part) == set(keys.split())


def test_a_result_leads_with_the_return_and_says_when_the_limit_is_lifted():
    limited = evaluate(RIGHT, gym.make(RIVER, max_episode_steps=30), n_steps=3000, seed=0)
    first, _, third, *_ = str(limited).splitlines()
    assert first.startswith(f"Episode return: {limited.episode_return}")
    assert third.endswith(f"with the time limit lifted: {limited.start}")


def test_at_gamma_1_the_return_stands_once():
    result = evaluate("random", "Blackjack-v1", gamma=1, n_steps=3000, seed=0)
    assert str(result).startswith("Episode return") and "Start" not in str(result)
    assert "iscounted" not in str(result) and len(str(result).splitlines()) < 24


def test_advice_is_true_of_a_game_that_always_ends():
    result = gym_loop.evaluate_actions(
        lambda s: s[0] < 17, "Blackjack-v1", gamma=1, n_steps=300, seed=0
    )
    assert "gamma" not in " ".join(result.notes).lower()
    assert np.nanmax(np.abs([result.columns()[f"advantage_{x}"] for x in ("low", "high")])) <= 2


def test_n_envs_is_named_when_it_is_why_no_episode_ended():
    assert "Lower n_envs" in " ".join(
        evaluate("random", "Pendulum-v1", n_steps=800, n_envs=8).notes
    )


def test_mistakes_that_gain_nothing_are_not_counted_in_print():
    """Action 1 is better in both states, but only it leads from state 0 to state 1."""
    rows = [(0, 0, True), (0, 1, False), (1, 0, True), (0, 1, False), (1, 1, True)] * 100
    rng = np.random.default_rng(0)
    states, actions, ends = np.array(rows).T
    run = gym_loop.Trajectory(states, rng.normal(actions, 0.1), states + 1, ends, actions=actions)
    result = run.action_values(0.9, [0, 0])
    assert len(result.mistakes) == 2 and str(result).startswith("1 mistake,")
