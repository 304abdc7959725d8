"""The user's own metrics, in `evaluate`, `compare` and the command line."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from scipy import stats

from gym_loop import Seeds, compare, evaluate
from gym_loop._cli import main
from testbed.envs import Dive, Rule
from tests.support import SURE, assert_covers, codes

BOLD, TIMID = [1] * 5, [0] * 5


@pytest.mark.parametrize(
    "options",
    [
        {"env": Dive},
        {"env": Dive, "n_envs": 3},
        {"env": Dive, "n_jobs": 2},
        {"env": Dive, "keep_steps": 0},
        {"env": Dive, "states": [0]},
        *[
            {"env": lambda mode=mode: SyncVectorEnv([Dive] * 3, autoreset_mode=mode)}
            for mode in AutoresetMode
        ],
    ],
)
def test_each_episode_has_the_metric_of_its_own_last_step(options):
    metrics = {
        "depth": "depth",
        "r": lambda x: x["episode"]["r"],
        "l": lambda x: x["episode"]["l"],
    }
    result = evaluate(BOLD, **options, metrics=metrics, n_episodes=600, confidence=SURE, seed=0)
    episodes = result.episodes
    assert len(episodes["depth"]) == 600
    assert episodes["depth"].tolist() == episodes["length"].tolist() == episodes["l"].tolist()
    assert episodes["r"].tolist() == episodes["return"].tolist()
    assert_covers(result.metrics["depth"], Dive.mean_depth(1))
    assert result.metrics["r"].value == result.episode_return.value
    assert result.to_dict()["metrics"]["depth"] == result.metrics["depth"].to_dict()
    assert "depth" in str(result)


def test_a_flag_that_never_varies_has_the_interval_of_a_rate():
    result = evaluate(BOLD, Dive, metrics={"wet": lambda x: x["depth"] > 0}, n_episodes=20, seed=0)
    wet = result.metrics["wet"]
    assert wet.value == wet.high == 1 and 0.8 < wet.low < 0.9  # 0.025 ** (1 / 20) is 0.83.


def test_success_is_what_the_user_says():
    deep = {"success_rate": lambda info: info["depth"] == 4}
    result = evaluate(BOLD, Dive, metrics=deep, n_episodes=2000, confidence=SURE, seed=0)
    assert_covers(result.success_rate, 0.8**3)
    assert result.metrics["success_rate"] == result.success_rate
    assert_covers(result.trajectory.episode_averages(confidence=SURE).success_rate, 0.8**3)
    policies = {"bold": BOLD, "timid": TIMID}
    race = compare(
        policies, Dive, metrics=deep, by="success_rate", pool=True, tolerance=0.1, seed=0
    )
    assert race.best == "bold"


def test_a_run_stops_at_the_precision_of_a_metric():
    options = {"precision": 0.05, "precision_of": "depth", "min_steps": 0}
    result = evaluate(BOLD, Dive, metrics=["depth"], **options, seed=0)
    assert result.converged and 0.03 < result.metrics["depth"].half_width <= 0.05


def test_a_heavy_tail_leaves_that_metric_alone_without_a_bound():
    rng = np.random.default_rng(0)
    metrics = {"prize": lambda _: rng.pareto(0.8), "depth": "depth"}
    result = evaluate(BOLD, Dive, metrics=metrics, n_episodes=5000, seed=0)
    assert result.metrics["prize"].high == np.inf and "heavy_tails" in codes(result)
    assert np.isfinite([result.metrics["depth"].high, result.episode_return.high]).all()


@pytest.mark.parametrize(
    ("metrics", "error", "text"),
    [
        (["dpeth"], ValueError, "'dpeth' needs the key 'dpeth'.*has only.*'depth'"),
        ({"x": lambda info: "3"}, TypeError, "'x'.*'3'"),
        ({"x": lambda info: None}, TypeError, "'x'.*None"),
        ({"x": lambda info: [1, 2]}, (TypeError, ValueError), r"'x'.*\[1, 2\]"),
        ({"x": lambda info: np.nan}, ValueError, "'x'.*nan"),
        ({"x": lambda info: 1 / 0}, ValueError, "'x' failed with ZeroDivisionError"),
        ({"x": 3}, TypeError, r"metrics\['x'\].*3"),
        ([len], TypeError, "must have names"),
        (["length"], ValueError, "'length' in metrics is taken"),
    ],
)
def test_a_bad_metric_is_named(metrics, error, text):
    with pytest.raises(error, match=text):
        evaluate(BOLD, Dive, metrics=metrics, n_episodes=3)


@pytest.mark.parametrize("options", [{}, {"paired": True}, {"tolerance": 0.2}])
def test_a_metric_ranks_policies(options):
    policies = {"timid": TIMID, "bold": BOLD}
    options = {"n_steps": 3000, "confidence": SURE, "seed": 0, **options}
    result = compare(policies, Dive, metrics=["depth"], by="depth", **options)
    assert result.best == "bold"
    assert_covers(result.difference("bold", "timid"), Dive.mean_depth(1) - Dive.mean_depth(0))
    assert compare(policies, Dive, by="episode_return", **options).best == "timid"


def test_columns_have_a_row_for_each_policy_and_every_average():
    policies = {"bold": Seeds([BOLD, BOLD, [1, 1, 1, 0, 0]]), "timid": TIMID}
    result = compare(policies, Dive, metrics=["depth"], by="episode_return", n_steps=900, seed=0)
    columns = result.columns()
    assert columns["policy"] == ["timid", "bold"] and set(map(len, columns.values())) == {2}
    assert columns["low"] == [result.estimates[name].low for name in columns["policy"]]
    assert columns["behind"] == [0, result.difference("timid", "bold").value]
    assert columns["seeds"][1] == [run.episode_return.value for run in result.results["bold"]]
    depths = [run.metrics["depth"].value for run in result.results["bold"]]
    bounds = stats.ttest_1samp(depths, 0).confidence_interval()
    assert [columns["depth_low"][1], columns["depth_high"][1]] == pytest.approx(bounds)
    assert sum(columns["n_steps"]) == result.n_steps


def test_an_undecided_race_keeps_the_tie_and_not_the_hopeless():
    def walk():
        return gym.wrappers.TimeLimit(gym.make("FrozenLake-v1", is_slippery=False), 100)

    good = [1, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0]
    policies = {"good": good, "as good": good, "stuck": [0] * 16}
    race = compare(policies, walk, by="episode_return", tolerance=0.05, n_steps=4000, seed=0)
    assert race.best is None and set(race.contenders) == {"good", "as good"}
    assert "too few episodes to rule out a rare jackpot: stuck" in " ".join(str(race).split())


def test_paths_stand_for_policies(tmp_path):
    paths = [tmp_path / "bold.npy", str(tmp_path / "timid.npy")]
    for path, policy in zip(paths, (BOLD, TIMID), strict=True):
        np.save(path, policy)
    options = {"n_steps": 300, "seed": 0}
    assert evaluate(paths[0], Dive, **options).start == evaluate(BOLD, Dive, **options).start
    saved, live = (
        compare({"both": Seeds(seeds), "one": BOLD}, Dive, **options)
        for seeds in (paths, [BOLD, TIMID])
    )
    assert saved.columns()["seeds"] == live.columns()["seeds"]
    with pytest.raises(FileNotFoundError, match=r"greedy.*'random'"):
        evaluate("greedy", Dive)
    with pytest.raises(ValueError, match="twice"):
        Seeds([paths[0], str(paths[0])])
    with pytest.raises(FileNotFoundError, match="missing"):
        Seeds([paths[0], tmp_path / "missing.npy"])


def test_the_command_line_takes_metrics(capsys, tmp_path):
    gym.register("Dive-v0", Dive)
    np.save(tmp_path / "bold.npy", BOLD)
    words = ["--policy", "random", str(tmp_path / "bold.npy"), "--n-steps=3000", "--seed=0"]
    assert main(["compare", "Dive-v0", *words, "--metrics", "d=depth", "--by=d", "--json"]) == 0
    assert "bold" in json.loads(capsys.readouterr().out)["best"]
    assert main(["evaluate", "Dive-v0", "--policy", "random", "--metrics", "width"]) == 2
    assert "'width'" in capsys.readouterr().err
    del gym.registry["Dive-v0"]


@pytest.mark.parametrize("form", ["cell", "pair"])
def test_a_policy_array_may_have_the_shape_of_the_states(form):
    policy = np.array([0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0])

    def lake():
        env, space = gym.make("FrozenLake-v1"), gym.spaces.MultiDiscrete([4, 4])
        if form == "cell":
            return env
        return gym.wrappers.TransformObservation(env, lambda s: np.array(divmod(s, 4)), space)

    flat = evaluate(policy, "FrozenLake-v1", n_steps=500, seed=0).episodes["length"].tolist()
    for shaped in (policy.reshape(4, 4), np.eye(4)[policy].reshape(4, 4, 4)):
        assert evaluate(shaped, lake, n_steps=500, seed=0).episodes["length"].tolist() == flat
    with pytest.raises(ValueError, match=r"got the shape \(3, 4\)"):
        evaluate(policy[:12].reshape(3, 4), lake)


def routes():
    """Action 1 takes a detour to the last state, which pays 1 four times in five."""

    def rule(state, action, rng):
        if state == 2:
            return 2, float(rng.random() < 0.8), True
        return (1 if state == 0 and action else 2), 0.0, False

    return Rule(rule, 3)


@pytest.mark.parametrize("options", [{"n_steps": 3000}, {"tolerance": 0.05}])
def test_a_success_that_the_route_decides_is_not_pooled(options):
    quick = {"success_rate": lambda info: info["episode"]["r"] > 0 and info["episode"]["l"] <= 2}
    policies = {"long": [1, 0, 0], "short": [0, 0, 0]}
    options = {"metrics": quick, "by": "success_rate", "confidence": SURE, "seed": 0, **options}
    result = compare(policies, routes, pool=True, **options)
    assert result.best == "short" and "not_pooled" in codes(result)
    assert_covers(result.estimates["short"], 0.8)
    paid = {"success_rate": lambda info: info["episode"]["r"] > 0}
    assert "not_pooled" not in codes(
        compare(policies, routes, pool=True, **options | {"metrics": paid})
    )


def tenfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 10 * reward)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tenfold(gym.wrappers.RecordEpisodeStatistics(Dive())),
        lambda: gym.wrappers.vector.RecordEpisodeStatistics(
            SyncVectorEnv([Dive] * 3, autoreset_mode=AutoresetMode.DISABLED)
        ),
    ],
)
def test_a_metric_gets_the_return_that_the_result_reports(make):
    result = evaluate(BOLD, make, metrics={"r": lambda x: x["episode"]["r"]}, n_steps=300, seed=0)
    assert result.episodes["r"].tolist() == result.episodes["return"].tolist()


def test_returns_on_two_scales_are_refused():
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    env = gym.wrappers.TimeLimit(tenfold(monitor.Monitor(Dive())), 3)
    with pytest.raises(ValueError, match="time limit inside the Monitor"):
        evaluate(BOLD, env, metrics={"r": lambda x: x["episode"]["r"]}, n_steps=300, seed=0)
    result = evaluate(BOLD, env, metrics=["depth"], n_steps=300, seed=0)
    assert result.episodes["depth"].tolist() == result.episodes["length"].tolist()


def test_a_rate_over_seeds_stays_a_rate():
    deep = {"success_rate": lambda info: info["depth"] == 4}
    policies = {"mixed": Seeds([BOLD, TIMID]), "timid": TIMID}
    found = compare(policies, Dive, metrics=deep, by="success_rate", n_steps=900, seed=0)
    assert (found.estimates["mixed"].low, found.estimates["mixed"].high) == (0, 1)
