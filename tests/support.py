"""Environments, policies and assertions that many tests share."""

import copy
import pickle

import gymnasium as gym
import numpy as np
from hypothesis import strategies as st
from scipy import stats

import gym_loop

CHAIN_VALUES = {0: 1.75, 1: 1.5, 2: 1.0}  # At gamma 0.5.
ESTIMATORS = {
    "loop": gym_loop.LoopEstimator,
    "model": gym_loop.ModelBasedEstimator,
    "td": gym_loop.TDEstimator,
}
CLONES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]

# A statistical test of correct code fails with at most about this probability, whatever its seed.
RISK = 1e-4
SURE = 1 - RISK
Z = stats.norm.isf(RISK / 2)


class Chain(gym.Env):
    """0 → 1 → 2 → 3, paying 1 a step, and terminating at 3. ``show`` makes the observations."""

    def __init__(self, space=None, show=int, reward=1.0):
        self.observation_space = gym.spaces.Discrete(4) if space is None else space
        self.action_space = gym.spaces.Discrete(2)
        self.show, self.reward = show, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return self.show(0), {}

    def step(self, action):
        self.at += 1
        return self.show(self.at), self.reward, self.at >= 3, False, {}


class Frugal(Chain):
    """The chain, from an environment that reuses its observation and its info."""

    def __init__(self):
        super().__init__(gym.spaces.MultiDiscrete([4]))
        self.buffer, self.info = np.zeros(1, int), {}

    def reset(self, **options):
        self.buffer[:] = super().reset(**options)[0]
        return self.buffer, self.info

    def step(self, action):
        self.buffer[:], *rest, _ = super().step(action)
        return self.buffer, *rest, self.info


def play(estimator, events):
    for *transition, stream in events:
        if transition:
            estimator.update(*transition, stream=stream)
        else:
            estimator.begin_episode(stream)
    return estimator


def codes(result):
    return [note.code for note in result.notes]


def values_of(source):
    """The estimated value of each state, from anything with an ``estimate``."""
    return {state: estimate.value for state, estimate in source.estimate().items()}


def replay(spied, gamma, kind=gym_loop.LoopEstimator, **options):
    """An estimator fed directly with the events of each of some `Spy` wrappers."""
    events = [(*event, stream) for stream, events in enumerate(spied) for event in events]
    return play(kind(gamma, **options), events)


def random_events(seed, n_steps, n_states, n_streams, rate):
    """Steps of interleaved streams, with each kind of break at about ``rate`` a step."""
    rng = np.random.default_rng(seed)
    at, events, stream = [0] * n_streams, [], 0
    for _ in range(n_steps):
        if rng.random() < 0.1:
            stream = int(rng.integers(n_streams))
        terminated, truncated, gap, reset = (rng.random(4) < rate).tolist()
        if reset:
            events.append((stream,))
        if gap or reset:
            at[stream] = int(rng.integers(n_states))
        next_state = int(rng.integers(n_states))
        events.append((at[stream], float(rng.normal()), next_state, terminated, truncated, stream))
        at[stream] = int(rng.integers(min(2, n_states))) if terminated or truncated else next_state
    return events


EVENTS = st.builds(
    random_events,
    seed=st.integers(0, 2**32),
    n_steps=st.sampled_from([1, 2, 5, 30, 200]),
    n_states=st.sampled_from([1, 3, 8, 60]),
    n_streams=st.integers(1, 3),
    rate=st.sampled_from([0, 0.003, 0.03, 0.3]),
)
GAMMAS = st.sampled_from([0, 1e-9, 0.3, 0.6, 0.9, 0.99, 1])


def assert_same(one, other, tolerance=1e-9):
    """Two results agree in every number."""
    assert list(one) == list(other)
    assert (one.n_steps, one.n_episodes) == (other.n_steps, other.n_episodes)
    notes = [[x for x in each.notes if x.code != "episodes_left_out"] for each in (one, other)]
    assert notes[0] == notes[1]  # Only `evaluate` has episodes to leave out.
    tables = [
        [list(vars(estimate).values()) for estimate in (result.start, *result.values())]
        for result in (one, other)
    ]
    np.testing.assert_allclose(*tables, rtol=tolerance, atol=tolerance)


def assert_covers(estimate, truth):
    assert estimate.low <= truth <= estimate.high, f"{estimate} misses {truth}"


def assert_rate_at_most(failures, n, rate):
    """``failures`` of ``n`` independent trials are no evidence of a rate above ``rate``."""
    allowed = stats.binom.isf(RISK, n, rate)
    assert allowed <= (rate + 0.25) * n, f"{n} trials would let {allowed:g} fail: take more"
    assert failures <= allowed, f"{failures} of {n}"


def act_randomly(env, n_steps, seed=0):
    rng = np.random.default_rng(seed + 1)
    env.reset(seed=seed)
    for action in rng.integers(env.action_space.n, size=n_steps).tolist():
        *_, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return env
