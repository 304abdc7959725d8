"""Long trajectories over many states, as columns."""

import numpy as np


def random_walk(n_steps, n_states, cut_every=None):
    """Every state links to every other."""
    rng = np.random.default_rng(0)
    path, never = rng.integers(n_states, size=n_steps + 1), np.zeros(n_steps, dtype=bool)
    cuts = np.arange(1, n_steps + 1) % cut_every == 0 if cut_every else never
    return path[:-1], rng.random(n_steps), path[1:], never, cuts


def ring(n_steps, n_states, cut_every):
    path = np.arange(n_steps + 1) % n_states
    _, rewards, _, never, cuts = random_walk(n_steps, n_states, cut_every)
    return path[:-1], rewards, path[1:], never, cuts
