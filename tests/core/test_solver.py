import numpy as np
import pytest

from gym_loop._base.arrays import strong_components
from gym_loop._solve.solver import Solver


def links(shape, n):
    rng, states = np.random.default_rng(0), np.arange(n)
    if shape == "random":
        return np.repeat(states, 4), rng.integers(n, size=4 * n), np.full(4 * n, 0.25)
    order = rng.permutation(n)
    if shape == "ring":
        return order, np.roll(order, 1), np.ones(n)
    neighbours = np.clip(np.append(states - 1, states + 1), 0, n - 1)
    return order[np.tile(states, 2)], order[neighbours], np.full(2 * n, 0.5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gamma", [0.5, 0.9999])
@pytest.mark.parametrize("n", [50, 20_000])
@pytest.mark.parametrize("shape", ["random", "ring", "walk"])
def test_it_recovers_a_known_solution(shape, n, gamma, transposed):
    rows, columns, weights = links(shape, n)
    truth = np.random.default_rng(1).normal(size=n) * 1e-12
    into, out_of = (columns, rows) if transposed else (rows, columns)
    rhs = truth - gamma * np.bincount(into, weights * truth[out_of], n)
    found = Solver(n, rows, columns, gamma * weights).solve(rhs, transposed=transposed)
    # The residual of 1e-12 can grow by 1/(1 − γ), in each of n entries when transposed.
    assert np.abs(found - truth).max() <= 1e-7 * np.abs(truth).max()


@pytest.mark.parametrize("n", [201, 1201])
def test_entries_of_the_inverse_undo_the_matrix(n):
    rows, columns, weights = links("random", n)
    matrix = np.eye(n)
    np.subtract.at(matrix, (rows, columns), 0.99 * weights)
    every_entry = np.indices((n, n)).reshape(2, -1)
    inverse = Solver(n, rows, columns, 0.99 * weights).inverse_entries(*every_entry).reshape(n, n)
    # Rounding grows by the condition number, 2/(1 − γ), in each of n terms.
    assert np.abs(matrix @ inverse - np.eye(n)).max() <= 200 * n * np.finfo(float).eps


def test_one_edge_among_many_joins_two_components():
    rng, first = np.random.default_rng(0), np.repeat([0, 10, 20], 5000)
    sources, targets = first + rng.integers(10, size=(2, len(first)))
    sources[1:4], targets[1:4] = [0, 10, 10], [10, 0, 20]  # A sample of the edges misses these.
    found, truth = strong_components(31, sources, targets), np.repeat([0, 1, 2], [20, 10, 1])
    assert ((found == found[:, None]) == (truth == truth[:, None])).all()
