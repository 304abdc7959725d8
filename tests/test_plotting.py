import io
import itertools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from gym_loop import (
    LoopEstimator,
    Seeds,
    compare,
    evaluate,
    evaluate_actions,
    evaluate_critic,
    exact_values,
)
from testbed import zoo
from testbed.envs import CLIFF, LAKE, RIGHT, RIVER, TAXI, Bandit, Rule, optimal

plotting = pytest.importorskip("gym_loop.plotting", exc_type=ImportError)


@pytest.fixture
def ax():
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO())  # Bad text fails only when it is drawn.


def legend(ax):
    return {text.get_text() for text in ax.get_legend().get_texts()}


@pytest.mark.parametrize("make", [lambda: LAKE, lambda: gym.make(LAKE), lambda: gym.make_vec(LAKE)])
def test_frozenlake_is_drawn_on_its_map(ax, make):
    result = evaluate(optimal(LAKE), LAKE, n_steps=5000, states=[0, 4, 8, 14], seed=0)
    assert (
        plotting.plot_values(result, make(), exact=exact_values(optimal(LAKE), LAKE), ax=ax) is ax
    )
    np.testing.assert_array_equal(
        ax.images[0].get_array().filled(np.nan).ravel(), result.to_array(16)
    )
    assert legend(ax) == {"start", "hole", "goal", "no estimate"}
    assert "exact 0.54" in ax.texts[0].get_text()


def test_cliffwalking_is_drawn_on_its_map(ax):
    plotting.plot_values(evaluate(optimal(CLIFF), CLIFF, n_steps=99), CLIFF, ax=ax)
    assert ax.images[0].get_array().shape == (4, 12) and "cliff" in legend(ax)


def test_other_results_get_error_bars(ax):
    result, truth = evaluate(RIGHT, RIVER, n_steps=999, seed=0), exact_values(RIGHT, RIVER)
    plotting.plot_values(result, RIVER, exact=truth, critic=np.arange(6), ax=ax)
    assert {line.get_label(): list(line.get_ydata()) for line in ax.lines} == {
        "estimate": list(result.to_array(6)),
        "exact": list(truth.to_array(6)),
        "critic": list(range(6)),
    }
    assert ax.collections[0].get_segments()[2][:, 1].tolist() == [result[2].low, result[2].high]


def test_many_states_are_sorted_by_value(ax):
    plotting.plot_values(evaluate(optimal(TAXI), TAXI, n_steps=9000, seed=0), TAXI, ax=ax)
    values = ax.lines[0].get_ydata()
    assert len(values) > 300 and (np.diff(values) >= 0).all()


@pytest.mark.parametrize("env", [None, LAKE])
def test_an_empty_result(ax, env):
    plotting.plot_values(LoopEstimator(0.9).estimate(), env, ax=ax)
    assert "nan" in ax.get_title()


def test_state_names_stay_text(ax):
    estimator = LoopEstimator(0.9)
    estimator.update(r"$\nosuch$", 1, "_b", terminated=True)
    plotting.plot_values(estimator.estimate(), ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"$\nosuch$"]


def test_a_comparison(ax):
    comparison = compare({"a": [0], r"$\b$": [1]}, Bandit([0.1, 0.9]), n_steps=200, seed=0)
    plotting.plot_comparison(comparison, ax=ax)
    assert ax.get_title() == r"Best: $\b$"
    assert ax.lines[1].get_xdata() == [comparison.results["a"].start.value]  # It ranks second.


def test_an_interval_with_no_lower_bound_runs_to_the_edge(ax):
    found = compare({"good": [1], "poor": [0]}, Bandit([0.1, 0.9]), n_steps=200, seed=0)
    poor = replace(found.estimates["poor"], low=-np.inf)
    plotting.plot_comparison(replace(found, _estimates={**found.estimates, "poor": poor}), ax=ax)
    assert ax.collections[1].get_segments()[0][:, 0].tolist() == [poor.value, poor.high]


def test_a_value_with_no_upper_bound_has_a_bar_to_the_edge(ax):
    result = evaluate(RIGHT, RIVER, n_steps=999, seed=0)
    opened = replace(result._estimates, high=np.full(6, np.inf))
    plotting.plot_values(replace(result, _estimates=opened), ax=ax)
    bars = [bar[:, 1].tolist() for bar in ax.collections[0].get_segments()]
    assert bars == [[low, ax.get_ylim()[1]] for low in opened.low]


def test_a_calibration_with_no_bounds_has_bars_from_edge_to_edge(ax):
    task = Rule(lambda s, a, rng: (s + 1, rng.normal(s * s), rng.random() < 0.1), 9)
    env = gym.wrappers.TimeLimit(task, 4)
    options = {"critic": lambda batch: np.ravel(batch) * 1.0, "gamma": 1, "seed": 0}
    found = evaluate_critic("random", env, n_steps=2000, **options)
    assert np.isinf(found.columns()["high"]).all()
    plotting.plot_calibration(found, ax=ax)
    assert ax.collections[0].get_segments()[0][:, 1] == pytest.approx(ax.get_ylim())
    assert ax.get_ylim()[1] < 2 * found.columns()["measured"].max()


def test_mismatched_input_is_refused(ax, tmp_path):
    with pytest.raises(ValueError, match="not on env's map"):
        plotting.plot_values(evaluate("random", TAXI, n_steps=9, seed=0), LAKE, ax=ax)
    np.savez(tmp_path / "evaluations.npz", timesteps=[1], results=[[1]])
    with pytest.raises(ValueError, match=r"no estimates of 'value'.*\['episode_return'\]"):
        plotting.plot_history(tmp_path, ax=ax, metric="value")
    with pytest.raises(ValueError, match="twice"):
        plotting.plot_history([tmp_path, tmp_path], ax=ax)
    river = evaluate(RIGHT, RIVER, n_steps=999, seed=0)
    with pytest.raises(ValueError, match=r"policy=.*pass shape="):
        plotting.plot_values(river, policy=RIGHT, ax=ax)
    with pytest.raises(ValueError, match=r"state 4, which is not on a grid of the shape \(2, 2\)"):
        plotting.plot_values(river, shape=(2, 2), ax=ax)


def labelled(n, label_fn):
    env = gym.make(RIVER, n_states=n, max_episode_steps=200)
    return evaluate([1] * n, env, n_steps=4000, label_fn=label_fn, seed=0)


@pytest.mark.parametrize("n", [3, 12, 30])
@pytest.mark.parametrize("form", ["{}", "=$\\{}$ <b>", "a very long name that goes on " * 3 + "{}"])
def test_labels_stay_text_and_do_not_run_into_each_other(ax, n, form):
    plotting.plot_values(result := labelled(n, form.format), ax=ax).figure.draw_without_rendering()
    axis = ax.xaxis if ax.get_xlabel() == "state" else ax.yaxis
    texts = [label.get_text() for label in axis.get_ticklabels()]
    assert [text[-5:] for text in texts] == [form.format(state)[-5:] for state in result]
    boxes = [label.get_window_extent() for label in axis.get_ticklabels()]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_blackjack_is_two_heat_maps(ax):
    result = evaluate(lambda x: x[0] < 20, "Blackjack-v1", gamma=1, n_steps=20_000, seed=0)
    assert plotting.plot_values(result, "Blackjack-v1", ax=ax) is ax
    panels = [panel for panel in ax.figure.axes if panel.images]
    assert [panel.get_title() for panel in panels] == ["No usable ace", "Usable ace"]
    for ace, panel in enumerate(panels):
        drawn = panel.images[0].get_array().filled(np.nan)
        np.testing.assert_array_equal(drawn, result.to_array((22, 11, 2))[4:, 1:, ace])


def test_a_map_shows_the_policy_and_its_mistakes(ax):
    policy = optimal(LAKE).argmax(1)
    policy[9] = 0
    plotting.plot_values(evaluate_actions(policy, LAKE, seed=0), LAKE, ax=ax)
    arrows = {
        (*np.round(x.get_xydata()[0]), x.get_marker(), x.get_color() == "white") for x in ax.lines
    }
    assert {(1, 2, "<", True), (1, 2, "v", False), (0, 0, "<", True)} < arrows
    assert {"policy", "better action"} < legend(ax)


def test_a_map_shows_states_that_fail_the_markov_check(ax):
    merged = zoo.planted_faults()["FrozenLake, two states merged"]
    result = merged(np.random.default_rng(0)).estimate(0.99)
    plotting.plot_values(result, LAKE, policy=optimal(LAKE), ax=ax)
    assert {"Monte Carlo", "policy"} < legend(ax) and 0 in result.monte_carlo
    assert sum(x.get_linestyle() == ":" for x in ax.patches) == len(result.monte_carlo)


def test_each_history_has_its_colour_and_name(ax, tmp_path):
    for name in ("_a", "$\\b$"):
        (tmp_path / name).mkdir()
        keys = ("timesteps", "start", "start_low", "start_high")
        np.savez(tmp_path / name / "evaluations.npz", **dict.fromkeys(keys, (1, 2)))
        plotting.plot_history(tmp_path / name, ax=ax)
    assert len({line.get_color() for line in ax.lines}) == 2 and legend(ax) == {"_a", "$\\b$"}


def test_a_comparison_shows_each_seed(ax):
    comparison = compare({"a": Seeds([[0], [1]]), "b": [0]}, Bandit([0.1, 0.9]), n_steps=99)
    plotting.plot_comparison(comparison, ax=ax)
    assert list(ax.lines[1].get_xdata()) == [run.start.value for run in comparison.results["a"]]


def history(folder, timesteps, returns):
    folder.mkdir()
    np.savez(folder / "training.npz", timesteps=timesteps, episode_return=returns)
    return folder


def test_seeds_are_averaged_where_their_timesteps_differ(ax, tmp_path):
    one = history(tmp_path / "a", [0, 10, 20], [0.0, 10, 20])
    other = history(tmp_path / "b", [0, 4, 16, 30], [0.0, 12, 48, 90])
    line = plotting.plot_history([one, other], ax=ax).lines[0]
    assert line.get_xydata().tolist() == [[t, 2 * t] for t in (0, 4, 10, 16, 20)]


def test_a_missing_estimate_is_a_gap_in_one_run_and_in_the_mean(ax, tmp_path):
    one = history(tmp_path / "a", [1, 2, 3], [1, np.nan, 3])
    other = history(tmp_path / "b", [1, 2, 3], [3.0, 4, 5])
    for runs, expected in [(one, [1, np.nan, 3]), ([one, other], [2, np.nan, 4])]:
        drawn = plotting.plot_history(runs, ax=ax).lines[-1].get_ydata()
        np.testing.assert_array_equal(drawn, expected)


def test_each_row_of_a_comparison_has_its_own_estimate(ax):
    found = compare({"a": [0], "b": [1], "c": [2]}, Bandit([0.1, 0.9, 0.5]), n_steps=200, seed=0)
    plotting.plot_comparison(found, ax=ax)
    assert [x.get_text() for x in ax.texts] == [str(found.estimates[name]) for name in "bca"]


@pytest.mark.parametrize("options", [{}, {"state_fn": lambda cell: divmod(cell, 4)}])
def test_a_grid_of_ones_own_has_row_0_at_the_top_and_the_policy(ax, options):
    policy = optimal(LAKE).argmax(1).reshape(4, 4)
    result = evaluate(policy, LAKE, n_steps=5000, seed=0, **options)
    plotting.plot_values(result, shape=(4, 4), policy=policy, arrows="<v>^", ax=ax)
    values = result.to_array((4, 4) if options else 16).reshape(4, 4)
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan), values)
    assert ax.get_ylim() == (3.5, -0.5)
    arrows = {(*np.round(x.get_xydata()[0])[::-1], x.get_marker()) for x in ax.lines}
    cells = np.argwhere(~np.isnan(values))
    assert arrows == {(row, column, "<v>^"[policy[row, column]]) for row, column in cells}


def test_the_users_figure_keeps_its_labels_and_other_axes():
    from matplotlib.figure import Figure

    figure = Figure()
    figure.suptitle("mine")
    left, right = figure.subplots(1, 2)
    left.set(xlabel="x", ylabel="y", title="t")
    right.set(xlabel="x", ylabel="y")
    place = right.get_position().bounds
    result = evaluate(lambda x: x[0] < 20, "Blackjack-v1", gamma=1, n_steps=5000, seed=0)
    plotting.plot_values(result, "Blackjack-v1", ax=left)
    assert figure.get_suptitle() == "mine" and left.get_title() == "t"
    assert [(x.get_xlabel(), x.get_ylabel()) for x in (left, right)] == [("x", "y")] * 2
    assert right.get_position().bounds == place


@pytest.mark.parametrize("form", ["number", "pair"])
def test_a_space_that_starts_at_1_lies_as_its_arrays_do(ax, form):
    line = Rule(lambda s, a, rng: (min(s + 1, 5), 1.0, s == 5), 6)
    env = gym.wrappers.TransformObservation(line, lambda s: s + 1, gym.spaces.Discrete(6, start=1))
    if form == "pair":
        space = gym.spaces.MultiDiscrete([2, 3], start=[1, 1])
        env = gym.wrappers.TransformObservation(line, lambda s: np.add(divmod(s, 3), 1), space)
    truth, policy = np.array([[6, 5, 4], [3, 2, 1]]), np.zeros((2, 3))
    result = evaluate(policy, env, gamma=1, n_steps=60)
    arrows = np.array([">", "<"])
    plotting.plot_values(result, shape=(2, 3), exact=truth, policy=policy, arrows=arrows, ax=ax)
    assert ax.images[0].get_array().tolist() == truth.tolist()
    assert [float(text.get_text().split("exact")[1]) for text in ax.texts] == [6, 5, 4, 3, 2, 1]


def test_one_evaluation_in_each_call_of_learn_is_a_curve(ax, tmp_path):
    np.savez(tmp_path / "evaluations.npz", timesteps=[128] * 3, results=[[1], [2], [3]])
    line = plotting.plot_history(tmp_path, ax=ax).lines[0]
    assert line.get_xydata().tolist() == [[128, 1], [256, 2], [384, 3]]
    with pytest.raises(ValueError, match="twice"):
        plotting.plot_history([tmp_path, tmp_path / "evaluations.npz"], ax=ax)
