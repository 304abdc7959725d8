"""Keeps Ctrl-C out of work that must not stop half done."""

import _signal  # type: ignore[import-not-found]  # `signal` spends 10 µs on making enums.
import threading
from typing import Any


class uninterrupted:
    """A context that holds back Ctrl-C until it has ended."""

    def __enter__(self) -> None:
        self._held: list[Any] = []
        self._handler = _signal.getsignal(_signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(self._handler):
            _signal.signal(_signal.SIGINT, lambda *arguments: self._held.append(arguments))
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held[0])
