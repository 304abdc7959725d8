"""Notes have codes, and what rests on a doubtful estimate goes by those."""

import json
import re
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
import pytest

import gym_loop
from gym_loop import compare, evaluate, evaluate_actions
from gym_loop._base.notes import CODES
from testbed.envs import LAKE, RIGHT, RIVER, Rule, optimal
from tests.support import CLONES, SURE, assert_covers, codes

ROOT = Path(__file__).parents[1]


def test_the_manual_lists_each_code_with_what_it_doubts():
    table = (ROOT / "docs/notes.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| ([^|]*) ?\|", table, re.M)
    assert {code: tuple(re.findall(r"\w+", doubts)) for code, doubts in rows} == CODES


def test_every_code_is_given_somewhere():
    paths = [path for path in ROOT.glob("gym_loop/**/*.py") if path.name != "notes.py"]
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    assert [code for code in CODES if f'"{code}"' not in source] == []


@pytest.mark.parametrize("clone", CLONES)
def test_a_note_is_text_and_keeps_its_code(clone):
    result = clone(evaluate(RIGHT, RIVER, gamma=0.999, n_steps=300, seed=0))
    assert all(isinstance(note, str) for note in result.notes) and "short_run" in codes(result)
    data = json.loads(json.dumps(result.to_dict()))
    assert (data["notes"], data["note_codes"]) == (list(result.notes), codes(result))


def test_workers_that_repeat_each_other_are_refused():
    class SameSeed(gym.Wrapper):
        def reset(self, **options):
            return self.env.reset(seed=0)

    with joblib.parallel_config(backend="threading"), pytest.raises(ValueError, match="own seed"):
        evaluate(RIGHT, SameSeed(gym.make(RIVER)), n_jobs=2, precision=5, seed=0)


def test_a_policy_whose_episode_never_ends_does_not_win_by_those_that_did():
    def rule(state, action, rng):
        if state == 1 or (action == 1 and rng.random() < 0.05):
            return 1, -1, False
        return 0, (-2 if action else -5) + rng.normal(), True

    both = {"safe": [0, 0], "sticks": [1, 1]}
    for seed in range(5):
        found = compare(both, Rule(rule, 2), by="discounted_return", n_steps=2000, seed=seed)
        assert found.best is None and {"in_doubt", "no_episodes"} & set(codes(found))


@pytest.mark.parametrize(
    ("options", "code"),
    [({"estimator": "td"}, "in_doubt"), ({}, "undecided"), ({"by": "success_rate"}, "no_episodes")],
)
def test_a_comparison_with_no_winner_says_why(options, code):
    twins = dict.fromkeys("ab", optimal(LAKE))
    found = compare(twins, LAKE, n_steps=3000, confidence=SURE, seed=0, **options)
    assert found.best is None and codes(found) == [code]


def test_names_that_json_would_spell_alike_are_all_kept():
    found = compare(dict.fromkeys([(1, 2), "(1, 2)", 1, "1"], "random"), LAKE, n_steps=10)
    assert len(json.loads(json.dumps(found.to_dict()))["results"]) == 4


def test_start_states_are_counted_once_each():
    env = Rule(
        lambda state, action, rng: (state, rng.random(), False), first=lambda r: r.integers(2)
    )
    result = evaluate([0] * 4, gym.wrappers.TimeLimit(env, 50), gamma=0.5, n_episodes=25, seed=0)
    (note,) = [note for note in result.notes if note.code == "few_starts"]
    assert "25 episodes" in note and "2 start states" in note


def test_an_unbounded_gain_is_called_so():
    env = Rule(lambda state, action, rng: (0, 1 + rng.random(), action == 0), 1)
    found = evaluate_actions([0], env, gamma=1, n_steps=2000, seed=0)
    assert found.mistakes[0].gain == np.inf and "unbounded" in str(found)


def test_no_value_at_gamma_1_is_explained():
    assert "no_termination" in codes(evaluate_actions(RIGHT, RIVER, gamma=1, n_steps=2000, seed=0))


def test_results_without_states_differ_by_their_start_values():
    one, same, other = (evaluate("random", "CartPole-v1", n_steps=300, seed=x) for x in (0, 0, 1))
    assert one == same and one != other


@pytest.mark.parametrize("found_in", [None, lambda state: divmod(state, 4)])
@pytest.mark.parametrize("run_in", [None, lambda state: -state])
def test_an_improved_policy_keeps_its_corrections_under_any_state_fn(found_in, run_in):
    table = optimal(LAKE).argmax(1)
    table[9] = 0
    found = evaluate_actions(lambda s: table[s], LAKE, state_fn=found_in, n_steps=30_000, seed=0)
    result = evaluate(
        found.improved, LAKE, state_fn=run_in, n_steps=20_000, confidence=SURE, seed=1
    )
    assert_covers(result.start, gym_loop.exact_values(optimal(LAKE), LAKE).start.value)


def test_an_untried_action_is_traced_to_the_states_that_the_policy_reaches():
    run = gym_loop.Trajectory(
        list("acab"), [0, 1, 0, 2], list("ccbb"), [False, True] * 2, actions=["up", *["go"] * 3]
    )
    found = run.action_values(0.9, {"a": "go", "b": "wait", "c": "wait"})
    assert found.notes[0].endswith("never tried in 1 state that it reaches ('b').")


def test_notes_on_chosen_states_name_them():
    estimator = gym_loop.LoopEstimator(0.5, states=range(9))
    estimator.update_batch([0] * 99 + [1] * 3, np.arange(102) % 3, [0] * 98 + [1] * 4)
    notes = {note.code: note for note in estimator.estimate().notes}
    assert "7 states of those in states= (2, 3, 4, 5 and 3 more)." in notes["unvisited"]
    assert "under 50 visits" in notes["few_segments"]


@pytest.mark.parametrize("varies", [False, True])
def test_a_state_with_several_masks_is_told_of(varies):
    env = Rule(lambda state, action, rng: (0, action + rng.random(), True), 1)
    env.action_masks = lambda: [True, not varies or env.np_random.random() < 0.5]
    assert ("masks_vary" in codes(evaluate_actions([0], env, n_steps=300, seed=0))) == varies
