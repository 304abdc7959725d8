"""Hard problems with known answers. Each makes the steps of one run from a random generator."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gym_loop import MarkovRewardProcess, Trajectory, evaluate, exact_values
from testbed.envs import CLIFF, LAKE, RIVER, TAXI, optimal
from testbed.problems import Problem


@dataclass
class Hard:
    """``return_range`` is given where no data could tell, to show that it rescues the interval."""

    run: Callable
    start: float
    gamma: float = 0.99
    values: dict = field(default_factory=dict)
    return_range: tuple | None = None


def walk(rng, n_steps, first, move, limit=None):
    """``move(hidden, age)`` gives the reward, what is hidden next, and whether that terminates."""
    rows, hidden, age = [], first(), 0
    for _ in range(n_steps):
        reward, after, terminated = move(hidden, age)
        age += 1
        rows.append((hidden[0], reward, after[0], terminated, age == limit))
        hidden, age = (first(), 0) if terminated or age == limit else (after, age)
    return Trajectory(*map(np.array, zip(*rows, strict=True)))


def chain(transitions, rewards, n_steps, gamma, limit=None, start=None, noise=0.0, **others):
    process = MarkovRewardProcess(transitions, rewards, start)
    values, bounds = process.values(gamma), np.cumsum(transitions, axis=1)

    def run(rng):
        def move(hidden, age):
            after = int(np.searchsorted(bounds[hidden[0]], rng.random() * (1 - 1e-12)))
            return rewards[hidden[0]] + noise * rng.normal(), (after,), after == len(rewards)

        return walk(rng, n_steps, lambda: (rng.choice(len(rewards), p=process.start),), move, limit)

    return Hard(run, process.start @ values, gamma, dict(enumerate(values)), **others)


def ring(n):
    return np.roll(np.eye(n), 1, axis=1)


def rare_fall():
    transitions = np.eye(11)
    transitions[:10] = np.column_stack([ring(10) * (1 - 2e-4), np.full(10, 2e-4)])
    return chain(transitions, np.arange(11) < 10, 2000, 0.999, 20, np.full(11, 1 / 11))


def two_clusters(n_steps=1000):
    transitions = np.kron([[0.999, 0.001], [0.001, 0.999]], np.full((5, 5), 0.2))
    return chain(transitions, np.arange(10) // 5, n_steps, 0.99, 5, np.full(10, 0.1), noise=0.3)


def limit_of_one():
    rng = np.random.default_rng(0)
    return chain(rng.dirichlet([0.3] * 100, 100), rng.random(100), 20_000, 0.99, 1, [0.01] * 100)


def trap():
    """A fifth of the episodes lose 1 a step for ever."""
    made = chain([[0.5, 0], [0, 1]], [-1, -1], 5000, 0.5, 10, [0.8, 0.2])
    return Hard(made.run, -np.inf, 1)


def known(problem, n_steps, **others):
    values = {} if problem.aliased else dict(enumerate(problem.values))
    return Hard(
        lambda rng: Trajectory(*problem.sample(n_steps, rng)),
        problem.start_value,
        problem.gamma,
        values,
        **others,
    )


def taking_turns():
    def run(rng):
        rewards = 1 + rng.normal(size=2000)
        return Trajectory(list("aabb") * 500, rewards, list("bbzz") * 500, [0, 0, 1, 1] * 500)

    return Hard(run, 2, 1, {"a": 2, "b": 1})


def stuck_taxi():
    """The best policy, but for one passenger in four it drives north into the wall."""
    policy = optimal(TAXI).argmax(1)
    policy[np.arange(500) // 4 % 5 == 0] = 1

    def run(rng):
        return evaluate(policy, TAXI, n_steps=10_000, seed=int(rng.integers(2**31))).trajectory

    truth = exact_values(policy, TAXI)
    return Hard(run, truth.start.value, values={s: e.value for s, e in truth.items()})


def hidden_coin(rng, n_steps=20_000):
    """A coin at each reset decides the chance of a reward, and the state does not show it."""

    def move(hidden, age):
        return float(rng.random() < hidden[1]), (int(rng.integers(3)), hidden[1]), False

    return walk(rng, n_steps, lambda: (0, rng.choice([0.2, 0.8])), move, 25)


def hidden_clock(rng, n_steps=20_000):
    """Episodes terminate after 8 steps, which the state does not count."""
    return walk(rng, n_steps, lambda: (0,), lambda _, age: (1, (int(rng.integers(3)),), age == 7))


def changed_policy(rng, n_steps=20_000):
    halves = (problem.sample(n_steps // 2, rng) for problem in _BEFORE_AND_AFTER)
    columns = [np.concatenate(parts) for parts in zip(*halves, strict=True)]
    columns[4][n_steps // 2 - 1] = True
    return Trajectory(*columns)


_BEFORE_AND_AFTER = [Problem(LAKE, epsilon=epsilon, limit=100) for epsilon in (0.4, 0)]


def one_state(draw, n_steps, mean, **others):
    def run(rng):
        return Trajectory([0] * n_steps, draw(rng, n_steps), [0] * n_steps, [True] * n_steps)

    return Hard(run, mean, **others)


def merged(problem, shown):
    def run(rng, n_steps=20_000):
        states, rewards, next_states, *flags = problem.sample(n_steps, rng)
        return Trajectory(shown(states), rewards, shown(next_states), *flags)

    return run


def with_rewards(problem, change):
    def run(rng, n_steps=20_000):
        states, rewards, *rest = problem.sample(n_steps, rng)
        return Trajectory(states, change(rng, rewards), *rest)

    return run


CUSTOMER_MOVES = np.array([[0.3, 0.4, 0.05], [0, 0.8, 0.1], [0, 0.05, 0.9]])
CUSTOMER_FEES = np.array([0, 10, 25])
CUSTOMER_VALUES = np.linalg.solve(np.eye(3) - CUSTOMER_MOVES, CUSTOMER_FEES)


def customers(rng, n):
    """A log that follows each for 1 to 4 months, and then stops."""
    users, states, months, parts = np.arange(n), np.zeros(n, int), rng.integers(1, 5, n), []
    for month in range(4):
        after = (rng.random((len(users), 1)) > CUSTOMER_MOVES.cumsum(axis=1)[states]).sum(axis=1)
        parts.append((users, states, CUSTOMER_FEES[states], after == 3))
        stay = (after < 3) & (months[users] > month + 1)
        users, states = users[stay], after[stay]
    return dict(
        zip(
            ("user", "state", "reward", "left"),
            map(np.concatenate, zip(*parts, strict=True)),
            strict=True,
        )
    )


def hard_problems():
    five, lake = np.full((5, 5), 0.2), Problem(LAKE, limit=100)
    return {
        "30 steps at gamma 0.999": chain(ring(20), [0] * 20, 30, 0.999, noise=1),
        "One horizon of steps, rewards near 5": chain(ring(20), [5] * 20, 100, 0.99, noise=1),
        "Six horizons of steps, rewards near 5": chain(ring(20), [5] * 20, 60, 0.9, noise=1),
        "A rare fall into a state that was seen": rare_fall(),
        "Two clusters that rarely meet, limit 5": two_clusters(),
        "Gamma 1, and a fifth start in a trap": trap(),
        "Two users' rows taking turns": taking_turns(),
        "Taxi with a stuck policy": stuck_taxi(),
        "A time limit of 1": limit_of_one(),
        "A hidden clock": Hard(hidden_clock, (1 - 0.99**8) / 0.01),
        "A policy that changed half way": Hard(changed_policy, lake.start_value),
        "FrozenLake 8x8, 500 steps": known(Problem("FrozenLake8x8-v1", limit=200), 500),
        "CliffWalking, a rare slip": known(
            Problem(CLIFF, epsilon=0.004), 2000, return_range=(-10_000, 0)
        ),
        "RiverSwim, random: a reward never seen": known(
            Problem(RIVER, epsilon=1), 2000, return_range=(0, 100)
        ),
        "A termination never seen": chain(
            five * (1 - 1e-4), 0.9 + np.arange(5) / 20, 10_000, 0.99, return_range=(0, 110)
        ),
        "Rewards with a heavy tail": one_state(
            lambda rng, n: np.minimum(rng.pareto(1.1, n), 1e4),
            500,
            (1 - (1 + 1e4) ** -0.1) / 0.1,
            return_range=(0, 1e4),
        ),
    }


def planted_faults():
    river, lake = Problem(RIVER), Problem(LAKE, limit=100)
    return {
        "RiverSwim, the middle merged": merged(river, lambda s: np.array([0, 1, 1, 1, 1, 5])[s]),
        "RiverSwim, in pairs": merged(river, lambda s: s // 2),
        "FrozenLake, by row": merged(lake, lambda s: s // 4),
        "FrozenLake, two states merged": merged(lake, lambda s: np.where(s == 14, 0, s)),
        "Taxi without its destination": merged(Problem(TAXI, 0.1, 200), lambda s: s // 4),
        "A hidden clock": hidden_clock,
        "A coin hidden in each episode": hidden_coin,
        "A policy that changed half way": changed_policy,
    }


def markov_problems():
    def plain(*arguments):
        return merged(Problem(*arguments), lambda states: states)

    river = Problem(RIVER)
    return {
        "RiverSwim": plain(RIVER),
        "RiverSwim, random, limit 20": plain(RIVER, 1, 20),
        "FrozenLake, optimal": plain(LAKE, 0, 100),
        "FrozenLake, random": plain(LAKE, 1, 100),
        "Taxi, ε = 0.1": plain(TAXI, 0.1, 200),
        "CliffWalking, ε = 0.1": plain(CLIFF, 0.1),
        "Noisy rewards": with_rewards(river, lambda rng, r: r + rng.standard_t(2, len(r))),
        "Rare rewards": with_rewards(river, lambda rng, r: 100.0 * (rng.random(len(r)) < 0.002)),
    }
