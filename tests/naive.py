"""The method written as plainly as possible, as truth for the tests. It shares no code with it."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise

import numpy as np


def algorithm_1(states, rewards, gamma, state):
    """The paper's estimate of one state after each finished loop, by the loop's last step."""
    visits = [t for t, s in enumerate(states) if s == state]
    total_reward, total_discount = 0.0, Decimal(0)  # In floats, n − ΣΓ would cancel.
    estimates = {}
    for n, (first, stop) in enumerate(pairwise(visits), 1):
        total_reward += math.fsum(gamma**u * r for u, r in enumerate(rewards[first:stop]))
        total_discount += Decimal(gamma) ** (stop - first)
        estimates[stop - 1] = total_reward / float(n - total_discount)
    return estimates


@dataclass
class Segment:
    owner: object
    began: int
    reward: float = 0.0
    discount: float = 1.0
    end: object = None
    steps: list = field(default_factory=list)


def segments_of(events, gamma, *, loops=True, chosen=None):
    """Every segment, the open ones as cut. An event is a transition and its stream, or a stream."""
    done, tracked = [], None if chosen is None else set(chosen)
    opened, at, at_reset, step = defaultdict(list), {}, set(), 0

    def finish(stream, end, which=lambda segment: True):
        for segment in list(filter(which, opened[stream])):
            opened[stream].remove(segment)
            segment.end = end
            segment.discount *= end is not None
            done.append(segment)

    def cut(stream):
        if stream in at:
            if tracked is not None:
                tracked.add(at[stream])
            finish(stream, at.pop(stream))

    def is_tracked(state):
        return tracked is None or state in tracked

    arrived_tracked = {}
    for *transition, stream in events:
        if not transition:
            cut(stream)
            at_reset.add(stream)
            continue
        state, reward, next_state, terminated, truncated = transition
        if at.get(stream) != state:
            cut(stream)
            arrived_tracked[stream] = is_tracked(state)
        if stream in at_reset:
            at_reset.remove(stream)
            opened[stream].append(Segment("start", step))
            if not loops and is_tracked(state):
                finish(stream, state)
        if arrived_tracked[stream]:
            opened[stream].append(Segment(state, step))
        for segment in opened[stream]:
            segment.reward += segment.discount * reward
            segment.discount *= gamma
            segment.steps.append(step)
        step += 1
        at[stream], arrived_tracked[stream] = next_state, is_tracked(next_state)
        if terminated:
            finish(stream, None)
            del at[stream]
        elif is_tracked(next_state):
            finish(stream, next_state, lambda s, here=next_state: not loops or s.owner == here)
        if terminated or truncated:
            cut(stream)
            at_reset.add(stream)
    for stream, state in at.items():
        finish(stream, state if is_tracked(state) else "nowhere")
    return done


def overlap(segments):
    """The most segments that share a step."""
    return max(Counter(step for s in segments for step in s.steps).values(), default=1)


def solve(segments, overlap):
    """Each owner's value, standard error and count, by one dense system with a term per segment."""
    valued = {s.owner for s in segments if s.discount < 1}
    while more := {s.owner for s in segments if s.end in valued} - valued:
        valued |= more
    index = {owner: i for i, owner in enumerate(valued)}
    n = len(index)
    a, b, lost, q = np.zeros((n, n)), np.zeros(n), np.zeros(n), np.zeros(n)
    used = [(s, index[s.owner]) for s in segments if s.owner in index]
    for s, i in used:
        a[i, i] += 1
        a[i, index.get(s.end, i)] -= s.discount
        b[i] += s.reward
        lost[i] += s.discount * (s.end not in index)
    inverse = np.linalg.inv(a)
    v, unresolved = inverse @ b, inverse @ lost
    for s, i in used:
        q[i] += (s.reward + s.discount * v[index.get(s.end, i)] - v[i]) ** 2
    stderr = np.minimum(np.sqrt(overlap * inverse**2 @ q), inverse @ np.sqrt(q))
    figures = {}
    for owner in {s.owner for s in segments}:
        i, count = index.get(owner), sum(s.owner == owner for s in segments)
        known = i is not None and unresolved[i] < 1 - 1e-9
        figures[owner] = (v[i], stderr[i], count) if known else (math.nan, math.nan, count)
    return figures


def td(events, gamma, k, exponent):
    """TD(k) on one stream, an episode at a time."""
    values, counts, episode = defaultdict(float), defaultdict(int), []

    def learn(t):
        steps = episode[t : t + k + 1]
        target = sum(gamma**u * step[1] for u, step in enumerate(steps))
        if not steps[-1][3]:
            target += gamma ** len(steps) * values.get(steps[-1][2], 0.0)
        state = steps[0][0]
        counts[state] += 1
        values[state] += (target - values[state]) / counts[state] ** exponent

    for step in events:
        episode.append(step)
        if len(episode) > k:
            learn(len(episode) - k - 1)
        if step[3] or step[4]:
            for t in range(max(len(episode) - k, 0), len(episode)):
                learn(t)
            episode = []
    return dict(values)
