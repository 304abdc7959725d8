"""Values that can be read after every step: the last solve, plus the segments since."""

import math
from dataclasses import dataclass, field

import numpy as np

from gym_loop._inference.equations import Equations


@dataclass(slots=True)
class RunningValues:
    """Each row's equation, as ``[count, numerator, diagonal, guessed]``.

    The value is ``numerator / diagonal``, where a cut has added the value that its end had then.
    ``guessed / diagonal`` is the weight that rests on ends with no value.
    """

    rows: dict[int, list[float]] = field(default_factory=dict)

    @classmethod
    def solved(cls, equations: Equations) -> "RunningValues":
        sums, valued = equations.sums, equations.valued
        diagonal = equations.diagonal * valued
        numerator, guessed = (
            np.where(valued, solved * diagonal, equations.total(unsolved))
            for solved, unsolved in (
                (equations.values, sums.size * sums.reward),
                (equations.unresolved, equations.carried * equations.cut),
            )
        )
        table = np.column_stack([equations.count, numerator, diagonal, guessed])
        real = equations.count > 0  # A made-up row's number goes to the next new state.
        return cls(dict(zip(equations.rows[real].tolist(), table[real].tolist(), strict=True)))

    def add(self, row: int, end: int, reward: float, decay: float) -> None:
        entry = self.rows.get(row) or self.rows.setdefault(row, [0.0, 0.0, 0.0, 0.0])
        if end != row:
            onward = self.rows.get(end)
            if onward and onward[2]:
                weight = (1.0 - decay) / onward[2]
                reward += weight * onward[1]
                entry[3] += weight * onward[3]
                decay = 1.0
            else:
                entry[3] += 1.0 - decay
        entry[0] += 1.0
        entry[1] += reward
        entry[2] += decay

    def read(self, row: int) -> tuple[float, int]:
        count, numerator, diagonal, guessed = self.rows.get(row) or (0, 0, 0, 0)
        return numerator / diagonal if count and guessed < diagonal else math.nan, int(count)
