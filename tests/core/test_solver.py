import numpy as np
import pytest

from gym_loop._core.solver import Solver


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
