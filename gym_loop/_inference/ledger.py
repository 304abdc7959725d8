"""Where an estimator keeps its finished segments: sums, in blocks that a window lets go."""

import math
import struct
from dataclasses import dataclass, field, replace

import numpy as np

from gym_loop._checks import Array
from gym_loop._inference.sums import Segments, Sums, concatenate, pool, summarise

_BLOCKS_PER_WINDOW = 8
_ALL_TIME = 2**62
_RECORD = np.dtype(list(zip(Segments._fields, ("i8", "i8", "f8", "f8", "i8"), strict=True)))
pack_segment = struct.Struct("=qqddq").pack


def unpack_segments(records: bytes | bytearray) -> Segments:
    array = np.frombuffer(bytes(records), dtype=_RECORD)
    return Segments(*[array[name] for name in Segments._fields])


@dataclass(slots=True)
class Block:
    """The segments that began in one stretch of time, and the extremes seen in it."""

    parts: list[Sums] = field(default_factory=list)
    least_reward: float = math.inf
    greatest_reward: float = -math.inf
    # Returns known to be possible: up to a termination, or round one loop for ever.
    least_return: float = math.inf
    greatest_return: float = -math.inf
    terminated: bool = False

    def see_rewards(self, least: float, greatest: float) -> None:
        self.least_reward = min(self.least_reward, least)
        self.greatest_reward = max(self.greatest_reward, greatest)

    def see_returns(self, least: float, greatest: float) -> None:
        self.least_return = min(self.least_return, least)
        self.greatest_return = max(self.greatest_return, greatest)

    def see_segments(self, segments: Segments) -> None:
        closed = (segments.end == segments.row) & (segments.decay > 0)
        returns = segments.reward[closed] / segments.decay[closed]
        self.see_returns(float(returns.min(initial=np.inf)), float(returns.max(initial=-np.inf)))
        self.parts.append(summarise(segments))

    def absorb(self, other: "Block") -> None:
        self.parts += other.parts
        self.see_rewards(other.least_reward, other.greatest_reward)
        self.see_returns(other.least_return, other.greatest_return)
        self.terminated |= other.terminated

    def compact(self) -> None:
        """Pool the parts once the new ones outweigh the first, so that each cell costs O(1)."""
        sizes = [len(part.row) for part in self.parts]
        if len(sizes) > 1 and sum(size + 32 for size in sizes[1:]) > sizes[0] + 256:
            self.parts = [pool(concatenate(self.parts))]

    def sums(self) -> Sums:
        return concatenate(self.parts)


class Ledger:
    """The blocks that a window of ``window`` steps rests on: eight whole ones and the current one.

    A segment belongs to the block in which it began. Filing it by its end would favour long ones.

    Attributes:
        pending: Packed segments that are not summed yet; summing them one by one would be slow.
        horizon: Segments that began before this step have left the window.
    """

    def __init__(self, window: int | None) -> None:
        self.block_size = _ALL_TIME if window is None else -(-window // _BLOCKS_PER_WINDOW)
        self.blocks: dict[int, Block] = {}
        self.pending = bytearray()
        self.move_to(0)

    def move_to(self, step: int) -> None:
        """Make ``step`` the next step to be taken."""
        latest = step // self.block_size
        live = range(max(latest - _BLOCKS_PER_WINDOW, 0), latest + 1)
        self.blocks = {number: self.blocks.get(number) or Block() for number in live}
        self.current = self.blocks[latest]
        self.horizon = live[0] * self.block_size
        self.next_block = (latest + 1) * self.block_size

    def flush(self) -> None:
        self.add(unpack_segments(self.pending))
        self.pending.clear()

    def add(self, segments: Segments) -> None:
        for number, block in self.blocks.items():
            own = segments
            if len(self.blocks) > 1:
                own = segments.select(segments.step // self.block_size == number)
            if len(own.row):
                block.see_segments(own)
                block.compact()

    def add_steps(self, first_step: int, rewards: Array, terminated: Array) -> None:
        for number, block in self.blocks.items():
            first, last = (max(n * self.block_size - first_step, 0) for n in (number, number + 1))
            if len(own := rewards[first:last]):
                block.see_rewards(float(own.min()), float(own.max()))
                block.terminated |= bool(terminated[first:last].any())

    def read(self, extra: bytes | bytearray = b"") -> Block:
        """All that is in the window, and the packed segments ``extra``, as one new block."""
        total = Block()
        for block in self.blocks.values():
            total.absorb(block)
        segments = unpack_segments(self.pending + extra)
        segments = segments.select(segments.step >= self.horizon)
        if len(segments.row):
            total.see_segments(segments)
        return total

    def merge(self, other: Block, rows: Array) -> None:
        """Add another ledger's data, whose row ``r`` is our row ``rows[r]``."""
        sums = other.sums()
        sums = sums._replace(row=rows[sums.row], end=rows[sums.end])
        sums = sums.select(sums.row >= 0)
        self.current.absorb(replace(other, parts=[sums] if len(sums.row) else []))
        self.current.compact()
