"""What `evaluate_critic` returns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gym_loop._base.checks import Array
from gym_loop._base.notes import Note
from gym_loop._base.text import Page, Printable, format_number, plural, table_resolution
from gym_loop._critic.errors import FIRST_BIN, VISITED, CriticErrors
from gym_loop._critic.probe import Probe
from gym_loop._intervals.plain import fields_as_json
from gym_loop._intervals.results import NO_ESTIMATE, NO_ESTIMATES, Estimate, Estimates
from gym_loop._intervals.summary import NO_STEPS_NOTE
from gym_loop._recording.ends import UNCLEAR_NOTE
from gym_loop._steps.states import START


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration(Printable):
    """A critic beside the truth, in reward units. A bias above 0 is an overestimate.

    Attributes:
        bias: Critic minus truth, averaged over the steps of the run.
        start_bias: The same where episodes begin.
        gamma: The discount factor.
        confidence: The level of every interval.
        n_steps: The steps that were measured.
        n_episodes: The episodes that they are of, whether or not those ended.
        notes: What a reader must know; empty when all is well.
    """

    bias: Estimate = NO_ESTIMATE
    start_bias: Estimate = NO_ESTIMATE
    gamma: float
    confidence: float
    n_steps: int
    n_episodes: int
    notes: tuple[Note, ...]
    _predicted: tuple[float, ...] = ()
    _errors: Estimates = NO_ESTIMATES

    def columns(self) -> dict[str, Array]:
        """For each bin of the critic's own values, from the least: its mean, and the truth's.

        They are ``predicted``; ``measured``, with ``low`` and ``high``; and the ``count`` of steps.
        """
        predicted, errors = np.array(self._predicted), self._errors
        return {
            "predicted": predicted,
            "measured": predicted - errors.value,
            "low": predicted - errors.high,
            "high": predicted - errors.low,
            "count": errors.count.copy(),
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for NaN."""
        columns = {name: column.tolist() for name, column in self.columns().items()}
        bins = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return fields_as_json(self, bins=bins)

    def _page(self) -> Page:
        columns = self.columns()
        halves = (columns["high"] - columns["low"]) / 2
        resolution = table_resolution(columns["measured"].tolist(), halves.tolist())
        table = [list(columns)]
        for *numbers, count in zip(*columns.values(), strict=True):
            table.append([*(format_number(x, resolution) for x in numbers), f"{count:,}"])
        headlines = [
            f"Critic minus truth, over the visited states: {self.bias}",
            f"Where episodes begin: {self.start_bias}",
            f"gamma {self.gamma}, {self.confidence * 100:g}% intervals, "
            f"{plural(self.n_steps, 'step')}, {plural(self.n_episodes, 'episode')}",
        ]
        return Page(headlines, table, [], self.notes)


def calibration_of(
    probe: Probe, gamma: float, confidence: float, run_notes: Iterable[Note] = ()
) -> Calibration:
    """The `Calibration` of the steps that a ``probe`` has recorded."""
    steps, notes = probe.steps(), [*run_notes, *probe.critic.notes]
    blank = Calibration(
        gamma=gamma,
        confidence=confidence,
        n_steps=len(steps.value),
        n_episodes=int(steps.begins.sum()),
        notes=(),
    )
    if not blank.n_steps:
        return replace(blank, notes=(*notes, NO_STEPS_NOTE))
    if probe.ends_are_unclear():
        return replace(blank, notes=tuple(dict.fromkeys([*notes, UNCLEAR_NOTE])))
    if not np.isfinite(steps.value + steps.next_value + steps.next_bonus).all():
        text = "Some of the critic's values are not finite, so it has no bias: it has diverged."
        return replace(blank, notes=(*notes, Note("critic_incomplete", text)))
    if n_clipped := int(np.count_nonzero(np.abs(steps.reward) > probe.critic.reward_limit)):
        text = (
            f"VecNormalize clips {plural(n_clipped, 'reward')} of these, so the critic has learnt "
            "from smaller ones. What clipping takes away is part of the bias."
        )
        notes.append(Note("critic_units", text))
    errors = CriticErrors(steps, gamma, confidence)
    return replace(
        blank,
        bias=errors.estimates[VISITED],
        start_bias=errors.estimates[START],
        notes=(*notes, *errors.notes()),
        _predicted=tuple(errors.predicted.tolist()),
        _errors=errors.estimates.take(FIRST_BIN + np.arange(len(errors.predicted))),
    )
