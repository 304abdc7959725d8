import enum

import numpy as np
import pytest
from gymnasium import spaces

from gym_loop import LoopEstimator, RecordStateValues, Trajectory, evaluate
from gym_loop._steps.states import fingerprint
from tests.support import CHAIN_VALUES, Chain, act_randomly, values_of

Colour = enum.IntEnum("Colour", ["RED", "GREEN", "BLUE"])

SPACES = {
    "Discrete from -1": (spaces.Discrete(4, start=-1), lambda s: np.int64(s - 1), -1),
    "MultiDiscrete": (spaces.MultiDiscrete([4, 2]), lambda s: np.array([s, 1]), (0, 1)),
    "MultiBinary": (spaces.MultiBinary(2), lambda s: np.array(divmod(s, 2), np.int8), (0, 0)),
    "Box": (spaces.Box(0, 3, (1, 2), np.uint8), lambda s: np.uint8([[s, 3]]), ((0, 3),)),
    "Text": (spaces.Text(2), lambda s: f"s{s}", "s0"),
    "Tuple": (spaces.Tuple([spaces.Discrete(4)] * 2), lambda s: (s, np.int32(1)), (0, 1)),
    "nested": (
        spaces.Dict(b=spaces.Tuple([spaces.Discrete(4)]), a=spaces.Dict(c=spaces.Text(1))),
        lambda s: {"b": (s,), "a": {"c": "x"}},
        (("a", (("c", "x"),)), ("b", (0,))),
    ),
}


@pytest.mark.parametrize(("space", "show", "first"), SPACES.values(), ids=SPACES)
def test_every_discrete_space_gives_plain_states(space, show, first):
    result = act_randomly(RecordStateValues(Chain(space, show), 0.5), 6).estimate()
    assert {s: result[show(s)].value for s in range(3)} == CHAIN_VALUES
    assert repr(next(iter(result))) == repr(first)


@pytest.mark.parametrize(
    "forms",
    [
        [3, np.int64(3), np.uint8(3), np.array(3), 3.0, np.float32(3), Colour.BLUE],
        [1, True, np.True_],
        [(1, 2), [1, 2], np.array([1, 2]), np.array([1, 2], np.int8), (np.array(1), 2.0)],
        [{"a": 1, "b": (2,)}, {"b": np.array([2]), "a": np.int16(1)}],
        ["left", np.str_("left"), np.array("left")],
    ],
)
def test_equal_observations_are_one_state(forms):
    estimator = LoopEstimator(0.5)
    for form in forms:
        estimator.update(form, 1, form, terminated=True)
    result = estimator.estimate()
    assert [repr(state) for state in result] == [repr(next(iter(result)))]
    assert {result[form].count for form in forms} == {len(forms)}


def test_different_observations_stay_apart():
    forms = [1, "1", (1,), 1.5, [[1, 2]], [1, 2], [[1], [2]], 2**63, 2**63 + 1, "", ()]
    estimator = LoopEstimator(0.5)
    estimator.update_batch(forms, range(len(forms)), forms, [True] * len(forms))
    assert [estimator.value(form) for form in forms] == list(range(len(forms)))
    assert len(estimator.estimate()) == len(forms)


def test_large_integers_stay_apart_in_columns_of_mixed_type():
    big = np.array([2**63, 2**63 + 1], dtype=np.uint64)
    estimator = LoopEstimator(0.5)
    estimator.update_batch(big, [1, 2], np.array([0, 0]), [1, 1])
    assert [estimator.value(state) for state in big] == [1, 2]


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, 1), spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Box(0, 1)]))],
)
def test_a_continuous_space_needs_state_fn(space):
    space.seed(0)
    with pytest.raises(ValueError, match="state_fn=tuple"):
        RecordStateValues(Chain(space, lambda _: space.sample())).reset()


def test_state_fn_makes_a_continuous_space_discrete():
    env = Chain(spaces.Box(0, 1), lambda s: np.float32([s / 4 + 0.01]))
    env = RecordStateValues(env, 0.5, state_fn=lambda x: int(x[0] * 4))
    assert values_of(act_randomly(env, 3)) == CHAIN_VALUES


def test_kept_steps_tell_the_observations_under_a_state_fn_apart():
    options = {"n_steps": 3000, "seed": 0}
    plain = evaluate("random", "FrozenLake-v1", **options).trajectory._steps
    rows = evaluate("random", "FrozenLake-v1", state_fn=lambda s: s // 4, **options)
    marks = np.array([0, *map(fingerprint, plain.state_names[1:])])
    assert plain.observed is None and len(set(marks)) == len(marks)
    np.testing.assert_array_equal(
        rows.trajectory._steps.observed.T, [marks[plain.state], marks[plain.next_state]]
    )


def test_a_state_that_a_note_abbreviates_can_be_looked_up():
    """A stuck policy shows a long observation, which the note on the trap names."""
    boards = np.eye(100, dtype=int)
    run = Trajectory(
        [boards[0], *[boards[1].copy() for _ in range(30)]],
        [1] * 31,
        [boards[1].copy() for _ in range(31)],
        terminated=[True] + [False] * 30,
    )
    result = run.estimate(0.9)
    (note,) = [note for note in result.notes if note.code == "trap"]
    columns = result.columns()
    named = [
        x for x, label in zip(columns["state"], columns["label"], strict=True) if label in note
    ]
    assert named == [tuple(boards[1].tolist())] and "columns()" in note
