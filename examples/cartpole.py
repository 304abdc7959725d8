"""Continuous observations, through `state_fn`.

A cell of a grid is not a Markov state: what follows depends on where in the cell the pole is. So a
cell's value is an average over the ways in which this policy comes to it, and a time limit that
cuts many episodes biases it. The Markov check says so. The start value is sound here, because
it comes from whole episodes, and all of them terminate.
"""

import numpy as np

import gym_loop


def cell(observation):
    _, _, angle, spin = observation
    return np.digitize(angle, [-0.1, 0, 0.1]), np.digitize(spin, [-0.5, 0.5])


def push_under_the_pole(observation):
    return int(observation[2] > 0)


result = gym_loop.evaluate(
    push_under_the_pole, "CartPole-v1", state_fn=cell, n_steps=30_000, seed=0
)
print(result)
