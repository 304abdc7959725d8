"""Large blocks of integers, such as images, as states that take about their own bytes."""

import base64
import json
from typing import Any

import numpy as np

from gym_loop._base.checks import Array

LEAST_SIZE = 64  # Smaller blocks stay tuples.


class Packed(bytes):
    """Stands for nested tuples of integers: the type and shape, a line break, and the data."""

    __slots__ = ()

    @classmethod
    def of(cls, block: Array) -> "Packed":
        least, greatest = int(block.min()), int(block.max())
        fits = (
            x
            for x in ("u1", "<i2", "<i4")
            if np.iinfo(x).min <= least <= greatest <= np.iinfo(x).max
        )
        kind = next(fits, "<i8")
        return cls(f'["{kind}", {list(block.shape)}]\n'.encode() + block.astype(kind).tobytes())

    def array(self) -> Array:
        header = self[: self.index(b"\n")]
        kind, shape = json.loads(header)
        return np.frombuffer(self, kind, offset=len(header) + 1).reshape(shape)


def pack(parts: tuple[Any, ...]) -> Any:
    """A tuple of states as one state: packed, if it is a large block of integers."""
    size = 1
    first: Any = parts
    while type(first) is tuple and first:
        size, first = size * len(first), first[0]
    if type(first) is Packed or (type(first) is int and size >= LEAST_SIZE):
        try:
            block = np.array([part.array() if type(part) is Packed else part for part in parts])
        except ValueError:  # The parts differ in shape.
            return parts
        if np.can_cast(block.dtype, np.int64):
            return Packed.of(block)
    return parts


def unpack(state: Any) -> Any:
    """A state as users see it, with nothing packed."""
    if type(state) is Packed:
        return _tuples(state.array())
    return tuple(map(unpack, state)) if type(state) is tuple else state


def _tuples(block: Array) -> tuple[Any, ...]:
    return tuple(block.tolist() if block.ndim == 1 else map(_tuples, block))


def n_packed_bytes(state: Any) -> int:
    if type(state) is tuple:
        return sum(map(n_packed_bytes, state))
    return len(state) if type(state) is Packed else 0


def to_json(state: Packed) -> dict[str, str]:
    return {"packed": base64.b64encode(state).decode()}


def from_json(entry: dict[str, Any]) -> Any:
    """What `to_json` gave, as an array; any other JSON object as it is."""
    return Packed(base64.b64decode(entry["packed"])).array() if "packed" in entry else entry
