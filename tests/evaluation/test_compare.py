import contextlib
import io
import itertools
import json
import math
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from gym_loop import Interrupted, LoopEstimator, Seeds, compare, exact_values
from gym_loop._compare import ranking
from gym_loop.plotting import plot_comparison
from testbed.envs import RIGHT, RIVER, Bandit, Rule, Spy
from tests.support import SURE, assert_covers, assert_rate_at_most


def arms(rates, **options):
    return compare({f"arm {a}": [a] for a in range(len(rates))}, Bandit(rates), **options)


def test_a_clear_winner_with_its_differences():
    policies = {"random": "random", "right": RIGHT, "mostly": [[0.2, 0.8]] * 6}
    comparison = compare(policies, RIVER, n_steps=20_000, confidence=SURE, seed=0)
    assert comparison.best == "right"
    truth = [exact_values(policies[name], RIVER).start.value for name in ("mostly", "right")]
    difference = comparison.difference("mostly", "right")
    assert_covers(difference, truth[0] - truth[1])
    assert comparison.difference("right", "mostly").high == -difference.low
    text = str(comparison)
    assert text.startswith("Best: right") and "behind the leader" in text
    assert str(comparison.results["random"].start) in text
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["best"] == "right"


def test_a_close_race_is_undecided():
    comparison = arms([0.73, 0.74], n_steps=100, confidence=SURE, seed=0)
    assert comparison.best is None and "undecided" in str(comparison)


@pytest.mark.parametrize("n", [2, 5])
def test_equal_policies_seldom_get_a_winner(n):
    winners = sum(arms([0.5] * n, n_steps=300, seed=seed).best is not None for seed in range(200))
    assert_rate_at_most(winners, 200, 0.05)


def test_runs_are_independent_and_repeatable():
    first, again = (arms([0.5, 0.5], n_steps=5000, seed=0) for _ in range(2))
    assert first.to_dict() == again.to_dict()
    assert first.difference("arm 0", "arm 1").value != 0


def test_a_policy_that_earns_nothing_can_still_lose():
    assert arms([0, 0.5], n_steps=500, seed=0).best == "arm 1"
    assert arms([0, 0], n_steps=500, seed=0).best is None


def test_guaranteed_intervals():
    options = {"interval": "guaranteed", "return_range": (0, 1), "seed": 0}
    comparison = arms([0.2, 0.8], n_steps=2000, **options)
    assert comparison.best == "arm 1"
    assert_covers(comparison.difference("arm 1", "arm 0"), 0.6)


def test_without_values_or_intervals_it_is_undecided():
    assert arms([0, 1], n_steps=0).best is None
    assert arms([0, 1], n_steps=100, estimator="td").best is None


def test_names_stay_text():
    comparison = compare({"<i>": [0], "a\nb": [0]}, Bandit([0.5]), n_steps=10)
    assert "<i>" not in comparison._repr_html_() and r"'a\nb'" in str(comparison)


def test_ctrl_c_keeps_the_runs_so_far():
    policies = {"a": RIGHT, "b": lambda _: signal.raise_signal(signal.SIGINT), "c": RIGHT}
    with pytest.raises(Interrupted) as stop:
        compare(policies, RIVER, n_steps=1000)
    partial = stop.value.result
    assert partial.best is None and partial.results["a"].n_steps == 1000
    assert math.isnan(partial.difference("a", "b").value) and "Ctrl-C" in str(partial)


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        (7, {}, "a dict, a list or a folder"),
        ({"a": [0]}, {}, r"two or more.*\['a'\]"),
        ({"a": [0], "b": [0, 0]}, {}, r"'b'.*shape \(2,\)"),
        ({"a": [0], "b": [0]}, {"estimator": LoopEstimator(0.9)}, "not an instance"),
        ({"a": [0], "b": [0]}, {"steps": 5}, "steps"),
    ],
)
def test_bad_input_is_named_before_any_step(policies, options, message):
    spy = Spy(Bandit([0.5]))
    with pytest.raises((ValueError, TypeError), match=message):
        compare(policies, spy, **options)
    assert not any(spy.events)


def test_one_random_start_is_not_ranked_against_many():
    class Fork(Bandit):
        """Action 0 stays for ever where it began, at +1 or −1 a step. Action 1 ends with 1."""

        def reset(self, **options):
            super().reset(**options)
            self.at = int(self.np_random.integers(2))
            return self.at, {}

        def step(self, action):
            reward = (1 if action or self.at else -1) + self.np_random.normal(0, 0.1)
            return self.at, reward, action == 1, False, {}

    comparison = compare({"stay": lambda _: 0, "quit": lambda _: 1}, Fork([0, 0]), n_steps=999)
    assert comparison.best is None and "further resets" in comparison.notes[0]
    policies = {"stay": lambda _: 0, "quit": lambda _: 1}
    race = compare(policies, lambda: Fork([0, 0]), n_steps=999, tolerance=0.1)
    assert race.best is None and "different states" in race.notes[0]


def test_results_do_not_change_later():
    comparison = arms([0.2, 0.8], n_steps=500, seed=0)
    copied, result = pickle.loads(pickle.dumps(comparison)), comparison.results["arm 0"]
    result.estimator.update_batch([0] * 999, [9] * 999, [0] * 999, [True] * 999)
    assert (comparison.to_dict(), str(comparison)) == (copied.to_dict(), str(copied))
    for frozen, name in ((comparison, "best"), (result, "start"), (result, "converged")):
        with pytest.raises(AttributeError):
            setattr(frozen, name, None)


class Weather(Bandit):
    """Luck at the reset adds to what the action earns."""

    def reset(self, **options):
        first = super().reset(**options)
        self.luck = self.np_random.normal()
        return first

    def step(self, action):
        reward = self.rates[action] + self.luck + self.np_random.normal(0, 0.1) * action
        return 0, reward, True, False, {"is_success": reward > 0}


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("by", ["episode_return", "discounted_return"])
def test_pairing_takes_out_the_luck_that_episodes_share(by, n_jobs):
    options = {"by": by, "n_episodes": 200, "n_jobs": n_jobs, "confidence": SURE, "seed": 0}
    paired, apart = (
        compare({"a": [0], "b": [1]}, Weather([0, 0.1]), paired=x, **options) for x in (True, False)
    )
    a, b = (paired.results[name].episodes["return"] for name in "ab")
    difference = paired.difference("b", "a")
    assert (difference.value, difference.stderr) == pytest.approx(
        (np.mean(b - a), stats.sem(b - a))
    )
    assert_covers(difference, 0.1)
    assert paired.best == "b" and apart.difference("b", "a").stderr > 10 * difference.stderr


def test_by_success_rate():
    comparison = arms([0.2, 0.8], by="success_rate", n_steps=200, seed=0)
    assert str(comparison).startswith("Best by success rate: arm 1")
    assert comparison.estimates["arm 0"] == comparison.results["arm 0"].success_rate
    silent = compare({"a": RIGHT, "b": RIGHT}, RIVER, by="success_rate", n_steps=9)
    assert silent.best is None and "is_success" in silent.notes[0]


def test_constant_returns_are_ranked():
    env = gym.make(RIVER, max_episode_steps=3)
    assert (
        compare({"stay": [0] * 6, "go": RIGHT}, env, by="episode_return", n_episodes=20).best
        == "stay"
    )


def test_seeds_differ_by_welchs_interval():
    methods = {"a": Seeds([[0], [1], [2]]), "b": Seeds([[3], [4], [5], [6]]), "plain": [0]}
    comparison = compare(
        methods, Bandit([0.1, 0.2, 0.15, 0.7, 0.9, 0.8, 0.75]), n_steps=500, seed=0
    )
    a, b = ([run.start.value for run in comparison.results[name]] for name in "ab")
    difference = comparison.difference("b", "a")
    expected = stats.ttest_ind(b, a, equal_var=False).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)
    assert (
        comparison.best == "b"
        and "With 3 seeds" in str(comparison)
        and "b, seed 4" in str(comparison)
    )
    assert len(json.loads(json.dumps(comparison.to_dict()))["results"]["b"]["seeds"]) == 4


@pytest.mark.parametrize("kind", [ValueError, KeyError, ZeroDivisionError])
def test_an_error_in_mid_run_names_its_policy(kind):
    def broken(state):
        raise kind("boom")

    with pytest.raises(kind, match=r"b.*seed 2.*boom"):
        compare({"a": [0], "b": Seeds([[0], broken])}, Bandit([0.5]), n_steps=9)


def test_any_name_goes_into_json():
    comparison = compare({np.int64(1): [1], (2, 3): [0]}, Bandit([0, 0.9]), n_steps=99)
    data = json.loads(json.dumps(comparison.to_dict()))
    assert (data["best"], list(data["results"])) == (1, ["1", "(2, 3)"])


LONG = "runs/sweep-of-learning-rates/lr={}/seed=0/checkpoints/best_model.zip"
ODD_NAMES = [1, "1", "1 (#1)", math.nan, "nan", math.inf, None, "null", "a", "a ", "\udcff", b"x"]
ODD_NAMES += ["\u65e5", "\u672c", np.float32("-inf"), (1, 2), "(1, 2)", "", "$x_$", 2.5, "2.5"]


def test_any_names_give_strict_json_and_labels_that_differ():
    names = [*ODD_NAMES, *(LONG.format(i) for i in range(60 - len(ODD_NAMES)))]
    found = compare({name: [0] for name in names}, Bandit([0.5]), n_steps=20, seed=0)
    data = json.loads(json.dumps(found.to_dict(), allow_nan=False, ensure_ascii=False).encode())
    assert len(data["results"]) == len(data["estimates"]) == len(data["differences"]) + 1 == 60

    ax = plot_comparison(found, ax=Figure(layout="constrained").subplots())
    ax.figure.savefig(io.BytesIO())  # A missing glyph would warn.
    labels = ax.get_yticklabels()
    assert len({label.get_text().strip() for label in labels}) == 60
    assert sum("lr=17/" in label.get_text() for label in labels) == 1
    boxes = [label.get_window_extent() for label in labels if label.get_text()]
    assert all(upper.y0 > lower.y1 - 1 for upper, lower in itertools.pairwise(boxes))


def test_a_name_that_the_terminal_cannot_encode_is_escaped():
    found = compare({"\u65e5": [1], "caf\xe9": [0]}, Bandit([0, 1]), n_steps=99)
    with contextlib.redirect_stdout(terminal := io.TextIOWrapper(io.BytesIO(), "latin-1")):
        print(found, flush=True)
    shown = terminal.buffer.getvalue()
    assert shown.startswith(rb"Best: \u65e5") and b"caf\xe9" in shown


@pytest.mark.parametrize("how", [{}, {"tolerance": 0.1}, {"pool": True}])
def test_ctrl_c_during_the_ranking_keeps_the_whole_comparison(how, monkeypatch):
    whole, picked = arms([0.2, 0.8], n_steps=900, seed=0, **how), ranking._picked
    monkeypatch.setattr(
        ranking, "_picked", lambda *given: signal.raise_signal(signal.SIGINT) or picked(*given)
    )
    with pytest.raises(Interrupted) as stop:
        arms([0.2, 0.8], n_steps=900, seed=0, **how)
    assert stop.value.result.to_dict() == whole.to_dict() and whole.best == "arm 1"


@pytest.mark.parametrize("how", [{}, {"pool": True}, {"by": "episode_return", "paired": True}])
def test_any_difference_can_be_asked_for_later_and_after_a_pickle(how):
    policies = {x: [[x, 1 - x]] * 16 for x in (0.1, 0.5, 0.9)}
    env = Rule(lambda x, a, rng: (x + 1, a + rng.normal(), x == 2), 16)
    found = compare(policies, env, n_steps=600, seed=0, **how)
    copied = pickle.loads(pickle.dumps(found))
    found.results[0.5].estimator.update_batch([0] * 99, [9] * 99, [0] * 99, [True] * 99)
    assert found.difference(0.5, 0.9) == copied.difference(0.5, 0.9)
    assert found.difference(0.5, 0.9).low > 0


def test_what_cannot_be_paired_is_refused():
    with pytest.raises(ValueError, match="by="):
        arms([0, 1], paired=True)
    with pytest.raises(ValueError, match="one environment"):
        compare({"a": RIGHT, "b": RIGHT}, gym.make_vec(RIVER, 2), by="episode_return", paired=True)
    with pytest.raises(ValueError, match="two or more"):
        Seeds([RIGHT])


@pytest.mark.parametrize(("n", "best"), [(3, None), (5, "wins")])
def test_seeds_that_all_score_alike(n, best):
    methods = {"loses": Seeds([[0]] * n), "wins": Seeds([[1]] * n)}
    assert compare(methods, Bandit([0, 1]), by="episode_return", n_episodes=9).best == best
