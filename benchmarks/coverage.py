"""How often the 95% interval holds the truth: at a fixed length, or stopped at a precision."""

import joblib
import numpy as np

from benchmarks.problems import Problem
from gym_loop import LoopEstimator, ModelBasedEstimator, evaluate
from tests.support import CLIFF, LAKE, RIVER, TAXI, optimal

RUNS, LENGTHS = 1000, (2_000, 20_000)
PROBLEMS = {
    "RiverSwim": Problem(RIVER),
    "FrozenLake, optimal": Problem(LAKE, limit=100),
    "FrozenLake, random": Problem(LAKE, epsilon=1, limit=100),
    "Taxi, ε = 0.1": Problem(TAXI, epsilon=0.1, limit=200),
    "CliffWalking, ε = 0.1": Problem(CLIFF, epsilon=0.1),
    "RiverSwim, random": Problem(RIVER, epsilon=1),
}
STOPPED_RUNS = 200
STOPPING = [  # The problem, the precision and min_steps.
    ("RiverSwim", 1.0, 10_000),
    ("FrozenLake, optimal", 0.02, 10_000),
    ("RiverSwim, random", 0.02, 1_000),
    ("RiverSwim, random", 0.02, 10_000),
    ("RiverSwim, random", 0.01, 10_000),
]


def fixed_run(problem, seed):
    columns, shares = problem.sample(max(LENGTHS), seed), []
    for kind in (LoopEstimator, ModelBasedEstimator):
        for length in LENGTHS:
            estimator = kind(problem.gamma)
            estimator.begin_episode()
            estimator.update_batch(*(column[:length] for column in columns))
            result = estimator.estimate()
            table, start = result.columns(), result.start
            misses = np.abs(table["value"] - problem.values[table["state"]])
            halves = table["high"] - table["value"]
            missed = abs(start.value - problem.start_value) > start.half_width
            # No interval is neither a hit nor a miss.
            counts = [(misses > halves).sum(), (halves >= 0).sum(), missed, start.half_width >= 0]
            shares.append(counts)
    return shares


def stopped_run(problem, precision, min_steps, seed):
    policy = optimal(problem.env_id, problem.epsilon)
    result = evaluate(policy, problem.env_id, precision=precision, min_steps=min_steps, seed=seed)
    covered = result.start.low <= problem.start_value <= result.start.high
    return result.converged, covered


if __name__ == "__main__":
    parallel = joblib.Parallel(-1)
    heads = [f"{kind}, {length:,} steps" for kind in ("loop", "model") for length in LENGTHS]
    print(f"| states / start | {' | '.join(heads)} |\n{'|---' * 5}|")
    for name, problem in PROBLEMS.items():
        totals = np.sum(
            parallel(joblib.delayed(fixed_run)(problem, s) for s in range(RUNS)), axis=0
        )
        cells = [f"{1 - a / b:.1%} / {1 - c / d:.1%}" for a, b, c, d in totals]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("\n| problem | precision | min_steps | converged | coverage | of those converged |")
    print(f"{'|---' * 6}|")
    for name, *options in STOPPING:
        job = joblib.delayed(stopped_run)
        runs = parallel(job(PROBLEMS[name], *options, seed) for seed in range(STOPPED_RUNS))
        converged, covered = np.transpose(runs)
        shares = " | ".join(f"{x.mean():.0%}" for x in (converged, covered, covered[converged]))
        print(f"| {name} | {options[0]} | {options[1]:,} | {shares} |", flush=True)
