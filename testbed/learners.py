"""Tabular Q-learning on tasks with exact values: many cheap runs of training."""

import gymnasium as gym
import numpy as np

from gym_loop import Trajectory
from testbed.actions import GAMMA, RANDOM_MDP, tables
from testbed.envs import LAKE, TAXI

RAINY_TAXI, SLIPPERY_CLIFF, BIG_LAKE = "RainyTaxi-v0", "SlipperyCliff-v0", "FrozenLake8x8-v1"
if RAINY_TAXI not in gym.registry:
    for name, entry_point, kwargs in (
        (RAINY_TAXI, "TaxiEnv", {"is_rainy": True}),
        (SLIPPERY_CLIFF, "CliffWalkingEnv", {"is_slippery": True}),
    ):
        gym.register(
            name, f"gymnasium.envs.toy_text:{entry_point}", kwargs=kwargs, max_episode_steps=200
        )

# Each task's environment, the noise that is added to its rewards, and the steps of a run.
TASKS = {
    "FrozenLake": (LAKE, 0, 40_000),
    "FrozenLake 8x8": (BIG_LAKE, 0, 100_000),
    "Slippery CliffWalking": (SLIPPERY_CLIFF, 0, 60_000),
    "Rainy Taxi": (RAINY_TAXI, 0, 100_000),
    "Taxi": (TAXI, 0, 100_000),
    "Noisy random MDP": (RANDOM_MDP, 3, 20_000),
}


def q_learning(task, n_evaluations, rng, step_size=0.2, epsilon=0.2, n_steps=None):
    """At each look, the greedy policy and the `Trajectory` of all steps so far."""
    env_id, noise, usual_steps = TASKS[task]
    n_steps = n_steps or usual_steps
    outcomes, start, limit, *_ = tables(env_id)
    bounds, rest = outcomes[..., 0].cumsum(axis=-1).tolist(), outcomes[..., 1:].tolist()
    n_states, n_actions = outcomes.shape[:2]
    q = (1e-6 * rng.random((n_states, n_actions))).tolist()  # Ties are broken at random.
    starts = iter(rng.choice(n_states, n_steps, p=start).tolist())
    others = np.where(rng.random(n_steps) < epsilon, rng.integers(n_actions, size=n_steps), -1)
    draws, noises = rng.random(n_steps) * (1 - 1e-9), noise * rng.normal(size=n_steps)
    state, age, rows, columns = None, 0, [], np.zeros((6, 0))
    for t, (other, draw, extra) in enumerate(
        zip(others.tolist(), draws.tolist(), noises.tolist(), strict=True), 1
    ):
        state, age = (next(starts), 1) if state is None else (state, age + 1)
        own = q[state]
        action = own.index(max(own)) if other < 0 else other
        first, second, _ = bounds[state][action]
        after, reward, terminated = rest[state][action][(draw >= first) + (draw >= second)]
        target = reward + extra + (0 if terminated else GAMMA * max(q[int(after)]))
        own[action] += step_size * (target - own[action])
        rows += state, reward + extra, after, terminated, age == limit, action
        state = None if terminated or age == limit else int(after)
        if t % (n_steps // n_evaluations) == 0:
            columns, rows = np.hstack([columns, np.reshape(rows, (-1, 6)).T]), []
            whole = columns.astype(int)
            run = Trajectory(whole[0], columns[1], *whole[2:5], actions=whole[5])
            yield np.argmax(q, axis=1).tolist(), run
