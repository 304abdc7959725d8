"""The value of one state among infinitely many, in constant memory."""

import pickle

import numpy as np
from scipy import sparse

import gym_loop

for n_steps in (30_000, 300_000):
    result = gym_loop.evaluate(
        lambda length: 1, "gym_loop/Queue-v0", gamma=0.99, states=[0], n_steps=n_steps, seed=0
    )
    size = len(pickle.dumps(result.estimator))
    print(f"{n_steps:7,} steps: {result.start}, from an estimator of {size:,} bytes")

# The check: the same queue, solved exactly, up to a length that it all but never reaches.
n, arrival = 10_000, 0.4
moves = sparse.diags([1 - arrival, arrival], [-1, 1], shape=(n, n), format="lil")
moves[0, 0] = 1 - arrival
queue = gym_loop.MarkovRewardProcess(moves, rewards=arrival - 0.1 * np.arange(n))
print(f"exactly: {queue.values(0.99)[0]:.2f}")
