"""Keeps Ctrl-C out of work that must not stop half done."""

import _signal  # type: ignore[import-not-found]  # `signal` spends 10 µs on making enums.
import ctypes
import os
import threading
from typing import Any

# Setting a handler in Python drops one that a library, such as Polars, has put before it in C. So
# the system's own record of the handler is saved and put back, as opaque bytes.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None
_Record = ctypes.c_char * 256


class uninterrupted:
    """A context that holds back Ctrl-C until it has ended."""

    def __enter__(self) -> None:
        self._held: list[Any] = []
        self._handler = _signal.getsignal(_signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(self._handler):
            self._record = _Record()
            _sigaction(_signal.SIGINT, None, self._record)
            _signal.signal(_signal.SIGINT, lambda *arguments: self._held.append(arguments))
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            _sigaction(_signal.SIGINT, self._record, None)
            if self._held:
                self._handler(*self._held[0])
