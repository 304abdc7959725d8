"""Gives a run random numbers of its own, and leaves everyone else's as they were."""

import io
import itertools
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.random import SeedSequence

from gym_loop._base.checks import as_seeds
from gym_loop._policies.improved import ImprovedPolicy
from gym_loop._recording.envs import leaves

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class PairedSeeds(NamedTuple):
    """Stands for a run's seed in a paired comparison: its own, and the source of its episodes'
    seeds.
    """

    own: SeedSequence
    shared: tuple[int, ...]


def run_seeds(seed: object) -> SeedSequence:
    """The seeds of a run. With no ``seed`` they come from Python's generator, so the caller's
    seeding holds.
    """
    return as_seeds(random.getrandbits(128) if seed is None else seed)


def next_seed(seeds: SeedSequence) -> int:
    """A seed that is independent of all others from ``seeds``, and small enough for any library."""
    return int(seeds.spawn(1)[0].generate_state(1)[0]) >> 1


def episode_seeds(shared: tuple[int, ...]) -> Iterator[int]:
    return map(next_seed, itertools.repeat(SeedSequence(shared)))


class SeedEachEpisode(gym.Wrapper[Any, Any, Any, Any]):
    """Seeds each episode of a copy in a vector environment, whose own resets take no seed."""

    def __init__(self, env: gym.Env[Any, Any], seeds: Iterator[int]) -> None:
        super().__init__(env)
        self._seeds = seeds

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=next(self._seeds), options=options)


@contextmanager
def borrowed_generators(seeds: SeedSequence, action_spaces: list[Any]) -> Iterator[None]:
    """Seed the shared generators that a policy may draw from, and restore them afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(next_seed(seeds))
        np.random.seed(next_seed(seeds))
        torch_seed = next_seed(seeds)
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(torch_seed)
        for space in leaves(spaces.Tuple(x for x in action_spaces if isinstance(x, spaces.Space))):
            bits = space.np_random.bit_generator
            stack.callback(setattr, bits, "state", bits.state)
            bits.state = type(bits)(next_seed(seeds)).state
        yield


def serialize(job: Any) -> bytes:
    """Pickle a job without its random generators, whose copies would make workers run alike."""
    held: dict[int, tuple[int, Any]] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: object) -> Any:
            if isinstance(thing, ImprovedPolicy):  # Its own pickle would hide its generators.
                return ImprovedPolicy, thing._parts()
            return super().reducer_override(thing)

        def persistent_id(self, thing: object) -> Any:
            if type(thing) not in _GENERATORS:
                return None
            number, _ = held.setdefault(id(thing), (len(held), thing))
            return number, _GENERATORS.index(type(thing))

    Pickler(file := io.BytesIO()).dump(job)
    return file.getvalue()


def deserialize(data: bytes, seeds: SeedSequence) -> Any:
    """Unpickle what `serialize` was given, with new random generators."""
    makers = (np.random.default_rng, *_GENERATORS[1:])
    made: dict[int, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            number, kind = key
            return made.setdefault(number, makers[kind](next_seed(seeds)))

    return Unpickler(io.BytesIO(data)).load()
