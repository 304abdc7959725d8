"""A vector step is one call, and gives exactly what its steps give one at a time."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import gym_loop
from gym_loop._steps import cache
from gym_loop._steps.states import to_state
from gym_loop.vector import RecordStateValues
from testbed.walkers import Walkers, spaces_of
from tests.support import (
    CHAIN_VALUES,
    SURE,
    Chain,
    act_randomly,
    assert_covers,
    assert_same,
    values_of,
)

SIDE = 8  # Pictures of this size are packed.


class OneAtATime:
    """Separate walkers, which are reset by hand and fed to an estimator by `update`."""

    def __init__(self, n, shows, limit, mode, estimator):
        self.walkers = [Walkers(1, shows, limit, AutoresetMode.DISABLED, SIDE) for _ in range(n)]
        self.mode, self.estimator = mode, estimator
        self.states, self.over, self.steps = [None] * n, [False] * n, [[] for _ in range(n)]

    def name(self, batch):
        if isinstance(batch, dict):
            return to_state({key: part[0] for key, part in batch.items()})
        return to_state([part[0] for part in batch] if isinstance(batch, tuple) else batch[0])

    def reset(self, i):
        self.estimator.begin_episode(i)
        self.states[i], self.over[i] = self.name(self.walkers[i].reset()[0]), False

    def step(self, i, action):
        if self.over[i]:
            return self.reset(i)
        shown, (reward,), (terminated,), (truncated,), _ = self.walkers[i].step(np.array([action]))
        after = self.name(shown)
        self.estimator.update(self.states[i], reward, after, terminated, truncated, stream=i)
        self.steps[i].append((self.states[i], action, reward, after))
        self.states[i], self.over[i] = None if terminated else after, terminated or truncated
        if self.over[i] and self.mode is AutoresetMode.SAME_STEP:
            self.reset(i)

    def readings(self):
        value, count = self.estimator.value, self.estimator.count
        return np.array([(0, 0) if x is None else (value(x), count(x)) for x in self.states]).T


@pytest.mark.parametrize("mode", AutoresetMode)
@given(
    n=st.integers(1, 6),
    shows=st.sampled_from(list(spaces_of(SIDE))),
    limit=st.sampled_from([None, 3, 11]),
    window=st.sampled_from([None, 40]),
    kind=st.sampled_from([gym_loop.LoopEstimator, gym_loop.ModelBasedEstimator]),
    gamma=st.sampled_from([0.3, 0.9]),
    resets=st.sampled_from([0, 0.1]),
    seed=st.integers(0, 2**32),
)
def test_a_batch_gives_what_its_steps_give_one_at_a_time(
    mode, n, shows, limit, window, kind, gamma, resets, seed
):
    rng, estimator = np.random.default_rng(seed), kind(gamma, window=window)
    envs = RecordStateValues(Walkers(n, shows, limit, mode, SIDE), estimator=estimator)
    each = OneAtATime(n, shows, limit, mode, kind(gamma, window=window))

    def reset(mask):
        envs.reset(options={"reset_mask": mask})
        for i in np.flatnonzero(mask).tolist():
            each.reset(i)

    reset(np.ones(n, bool))
    for actions in rng.choice(4, size=(60, n), p=[0.35, 0.15, 0.35, 0.15]):
        _, _, terminated, truncated, infos = envs.step(actions)
        for i, action in enumerate(actions.tolist()):
            each.step(i, action)
        read = infos["state_value"]
        np.testing.assert_array_equal([read["value"], read["count"]], each.readings())
        mask = (rng.random(n) < resets) | ((terminated | truncated) & (mode is mode.DISABLED))
        if mask.any():
            reset(mask)

    assert_same(estimator.estimate(), each.estimator.estimate(), tolerance=0)
    kept = envs.trajectory._steps
    names, actions = kept.state_names, kept.action_names
    columns = zip(kept.state, kept.action, kept.reward, kept.next_state, strict=True)
    steps = [(names[s], actions[a], reward, names[after]) for s, a, reward, after in columns]
    assert steps == [step for own in each.steps for step in own]


def test_the_cache_starts_afresh_and_tells_equal_bytes_of_other_types_apart(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 2000)
    found, space = cache.StateCache(), spaces.Box(-9, 9, (2,))
    for batch in np.random.default_rng(0).integers(-9, 9, size=(50, 4, 2), dtype=np.int8):
        for same_bytes in (batch, batch.view(np.uint8)):
            assert found.find_all(space, same_bytes, 4) == list(map(to_state, same_bytes))
    for row in np.arange(400).reshape(-1, 2):
        assert found.find(row) == to_state(row) and len(found.states) < 15


def test_whole_numbers_in_a_float_box_are_states():
    def chain():
        return Chain(spaces.Box(0, 3, (1,)), lambda state: np.float32([state]))

    expected = {(state,): value for state, value in CHAIN_VALUES.items()}
    assert values_of(act_randomly(gym_loop.RecordStateValues(chain(), 0.5), 3)) == expected
    result = gym_loop.evaluate("random", chain, gamma=0.5, n_steps=30)
    assert {state: result[state].value for state in expected} == pytest.approx(expected)


def test_a_table_of_probabilities_acts_on_a_batch_as_it_does_on_one():
    table = np.random.default_rng(0).dirichlet([1, 1, 1], size=16)
    table = np.insert(table, 1, 0, axis=1)  # Never up, so that every episode ends.
    options = {"gamma": 0.9, "n_steps": 40_000, "seed": 0, "confidence": SURE}
    result = gym_loop.evaluate(table, Walkers(64, side=4), **options)
    moves, rewards = np.zeros((16, 16)), np.zeros(16)
    for (cell, action), chance in np.ndenumerate(table):
        step = [(1, 0), (-1, 0), (0, 1), (0, -1)][action]
        row, column = np.clip(np.add(divmod(cell, 4), step), 0, 3)
        if row + column >= 6:
            rewards[cell] += chance
        else:
            moves[cell, 4 * row + column] += chance
    assert_covers(result.start, np.linalg.solve(np.eye(16) - 0.9 * moves, rewards)[10])
    kept = result.trajectory._steps
    assert 1 not in kept.action_names
