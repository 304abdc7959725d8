"""What states are called in tables, notes and plots."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from gym_loop._core.packed import Packed, plain
from gym_loop._core.states import State, to_state
from gym_loop._text import format_label

_LONGEST = 32


def short_name(observation: Any) -> str:
    """A state as Python writes it. A long one gets its beginning, and a hash of the whole."""
    state = to_state(observation)
    whole, outline = repr(state), _outline(state)
    if len(whole) <= _LONGEST:
        return whole
    tag = hashlib.blake2b(whole.encode(), digest_size=3).hexdigest()
    return f"{outline if len(outline) <= _LONGEST - 8 else outline[: _LONGEST - 11] + '...'} #{tag}"


def _outline(state: State) -> str:
    if isinstance(state, Packed):
        return "x".join(map(str, state.array().shape)) + " array"
    return f"({', '.join(map(_outline, state))})" if isinstance(state, tuple) else repr(state)


class Names:
    """Remembers what ``label_fn`` says, so that a result holds its labels as plain text.

    A ``label_fn`` that fails must not cost the run: that state keeps its usual name, with a note.
    """

    def __init__(self, label_fn: Callable[[Any], Any] | None = None) -> None:
        if label_fn is not None and not callable(label_fn):
            raise TypeError(f"label_fn must be a function of the state, got {label_fn!r}")
        self._label_fn = label_fn
        self.labels: dict[State, str] = {}
        self.notes: list[str] = []

    def __call__(self, observation: Any) -> str:
        """A name for one line."""
        self.learn([state := to_state(observation)])
        return format_label(self.labels[state]) if state in self.labels else short_name(state)

    def learn(self, states: Iterable[State]) -> "Names":
        for state in states if self._label_fn else ():
            if self._label_fn and state not in self.labels:
                try:
                    self.labels[state] = str(self._label_fn(plain(state)))
                except Exception as error:
                    self.labels[state] = name = short_name(state)
                    self.notes = self.notes or [f"label_fn failed for the state {name}: {error!r}"]
        return self

    def frozen(self, states: Iterable[State]) -> "Names":
        """With the labels of ``states``, and no function that could change or fail to pickle."""
        copy = Names()
        copy.labels, copy.notes = dict(self.learn(states).labels), list(self.notes)
        return copy
