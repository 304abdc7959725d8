"""The ``gym-loop`` command."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import joblib

from gym_loop._cli.arguments import parse
from gym_loop._cli.commands import run

_MISTAKES = (ValueError, TypeError, OSError, ImportError, gym.error.Error)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 2 after a user's mistake, and 130 after Ctrl-C."""
    # Warnings wait, so that a mistake gets one line and no more.
    with warnings.catch_warnings(record=True) as caught, _deaf_workers():
        try:
            run(**parse(argv))
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # The reader, such as `head`, has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the last flush.
            return 141
        except _MISTAKES as error:
            _say("error", error)
            return 2
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _say("warning", message)
    return 0


def _deaf_workers() -> Any:
    """Make workers ignore Ctrl-C.

    A terminal sends it to them too, and each would print a traceback.
    """
    ignore = (signal.SIGINT, signal.SIG_IGN)
    return joblib.parallel_config("loky", initializer=signal.signal, initargs=ignore)


def _say(kind: str, message: object) -> None:
    print(f"gym-loop: {kind}:", *str(message).split(), file=sys.stderr)
