"""What the library knows of a set-up is told, measured or refused."""

import inspect
import math
import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import gym_loop
from gym_loop import LoopEstimator, Trajectory, compare, evaluate, load, read_log
from gym_loop._intervals.summary import Gaps
from gym_loop._offline.diagnosis import Choice, Diagnosis, Method, choose
from gym_loop._steps.steps import Facts
from testbed.envs import LAKE, Rule, optimal
from tests.support import SURE, assert_covers, assert_rate_at_most, codes


@pytest.mark.parametrize(
    ("findings", "is_live", "expected"),
    [
        ({}, True, Choice(Method.AS_ASKED)),
        ({"gaps": Gaps(5, 1, False)}, True, Choice(Method.AS_ASKED)),
        ({"drift": "found"}, True, Choice(Method.LATEST_STEPS)),
        ({"drift": "found"}, False, Choice(Method.MONTE_CARLO)),
        ({"hidden_state": "found", "merged": (0,)}, True, Choice(Method.MONTE_CARLO)),
        ({"merged": (0,)}, True, Choice(Method.MONTE_CARLO_WHERE_MERGED)),
        ({"facts": Facts(why_no_states="continuous")}, True, Choice(Method.NONE, True)),
        ({"facts": Facts(envs_are_unlike=True)}, True, Choice(Method.AS_ASKED, True)),
    ],
)
def test_the_diagnosis_alone_chooses_the_estimator(findings, is_live, expected):
    assert choose(Diagnosis(**findings), True, is_live) == expected


def test_a_log_of_finished_cases_is_valued_whole_though_the_latest_are_short():
    rng = np.random.default_rng(0)
    cases = zip(rng.random(3000) * 40, rng.geometric(0.1, 3000), strict=True)
    finished = [(begins, n) for begins, n in cases if begins + n < 40]
    rows = [(i, begins + t, 0, 1) for i, (begins, n) in enumerate(finished) for t in range(n)]
    log = pd.DataFrame(rows, columns=["episode", "time", "state", "reward"])
    run, mean = read_log(log, terminated=True), len(rows) / len(finished)
    for estimator in ("loop", "model"):
        values = run.estimate(1, estimator=estimator)
        assert values.start.value == pytest.approx(mean) and "drift" in codes(values)
    assert run.episode_averages().episode_return.value == pytest.approx(mean)


def careers(rng, n):
    """Half earn 1 a year and leave at a rate of 0.3. The others earn 3, and leave at 0.05."""
    rows = []
    for person in range(n):
        wage, rate = ((1, 0.3), (3, 0.05))[rng.integers(2)]
        stays, followed = rng.geometric(rate), rng.integers(1, 9)
        years = range(1, min(stays, followed) + 1)
        rows += [(person, "working", wage, year == stays) for year in years]
    return read_log(pd.DataFrame(rows, columns=["episode", "state", "reward", "terminated"]))


def test_a_horizon_within_a_censored_log_needs_no_markov_states():
    exact = (sum(0.7**t for t in range(5)) + 3 * sum(0.95**t for t in range(5))) / 2
    runs = [careers(np.random.default_rng(seed), 1500) for seed in range(30)]
    found = [run.episode_averages(horizon=5) for run in runs]
    returns = [averages.episode_return for averages in found]
    assert_rate_at_most(sum(not x.low <= exact <= x.high for x in returns), len(runs), 0.05)
    assert max(x.half_width for x in returns) < exact / 10 and "real_episodes" in codes(found[0])
    assert math.isnan(runs[0].episode_averages(horizon=50).episode_return.value)


@pytest.mark.parametrize("unit", [1 / 3, 1e-4, 7.77])
def test_no_interval_depends_on_the_unit_of_the_rewards(unit):
    def bounds(scale, seed):
        env = gym.wrappers.TransformReward(gym.make(LAKE), lambda reward: scale * reward)
        run = evaluate(optimal(LAKE), env, n_steps=200, seed=seed)
        tables = [run.columns(), run.trajectory.action_values(0.99).columns()]
        ends = [table[side] for table in tables for side in ("low", "high")]
        return np.concatenate([*ends, [run.episode_return.low, run.episode_return.high]]) / scale

    for seed in range(5):
        np.testing.assert_allclose(bounds(unit, seed), bounds(1, seed), atol=1e-6)


def test_a_return_like_minigrids_has_no_bound_above_its_greatest():
    env = Rule(lambda state, action, rng: (0, action * (1 - 0.9 * rng.integers(5, 20) / 99), True))
    run = evaluate([[0.1, 0.9]] * 4, env, n_episodes=12, seed=0)
    assert run.start.high <= 1 and run.episode_return.high <= 1


def test_a_few_drawn_rewards_stay_unbounded_through_a_file_and_a_merge(tmp_path):
    one, other = LoopEstimator(1), LoopEstimator(1)
    for estimator, reward in ((one, 4.3), (other, 5.9)):
        estimator.begin_episode()
        estimator.update(0, reward, None, terminated=True)
    one.merge(other)
    one.save(tmp_path / "values.npz")
    start = load(tmp_path / "values.npz").estimate().start
    assert start == one.estimate().start and start.high > 5.9


class Walk(gym.Env):
    """Its position is written to one buffer, and a fresh coin stands beside that."""

    action_space = spaces.Discrete(2)

    def __init__(self, form, copies):
        self.form, self.copies, self.buffer = form, copies, np.zeros(1, int)
        parts = {"at": spaces.MultiDiscrete([99]), "coin": spaces.MultiDiscrete([2])}
        self.observation_space = (
            spaces.Dict(parts) if form is dict else spaces.Tuple(parts.values())
        )

    def show(self):
        parts = {"at": self.buffer.copy() if self.copies else self.buffer}
        parts["coin"] = self.np_random.integers(2, size=1)
        return parts if self.form is dict else tuple(parts.values())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0] = 0
        return self.show(), {}

    def step(self, action):
        self.buffer += self.np_random.integers(2)
        return self.show(), float(self.buffer[0]), False, False, {}


@pytest.mark.parametrize("form", [dict, tuple])
def test_a_reused_buffer_is_noticed_in_one_part_of_an_observation(form):
    def run(copies):
        makers = [lambda: gym.wrappers.TimeLimit(Walk(form, copies), 10)] * 2
        envs = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        return evaluate("random", envs, n_steps=1000, gamma=0.5, seed=0, confidence=SURE)

    assert_covers(run(copies=True).start, 2)  # The sum of t/2 · 0.5^(t − 1).
    with pytest.raises(ValueError, match=r"one part of the observation.*return a copy"):
        run(copies=False)


def test_evaluate_says_what_it_could_have_missed_as_compare_does():
    options = {"n_episodes": 200, "seed": 0}
    run = evaluate(optimal(LAKE), LAKE, **options)
    assert (1 - run.unseen_share) ** 200 == pytest.approx(0.05, abs=0.03)
    assert "A rare outcome" in str(run)
    both = compare({"a": optimal(LAKE), "b": "random"}, LAKE, **options)
    assert both.unseen_share == pytest.approx(run.unseen_share, rel=0.2)


def test_a_folder_of_parquet_files_is_a_log(tmp_path):
    pytest.importorskip("pyarrow")
    log = pd.DataFrame({"episode": [1, 1, 2, 10], "state": [0, 1, 0, 0], "reward": [1.0, 2, 3, 6]})
    log.to_parquet(folder := tmp_path / "log [1]", partition_cols=["episode"])
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.crc").write_text("A checksum.")
    found, expected = (read_log(x, terminated=True).columns() for x in (folder, log))
    assert all(found[name].tolist() == expected[name].tolist() for name in expected)
    (folder / "notes.txt").write_text("No steps.")
    with pytest.raises(ValueError, match=r"cannot read .*notes\.txt"):
        read_log(folder, terminated=True)
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="folder with no Parquet files"):
        read_log(tmp_path / "empty")


def test_no_note_on_a_log_advises_an_argument_that_its_functions_lack():
    methods = [Trajectory.estimate, Trajectory.episode_averages, Trajectory.action_values]
    functions = [gym_loop.read_log, Trajectory, *methods]
    known = {name for function in functions for name in inspect.signature(function).parameters}
    rng, notes = np.random.default_rng(0), []
    for n in (3, 40, 400):
        for rewards in (np.ones(n), rng.pareto(0.7, n)):
            for ends in (np.zeros(n), rng.random(n) < 0.2):
                run = Trajectory(rng.integers(4, size=n), rewards, rng.integers(5, size=n), ends)
                results = run.estimate(1), run.estimate(0.99), run.episode_averages(horizon=9)
                notes += [note for result in results for note in result.notes]
    assert "gaps" in {note.code for note in notes}
    assert {name for note in notes for name in re.findall(r"(\w+)=", note)} <= known
