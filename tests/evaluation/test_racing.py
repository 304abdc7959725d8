"""Races and pooled steps pick a policy that is nearly the best, or say why not."""

import functools
import itertools
import signal

import gymnasium as gym
import joblib
import numpy as np
import pytest

from gym_loop import Interrupted, LoopEstimator, Seeds, compare, evaluate, exact_values
from gym_loop._offline.mdp import EmpiricalMDP
from gym_loop._offline.valuation import Valuation, difference
from gym_loop._policies.base import PolicyTable
from testbed import actions
from testbed.envs import LAKE, RIGHT, RIVER, TAXI, Bandit, Rule, Spy, optimal
from testbed.races import WAYS, balancer, gamble, outcome
from tests.support import SURE, Z, assert_covers, assert_rate_at_most, assert_same, codes

POLE = "CartPole-v1"
ARMS = {i: [i] for i in range(4)}


def lake_policies():
    best = optimal(LAKE).argmax(1)
    return {"best": best, "wrong in 9": np.where(np.arange(16) == 9, 0, best), "random": "random"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pool": True},
        {"pool": True, "n_jobs": 2},
        {"pool": True, "by": "episode_return"},
        {"pool": True, "by": "episode_return", "n_envs": 4},
        {"n_envs": 4},
        {"estimator": "model"},
        {"by": "average_reward", "tolerance": 0.003},
        {"by": "episode_return", "paired": True},
        {"by": "discounted_return", "paired": True, "n_envs": 4},
        {"by": "episode_return", "paired": True, "n_jobs": 2},
    ],
)
def test_it_stops_early_on_the_best(options):
    found = compare(lake_policies(), LAKE, **{"tolerance": 0.1, "seed": 0, **options})
    assert found.best == "best" and found.contenders == ("best",) and not found.notes
    assert found.n_steps == sum(run.n_steps for run in found.results.values()) < 100_000


def test_steps_go_to_the_contenders_and_ties_need_no_winner():
    found = compare(ARMS, Bandit([0.9, 0.9, 0.1, 0.1]), by="success_rate", tolerance=0.05, seed=0)
    steps = [run.n_steps for run in found.results.values()]
    assert found.best in (0, 1) and min(steps[:2]) > 5 * max(steps[2:])


def test_a_policy_that_never_terminates_is_out_once_it_has_had_its_episodes():
    stuck = np.where(np.arange(500) % 2, 1, optimal(TAXI).argmax(1))
    policies = {"best": optimal(TAXI), "north": [1] * 500, "half": stuck}
    found = compare(policies, gym.make(TAXI, max_episode_steps=40), tolerance=30, seed=0)
    assert found.best == "best" and 72 <= found.results["north"].n_episodes < 80
    assert found.estimates["north"].low == pytest.approx(-100)


def test_a_leader_that_is_seldom_stuck_may_be_as_stuck_as_the_worst():
    def rule(state, action, rng):  # Policy 0 is stuck in state 0, and policy 1 everywhere.
        if state == 50:
            return state, rng.random(), True
        return state if action == 1 or state == 0 else 50, -1, False

    env = gym.wrappers.TimeLimit(Rule(rule, 51, first=lambda rng: int(rng.integers(50))), 5)
    policies, options = {0: [0] * 51, 1: [1] * 51}, {"tolerance": 1, "gamma": 0.95}
    races = [compare(policies, env, seed=x, **options) for x in range(40)]
    exact = 0.98 * (-1 + 0.95 * 0.5) - 0.02 * 20
    assert_rate_at_most(sum(not race.estimates[0].low <= exact for race in races), 40, 0.025)


@pytest.mark.parametrize("pool", [False, True])
def test_on_an_endless_task_a_noisy_policy_is_not_out_for_trailing(pool):
    def rule(state, action, rng):
        return 0, rng.normal(0.49, 0.01) if action else rng.random() < 0.5, False

    options = {"tolerance": 0.5, "n_steps": 1200, "pool": pool}
    races = [compare({0: [0], 1: [1]}, Rule(rule, 1), seed=x, **options) for x in range(40)]
    assert_rate_at_most(sum(race.best == 1 for race in races), 40, 0.05)
    assert_rate_at_most(sum(not race.estimates[0].high >= 50 for race in races), 40, 0.025)


def test_how_bad_the_worst_entrant_is_costs_the_others_nothing():
    def race(action):
        policies = {"best": optimal(TAXI), "sloppy": optimal(TAXI, 0.1), "worst": [action] * 500}
        return compare(policies, TAXI, tolerance=1, seed=0)

    north, illegal_pickups = race(1), race(4)  # They are worth -100 and nearly -1,000.
    assert north.best == illegal_pickups.best == "best"
    assert north.estimates["best"].low == pytest.approx(illegal_pickups.estimates["best"].low)


def test_a_rare_second_start_leaves_every_interval_bounded():
    def rule(state, action, rng):
        return 0, rng.normal(1 - 0.05 * action), True

    env = Rule(rule, 2, first=lambda rng: int(rng.random() < 0.001))
    races = [compare({0: [0, 0], 1: [1, 1]}, env, tolerance=0.1, seed=x) for x in range(4)]
    assert np.isfinite([x.half_width for race in races for x in race.estimates.values()]).all()


def test_a_rival_that_can_be_no_better_leaves_the_steps_to_the_leader():
    policies = {"steady": balancer(0.008), "near": balancer(0.019)}
    policies["poor"] = balancer(0.12)
    found = compare(policies, POLE, by="episode_return", tolerance=15, seed=0)
    steps = {name: run.n_steps for name, run in found.results.items()}
    assert found.best != "poor" and 2 * steps.pop(found.best) > 3 * max(steps.values())


@pytest.mark.parametrize("rare", ["crash", "jackpot"])
@pytest.mark.parametrize("way", WAYS)
def test_a_rare_outcome_that_no_policy_has_met_does_not_decide_a_race(rare, way):
    races = [gamble(rare, 0.1, way, rng) for rng in map(np.random.default_rng, range(24))]
    _, wrong, undecided, *_ = np.sum(races, axis=0)
    assert not undecided
    assert_rate_at_most(wrong, 24, 0.05)


def test_the_leader_needs_more_episodes_in_a_larger_field_and_the_result_says_what_is_left():
    env = Rule(lambda x, a, rng: (0, 10 * a + rng.random(), True), 1, 12)
    found = compare({a: [a] for a in range(12)}, env, by="episode_return", tolerance=50, seed=0)
    counts = [run.n_episodes for run in found.results.values()]
    assert 0.95 ** counts[-1] < 0.025 / 11 and 0.025 / 2 < 0.95 ** counts[0] < 0.025
    assert (1 - found.unseen_share) ** counts[0] == pytest.approx(0.025)
    assert "A rare outcome" in str(found) and "5% of episodes" in str(found)


def test_too_small_a_budget_to_rule_out_a_crash_names_no_winner():
    env = Rule(lambda x, a, rng: (0, 10 * a + rng.random(), True), 1)
    found = compare({0: [0], 1: [1]}, env, by="episode_return", tolerance=1, n_episodes=20)
    assert found.best is None and "72 episodes" in found.notes[0]


def test_a_known_range_needs_no_least_number_of_episodes():
    found = compare(ARMS, Bandit([1, 0, 0, 0]), by="success_rate", tolerance=0.5, seed=0)
    assert (found.best, found.unseen_share, found.n_steps) == (0, 0, 40)


@pytest.mark.parametrize("options", [{}, {"n_envs": 4}, {"state_fn": lambda _: 0}])
def test_a_policy_that_has_finished_no_episode_is_not_out(options):
    def rule(state, action, rng):  # They are worth 1, and 1000 * 0.99**549 = 4.
        last = state == 549
        return min(state + 1, 549), 1000 * last * action + (state == action == 0), last

    policies = {x: lambda _, x=x: x for x in (0, 1)}
    found = compare(policies, lambda: Rule(rule, 550), tolerance=0.1, n_steps=6000, **options)
    assert 1 in found.contenders and found.best != 0


def warming(shown):
    """It never ends. Action 0 pays 0.9 a step, and action 1 pays 1 after 100 steps of nothing."""

    def rule(state, action, rng):
        return min(state + 1, 100), (state == 100 if action else 0.9) + rng.normal(0, 0.1), False

    space, show = {
        "clock": (gym.spaces.Discrete(101), int),
        "nothing": (gym.spaces.Discrete(1), lambda _: 0),
        "float": (gym.spaces.Box(0, 100, (1,)), lambda x: np.array([x], np.float32)),
    }[shown]
    return gym.wrappers.TransformObservation(Rule(rule, 101), show, space)


@pytest.mark.parametrize("shown", ["clock", "nothing", "float"])
@pytest.mark.parametrize("tolerance", [None, 0.02])
@pytest.mark.parametrize("resets", ["n_envs", "n_jobs", "one instance"])
def test_our_own_resets_do_not_count_against_an_average_reward(shown, tolerance, resets):
    env = warming(shown) if resets == "one instance" else functools.partial(warming, shown)
    options = {"n_envs": {"n_envs": 8}, "n_jobs": {"n_jobs": 2}}.get(resets, {})
    options |= {"by": "average_reward", "n_steps": 60_000 if tolerance else 12_000, "seed": 0}
    with joblib.parallel_config("threading"):
        policies = {x: lambda _, x=x: x for x in (0, 1)}
        found = compare(policies, env, tolerance=tolerance, **options)
    assert found.best == 1 and abs(found.estimates[1].value - 1) < Z * found.estimates[1].stderr


def test_rounds_go_on_unless_the_policies_share_an_environment():
    def resets(make):
        spies = []
        options = {"tolerance": 0.01, "n_steps": 2000, "seed": 0}
        found = compare(
            {"a": RIGHT, "b": RIGHT}, lambda: spies.append(make()) or spies[-1], **options
        )
        events = [event for spy in set(spies) for event in spy.events if any(spy.events)]
        assert sum(map(bool, events)) == found.n_steps > 2000
        return events

    assert resets(lambda: Spy(gym.make(RIVER))).count(()) == 2
    shared = Spy(gym.make(RIVER))
    assert resets(lambda: shared).count(()) > 6


@pytest.mark.parametrize("by", ["value", "episode_return", "success_rate", "average_reward"])
@pytest.mark.parametrize("pay", [0, 1])
def test_a_race_between_policies_that_never_vary_ends(by, pay):
    env = Rule(lambda x, a, rng: (1, pay * x, x == 1), 2, info=lambda _: {"is_success": pay})
    found = compare({0: [0, 0], 1: [1, 1]}, env, by=by, tolerance=0.05, seed=0)
    assert found.best is not None and found.n_steps < 3000


def test_a_race_that_no_steps_could_decide_stops_early_and_says_why():
    found = compare(ARMS, Bandit([0.9, 0.5, 0.1, 0]), tolerance=0.1, estimator="td", seed=0)
    assert found.best is None and found.n_steps < 20_000 and codes(found) == ["in_doubt"]


def test_a_race_stops_once_its_intervals_have_stopped_narrowing():
    def rule(state, action, rng):
        return rng.random(1, np.float32), action + rng.normal(), False

    env = Rule(rule, gym.spaces.Box(0, 1, (1,)), first=lambda rng: rng.random(1, np.float32))
    policies, env = {x: lambda _, x=x: x for x in (0, 1)}, gym.wrappers.TimeLimit(env, 5)
    found = compare(policies, env, tolerance=0.1, seed=0)
    assert found.best is None and found.n_steps < 30_000 and "time limit" in found.notes[0]


def test_intervals_that_still_fill_a_declared_range_do_not_stop_a_race():
    options = {"interval": "guaranteed", "return_range": (0, 40), "tolerance": 10, "gamma": 0.95}
    assert compare({"up": RIGHT, "any": "random"}, RIVER, seed=0, **options).best is not None


def test_under_a_state_fn_no_rival_gets_all_the_steps():
    policies = {"lean": lambda x: int(x[2] > 0), "random": "random"}
    options = {"state_fn": lambda x: int(x[2] > 0), "tolerance": 2, "n_steps": 20_000, "seed": 0}
    found = compare(policies, POLE, **options)
    assert found.best == "lean" and found.n_steps < 20_000


def test_a_wrong_pick_is_rare_and_the_winners_interval_covers():
    runs = []
    for rng in map(np.random.default_rng, range(40)):
        rates = rng.permutation([0.65, 0.349, 0.349, 0.349])
        options = {"by": "success_rate", "tolerance": 0.3, "keep_steps": 0}
        runs.append(outcome(ARMS, Bandit(rates), rates, rng, **options))
    _, wrong, undecided, missed, *_ = np.sum(runs, axis=0)
    assert not undecided
    assert_rate_at_most(wrong, 40, 0.05)
    assert_rate_at_most(missed, 40, 0.05)


def test_a_winner_that_seldom_fails_may_fail_as_badly_as_the_others():
    def rule(state, action, rng):  # The first arm often loses 1, and rarely 100.
        draw = rng.random()
        return 0, 100 * (draw > 0.02) - (draw > 0.8) if action == 0 else 30 * draw, True

    options = {"by": "episode_return", "tolerance": 20}
    races = [compare({0: [0], 1: [1]}, Rule(rule, 1), seed=x, **options) for x in range(30)]
    assert_rate_at_most(sum(not race.estimates[0].low <= 97.8 for race in races), 30, 0.025)


def test_the_leaders_interval_reaches_lower_only_if_it_may_have_been_lucky():
    options = {"by": "episode_return", "n_episodes": 200, "seed": 0}
    tied, clear = (compare(ARMS, Bandit([x, 0.5, 0.5, 0.5]), **options) for x in (0.5, 0.95))
    leader = tied.contenders[0]
    assert tied.estimates[leader].low < tied.results[leader].episode_return.low
    assert clear.estimates[0] == clear.results[0].episode_return


@pytest.mark.parametrize("cap", [{"n_steps": 300}, {"n_episodes": 300}])
def test_when_the_budget_runs_out_the_contenders_are_left(cap):
    env = Bandit([0.9, 0.9, 0, 0])
    found = compare(ARMS, env, by="episode_return", tolerance=0.001, seed=0, **cap)
    assert found.best is None and set(found.contenders) == {0, 1} and codes(found) == ["undecided"]
    assert max(found.results[x].n_steps for x in (0, 1)) == 300 and "Contenders: " in str(found)


def test_min_steps_holds_a_race_back_only_if_given():
    def fewest(**options):
        found = compare(ARMS, Bandit([1, 0, 0, 0]), by="success_rate", tolerance=0.5, **options)
        return min(run.n_steps for run in found.results.values())

    assert fewest() < 100 and fewest(min_steps=500) >= 500


@pytest.mark.parametrize("by", ["value", "episode_return"])
def test_on_continuous_observations(by, capsys):
    policies = {"steady": lambda x: int(x[2] + x[3] > 0), "random": "random"}
    found = compare(policies, POLE, by=by, tolerance=20, progress_bar=True, seed=0)
    assert found.best == "steady" and found.results["steady"].n_episodes < 80
    assert "step" in capsys.readouterr().err


def test_the_average_reward_without_states():
    def rule(state, action, rng):
        return rng.random(1, np.float32), action + rng.normal(), False

    env = Rule(rule, gym.spaces.Box(0, 1, (1,)), first=lambda rng: rng.random(1, np.float32))
    options = {"by": "average_reward", "n_steps": 4000, "confidence": SURE, "seed": 0}
    found = compare({x: lambda _, x=x: x for x in (0, 1)}, env, **options)
    assert found.best == 1
    assert_covers(found.difference(1, 0), 1)


def test_where_the_time_limit_leaves_values_undecided_the_note_names_a_way():
    def rule(state, action, rng):
        return rng.random(1, np.float32), action + rng.normal(), False

    env = Rule(rule, gym.spaces.Box(0, 1, (1,)), first=lambda rng: rng.random(1, np.float32))
    policies, env = {x: lambda _, x=x: x for x in (0, 1)}, gym.wrappers.TimeLimit(env, 20)
    found = compare(policies, env, n_steps=2000, seed=0)
    assert found.best is None and "by='discounted_return'" in found.notes[0]
    assert compare(policies, env, by="discounted_return", n_steps=2000, seed=0).best == 1


def test_twenty_policies_are_ranked_on_one_screen():
    rates = np.random.default_rng(0).random(20)
    found = compare({i: [i] for i in range(20)}, Bandit(rates), n_steps=300, seed=0)
    lines = str(found).splitlines()
    shown = [found.estimates[int(line.split()[0])].value for line in lines[4:24]]
    assert len(lines) <= 32 and shown == sorted(shown, reverse=True)


def test_pooled_values_are_right_and_sharper():
    best = optimal(LAKE).argmax(1)
    policies = {**lake_policies(), "twin": best.tolist(), "function": lambda s: best[s]}
    own, pooled = (
        compare(policies, LAKE, n_steps=4000, pool=x, confidence=SURE, seed=0) for x in (0, 1)
    )
    exact = {name: exact_values(policy, LAKE).start.value for name, policy in policies.items()}
    for name in policies:
        assert_covers(pooled.estimates[name], exact[name])
    assert_covers(pooled.difference("best", "wrong in 9"), exact["best"] - exact["wrong in 9"])
    assert pooled.estimates["twin"].stderr < 0.75 * own.estimates["twin"].stderr
    for name in ("twin", "function"):
        assert pooled.difference("best", name).value == pooled.difference("best", name).high == 0
    assert pooled.n_steps == 20_000


class Reaching(gym.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"is_success": outcome[1] > 0}


@pytest.mark.parametrize("by", ["episode_return", "success_rate"])
def test_pooled_episodes_are_right_within_the_time_limit_and_sharper(by):
    policies, env = lake_policies(), Reaching(gym.make(LAKE, max_episode_steps=30))
    policies |= {"twin": policies["best"].tolist()}
    options = {"by": by, "n_steps": 6000, "confidence": SURE, "seed": 0}
    own, pooled = (compare(policies, env, pool=x, **options) for x in (False, True))
    exact = {x: exact_values(policies[x], LAKE, horizon=30).episode_return for x in policies}
    for name in policies:
        assert_covers(pooled.estimates[name], exact[name])
    assert_covers(pooled.difference("best", "wrong in 9"), exact["best"] - exact["wrong in 9"])
    assert pooled.estimates["twin"].stderr < 0.75 * own.estimates["twin"].stderr
    assert pooled.difference("best", "twin").value == 0 and "pooled steps" in str(pooled)


@pytest.mark.parametrize("terminates", [True, False])
def test_a_success_that_was_decided_earlier_is_not_pooled(terminates):
    def rule(state, action, rng):
        if state == 0:
            env.won = rng.random() < [0.2, 0.8][action]
        return 1, 0, terminates and state == 1

    env = Rule(rule, 2, info=lambda _: {"is_success": env.won})
    options = {"by": "success_rate", "pool": True, "tolerance": 0.1, "confidence": SURE, "seed": 0}
    found = compare({"poor": [0, 0], "good": [1, 0]}, gym.wrappers.TimeLimit(env, 2), **options)
    assert found.best == "good" and codes(found) == ["not_pooled"]
    assert_covers(found.difference("good", "poor"), 0.6)


def test_returns_are_not_pooled_where_the_time_limit_varies():
    class Impatient(gym.Wrapper):
        def step(self, action):
            state, reward, terminated, _, info = self.env.step(action)
            return state, reward, terminated, self.np_random.random() < 0.1, info

    options = {"by": "episode_return", "n_steps": 2000, "seed": 0}
    found = compare(lake_policies(), Impatient(gym.make(LAKE)), pool=True, **options)
    assert "not_pooled" in codes(found)
    assert found.estimates["random"].value == found.results["random"].episode_return.value


def test_a_pooled_differences_standard_error_is_its_spread_over_runs():
    def value(model, policy):
        table = PolicyTable({state: {action: 1.0} for state, action in enumerate(policy)}, {})
        return Valuation(model, table, 0.9)

    policies, found = ([0] * 30, [0] * 20 + [1] * 10), []
    for rng in map(np.random.default_rng, range(150)):
        run = actions.sample(actions.RANDOM_MDP, policies[0], 0.6, 5000, rng)
        model = EmpiricalMDP.of(run._steps)
        found.append(difference(*(value(model, policy) for policy in policies), 0.95))
    spread = np.std([x.value for x in found])
    assert np.mean([x.stderr for x in found]) == pytest.approx(spread, rel=Z / np.sqrt(2 * 150))


def test_a_policy_with_masks_is_pooled_by_what_it_does():
    class Masked:
        def predict(self, observation, action_masks):
            return np.argmax(action_masks * np.arange(1, 4), axis=-1), None

    env = Rule(lambda x, a, rng: (1 - x, a + rng.normal(), x == 1), 2, 3)
    env.action_masks = lambda: np.array([True, True, env.state == 1])
    options = {"gamma": 1, "n_steps": 2000, "confidence": SURE, "seed": 0}
    found = compare({"masked": Masked(), "free": [2, 2]}, env, pool=True, **options)
    assert_covers(found.estimates["masked"], 3)


@pytest.mark.parametrize(
    "policies", [{"up": [1] * 6, "any": "random"}, {"up": lambda _: 1, "down": lambda _: 0}]
)
def test_where_states_are_not_markov_each_policy_keeps_its_own_steps(policies):
    options = {"state_fn": lambda s: s if s in (0, 5) else 1, "n_steps": 20_000, "seed": 0}
    found = compare(policies, RIVER, pool=True, **options)
    assert "not_pooled" in codes(found) and found.estimates["up"] == found.results["up"].start


def test_what_a_state_fn_hides_is_not_pooled_once_one_run_has_shown_it():
    def side(observation):
        return int(observation[2] > 0)

    options = {"state_fn": side, "tolerance": 2, "n_steps": 2000, "confidence": SURE, "seed": 0}
    found = compare({"lean": side, "random": "random"}, POLE, pool=True, **options)
    assert "not_pooled" in codes(found)
    assert_covers(found.estimates["lean"], evaluate(side, POLE, n_steps=20_000, seed=1).start.value)


def test_a_function_with_memory_is_not_pooled():
    route = itertools.cycle([1, 1, 2, 2, 1, 2])
    policies = {"route": lambda _: next(route), "random": "random"}
    found = compare(policies, gym.make(LAKE, is_slippery=False), pool=True, n_steps=600, seed=0)
    assert "not_pooled" in codes(found) and "route acts otherwise" in found.notes[0]


def test_a_function_need_not_know_the_states_that_only_others_come_to():
    policies = {"left": {0: 0, 4: 0, 8: 0, 12: 0}.__getitem__, "random": "random"}
    found = compare(policies, LAKE, pool=True, n_steps=2000, seed=0)
    assert found.estimates["left"].value == 0 and "not_pooled" not in codes(found)


def test_random_actions_of_several_parts_are_pooled():
    env = Rule(lambda x, a, rng: (0, a + rng.normal(), True), 1, 4)
    env = gym.wrappers.TransformAction(env, np.sum, gym.spaces.MultiDiscrete([2, 3]))
    policies = {"top": lambda _: np.array([1, 2]), "random": "random"}
    found = compare(policies, env, pool=True, n_steps=1000, confidence=SURE, seed=0)
    assert found.best == "top" and not found.notes
    assert_covers(found.estimates["random"], 1.5)


class Forgetful:
    def predict(self, observation, state=None):
        return 0, 1


@pytest.mark.parametrize(
    ("policy", "env", "options", "message"),
    [
        (Seeds([RIGHT, RIGHT]), RIVER, {"tolerance": 1}, "tolerance.*'b' is Seeds"),
        (RIGHT, RIVER, {"tolerance": 0}, "tolerance.*got 0"),
        (RIGHT, RIVER, {"tolerance": 1, "precision": 1}, "precision=1"),
        (RIGHT, RIVER, {"pool": True, "by": "average_reward"}, "by='average_reward'"),
        (RIGHT, RIVER, {"pool": True, "by": "episode_return", "paired": True}, "paired=True"),
        (Forgetful(), RIVER, {"pool": True}, "memory.*'b'"),
        ("random", POLE, {"pool": True}, "discrete states"),
        ("random", "Pendulum-v1", {"pool": True, "state_fn": len}, "discrete states and actions"),
        (RIGHT, RIVER, {"by": "average_reward", "paired": True}, "paired"),
        (RIGHT, gym.make(RIVER), {"n_envs": 2}, "n_envs=2"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(policy, env, options, message):
    with pytest.raises(ValueError, match=message):
        compare({"a": "random", "b": policy}, env, **options)


def test_ctrl_c_gives_the_race_so_far():
    calls = iter(range(1500, -(10**6), -1))

    def policy(state):
        if not next(calls):
            signal.raise_signal(signal.SIGINT)
        return 1

    with pytest.raises(Interrupted) as stop:
        compare({"a": policy, "b": RIGHT}, RIVER, tolerance=0.01, seed=0)
    found = stop.value.result
    assert found.best is None and found.results["a"].n_steps == 1500


def test_n_envs_is_a_vector_environment_of_copies():
    envs = gym.make_vec(TAXI, 3, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
    policy = optimal(TAXI, 0.1)
    assert_same(
        evaluate(policy, TAXI, n_envs=3, n_steps=900, seed=0),
        evaluate(policy, envs, n_steps=900, seed=0),
    )


def test_under_a_state_fn_a_short_race_is_not_pooled():
    options = {"state_fn": lambda state: -state, "n_steps": 3000, "tolerance": 0.3, "seed": 0}
    policies = {"best": lambda state: optimal(LAKE)[state].argmax(), "up": lambda _: 3}
    pooled, own = (compare(policies, LAKE, pool=x, **options) for x in (True, False))
    assert pooled.to_dict() == own.to_dict()


def test_a_printout_gives_a_reason_once():
    found = compare({"a": RIGHT, "b": "random"}, RIVER, gamma=0.999, n_steps=300, seed=0)
    assert "short_run" in codes(found.results["a"])
    assert " ".join(str(found).split()).count("5,000 steps") == 1


@pytest.mark.parametrize("how", [{}, {"tolerance": 0.05}, {"pool": True}])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": lambda gamma: LoopEstimator(gamma, window=500), "n_jobs": 2}, "must merge"),
        ({"deterministic": "no"}, "deterministic"),
        ({"min_steps": -1}, "min_steps"),
    ],
)
def test_a_race_refuses_what_a_plain_comparison_does(how, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare({"a": [0] * 16, "b": "random"}, "FrozenLake-v1", n_steps=2000, **how, **options)
