import numpy as np
from scipy import stats

from gym_loop._theory.paper import reproduce
from tests.support import RISK

# Means of 200 runs: loop and model from the authors' stored runs, TD from its definition.
REFERENCE = [[0.0119, 0.0062, 0.241, 0.0115, 0.0206], [0.0156, 0.0078, 0.856, 0.328, 0.0767]]


def test_the_table_agrees_with_the_reference_within_sampling_error():
    runs = 16
    final = reproduce(runs, 100_000, seed=0, n_jobs=1, progress_bar=False).worst[..., -1]
    stderr = final.std(axis=0, ddof=1) * np.sqrt(1 / runs + 1 / 200)
    assert (
        np.abs(final.mean(axis=0) - REFERENCE) <= stats.t.isf(RISK / 20, runs - 1) * stderr
    ).all()
