"""How often intervals hold the truth, and notes and checks speak when they should.

`make coverage` runs it; arguments pick tables by name.
"""

import sys
import warnings
from functools import partial

import numpy as np

from benchmarks import actions, choosing, critic, hidden, learning, returns, training
from benchmarks.tables import repeat, sharpness, table
from gym_loop import MarkovRewardProcess, Seeds, Trajectory, compare, evaluate, read_log
from testbed import zoo
from testbed.envs import CLIFF, LAKE, RIVER, TAXI, Bandit, optimal
from testbed.problems import Problem

SHARP = "half-width / 1.96 RMSE"
KINDS, LENGTHS = ("loop", "model"), (2_000, 20_000)
PROBLEMS = {
    "RiverSwim": Problem(RIVER),
    "FrozenLake, optimal": Problem(LAKE, limit=100),
    "FrozenLake, random": Problem(LAKE, epsilon=1, limit=100),
    "Taxi, ε = 0.1": Problem(TAXI, epsilon=0.1, limit=200),
    "CliffWalking, ε = 0.1": Problem(CLIFF, epsilon=0.1),
}


def score(result, start, values):
    """For the start, then for the states: the intervals, their misses, and their total width."""
    states = [(e, values[state]) for state, e in result.items() if state in values]
    figures = []
    for pairs in ([(result.start, start)], states):
        low, high, truth = np.reshape([(e.low, e.high, true) for e, true in pairs], (-1, 3)).T
        slack = 1e-9 * np.nan_to_num(np.abs(truth), posinf=0)
        missed = (truth < low - slack) | (truth > high + slack)
        figures += [np.sum(high >= low), missed.sum(), np.nansum(high - low)]
    return np.array(figures, dtype=float)


def errs(estimate, truth):
    return estimate.half_width, estimate.value - truth


def covered(intervals, misses, _=None):
    return f"{1 - misses / intervals:.1%}" if intervals else "none"


def usual():
    def run(problem, rng):
        columns, values = problem.sample(max(LENGTHS), rng), dict(enumerate(problem.values))
        runs = [Trajectory(*(column[:n] for column in columns)) for n in LENGTHS]
        results = [run.estimate(problem.gamma, estimator=kind) for kind in KINDS for run in runs]
        return [
            [
                *score(x, problem.start_value, values),
                bool(x.notes),
                *errs(x.start, problem.start_value),
            ]
            for x in results
        ]

    heads = [f"{kind}, {length:,} steps" for kind in KINDS for length in LENGTHS]
    row = table("states / start", *heads, "loop's mean width", "with a note", SHARP)
    for name, problem in PROBLEMS.items():
        runs = repeat(1000, run, problem)
        totals = runs.mean(axis=0)
        cells = [f"{covered(*x[3:6])} / {covered(*x[:3])}" for x in totals]
        long = totals[1]
        row(
            name,
            *cells,
            f"{long[5] / long[3]:.3g} / {long[2] / long[0]:.3g}",
            f"{long[6]:.1%}",
            sharpness(*runs[:, 1, 7:].T),
        )


def stopping():
    def run(problem, precision, min_steps, rng):
        policy, seed = optimal(problem.env_id, problem.epsilon), int(rng.integers(2**31))
        found = evaluate(
            policy, problem.env_id, precision=precision, min_steps=min_steps, seed=seed
        )
        return (
            found.converged,
            found.start.low <= problem.start_value <= found.start.high,
            *errs(found.start, problem.start_value),
        )

    row = table("problem", "precision", "min_steps", "converged", "coverage", SHARP)
    problems = PROBLEMS | {"RiverSwim, random": Problem(RIVER, epsilon=1)}
    for name, precision, min_steps in (
        ("RiverSwim", 1.0, 10_000),
        ("FrozenLake, optimal", 0.02, 10_000),
        ("RiverSwim, random", 0.02, 1_000),
        ("RiverSwim, random", 0.02, 10_000),
    ):
        runs = repeat(100, run, problems[name], precision, min_steps)
        shares = runs[:, :2].mean(axis=0)
        row(
            name,
            precision,
            f"{min_steps:,}",
            *(f"{share:.0%}" for share in shares),
            sharpness(*runs[:, 2:].T),
        )


def hard():
    def run(problem, declared, rng):
        steps, figures = problem.run(rng), []
        for kind in KINDS:
            result = steps.estimate(problem.gamma, estimator=kind, return_range=declared)
            scores, withheld = (
                score(result, problem.start, problem.values),
                np.isnan(result.start.value),
            )
            figures.append([*scores, withheld, *errs(result.start, problem.start)])
        return figures

    row = table("loop / model", "coverage", "width", "withheld", "states' coverage", SHARP)
    for name, problem in zoo.hard_problems().items():
        for declared in dict.fromkeys([None, problem.return_range]):
            runs = repeat(100, run, problem, declared).swapaxes(0, 1)
            cells = [
                (
                    covered(*x[:3]),
                    f"{x[2] / x[0]:.3g}" if x[0] else "none",
                    f"{x[6]:.0%}",
                    covered(*x[3:6]),
                    sharpness(*own[:, 7:].T),
                )
                for own, x in zip(runs, runs.mean(axis=1), strict=True)
            ]
            title = "The same, with `return_range`" if declared else name
            row(title, *(" / ".join(pair) for pair in zip(*cells, strict=True)))


def markov():
    for title, problems, runs in (
        ("planted fault", zoo.planted_faults(), 50),
        ("Markov problem", zoo.markov_problems(), 200),
    ):
        row = table(title, "runs that fail the check")
        for name, make in problems.items():
            failed = repeat(runs, lambda make, rng: not make(rng).check_markov().passed, make)
            row(name, f"{failed.mean():.1%}")


def comparing():
    def short(rng):
        policies, seed = dict.fromkeys("ab", [1] * 6), int(rng.integers(2**31))
        return compare(policies, RIVER, gamma=0.999, n_steps=30, seed=seed).best is not None

    row = table("equal policies", "runs that name a winner")
    row("30 steps at gamma 0.999", f"{repeat(300, short).mean():.1%}")

    def methods(n, rng):
        """Each training seed gives a policy of its own quality."""
        env, seed = Bandit(rng.beta(5, 5, 2 * n)), int(rng.integers(2**31))
        both = {name: Seeds([[i + n * name] for i in range(n)]) for name in (0, 1)}
        options = {"by": "episode_return", "n_episodes": 100, "keep_steps": 0}
        return compare(both, env, seed=seed, **options).best is not None

    for n in (3, 5, 10):
        row(f"two methods, {n} seeds each", f"{repeat(1000, methods, n).mean():.1%}")

    row = table("pairing", "times fewer steps for the same interval")
    for name, env, a, b in (
        ("FrozenLake, ε = 0 and 0.02", LAKE, optimal(LAKE), optimal(LAKE, 0.02)),
        ("Taxi, ε = 0 and 0.02", TAXI, optimal(TAXI), optimal(TAXI, 0.02)),
        (
            "Blackjack, stick from 17 and 18",
            "Blackjack-v1",
            lambda x: x[0] < 17,
            lambda x: x[0] < 18,
        ),
    ):
        run = partial(compare, {"a": a, "b": b}, env, by="episode_return", n_episodes=2000, seed=0)
        apart, paired = (run(paired=x).difference("a", "b").half_width for x in (False, True))
        row(name, f"{(apart / paired) ** 2:.1f}")


def logs():
    def average(make, truth, rng):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = make(rng).average_reward()
            except ValueError:  # It says that the parts never meet.
                return np.nan, np.nan, False, True
        return *errs(found, truth), not found.low <= truth <= found.high, bool(caught)

    def sampled(problem):
        return lambda rng: Trajectory(*problem.sample(20_000, rng)), problem.average_reward

    slow = MarkovRewardProcess(np.array([[0.99, 0.01], [0, 0.99]]), [0, 1])
    row = table(
        "average reward", "truth", "bias", "coverage", "with a note", "silent misses", SHARP
    )
    for name, (make, truth) in {
        "RiverSwim": sampled(Problem(RIVER)),
        "RiverSwim, limit 20": sampled(Problem(RIVER, limit=20)),
        "FrozenLake, limit 25": sampled(Problem(LAKE, limit=25)),
        "Taxi, ε = 0.1": sampled(PROBLEMS["Taxi, ε = 0.1"]),
        "About five episodes": (lambda rng: Trajectory(*slow.sample(1000, rng)), 0.5),
    }.items():
        halves, errors, missed, noted = repeat(500, average, make, truth).T
        shares = 1 - missed[halves > 0].mean(), noted.mean(), np.mean(missed * (1 - noted))
        cells = f"{truth:.4f}", f"{np.nanmean(errors):+.4f}", *(f"{x:.1%}" for x in shares)
        row(name, *cells, sharpness(halves, errors))


def customers():
    def stopped(rng):
        log = read_log(zoo.customers(rng, 2000), episode="user", terminated="left")
        starts = [log.estimate(1, estimator=kind).start for kind in KINDS]
        return [
            (
                x.value / zoo.CUSTOMER_VALUES[0] - 1,
                x.low <= zoo.CUSTOMER_VALUES[0] <= x.high,
                *errs(x, zoo.CUSTOMER_VALUES[0]),
            )
            for x in starts
        ]

    row = table("2,000 customers, followed for 1 to 4 months", "bias", "coverage", SHARP)
    for kind, runs in zip(KINDS, repeat(500, stopped).transpose(1, 2, 0), strict=True):
        row(kind, f"{runs[0].mean():+.1%}", f"{runs[1].mean():.1%}", sharpness(*runs[2:]))


TABLES = [
    usual,
    stopping,
    hard,
    hidden.hidden,
    markov,
    comparing,
    logs,
    customers,
    choosing.average_rewards,
    actions.off_policy,
    actions.mistakes,
    learning.fitted,
    learning.improving,
    returns.returns,
    training.stopping,
    training.sources,
    choosing.choosing,
    choosing.rare_outcomes,
    choosing.large_fields,
    critic.critic,
]

if __name__ == "__main__":
    for make in TABLES:
        if make.__name__ in sys.argv or len(sys.argv) == 1:
            make()
