"""The command line's grammar."""

import argparse
import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from gym_loop import __version__
from gym_loop._cli.policies import names_policy
from gym_loop._estimators import KINDS, segments
from gym_loop._evaluate.metrics import METRICS

_PICKLE_WARNING = (
    "Loading an SB3 model or its statistics runs pickled code: load only files that you trust"
)
_POLICY = (
    "'random', an .npy array of actions (S,) or probabilities (S, A), an SB3 model's .zip, or "
    "a folder of those .zip files. " + _PICKLE_WARNING
)
LOG_COLUMNS = {
    "state": "the state that a step leaves",
    "reward": "what it pays",
    "action": "what was done",
    "episode": "what groups the rows",
    "time": "what orders them; or false to keep their order",
    "next_state": "where the step leads, if not to the next row's state",
    "terminated": "whether nothing follows; or true if all episodes ended, false if none did",
    "truncated": "whether the episode was cut off",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class Default(int):
    """A number that the user did not give."""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = make_parser().parse_args(argv)
    if "env_id" in arguments and arguments.env_id is None:
        # In `--policy mine.npy FrozenLake-v1`, the option has taken the id too.
        words = arguments.policy or []
        if len(words) < 2 or all(map(names_policy, words)):
            raise ValueError("the following arguments are required: ENV_ID")
        arguments.env_id = [word for word in words if not names_policy(word)][-1]
        words.remove(arguments.env_id)
    return arguments


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gym-loop",
        description="What a policy is worth: discounted state values with error bars.",
        epilog=f"{_PICKLE_WARNING}.",
        allow_abbrev=False,
    )
    form = "pure Python" if segments.__file__.endswith(".py") else "compiled"
    version = f"gym-loop {__version__} ({form} kernel)"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    evaluate = command("evaluate", "estimate one policy's values")
    evaluate.add_argument(
        "--policy", nargs="+", action="extend", help=f"{_POLICY} (default: random)"
    )
    _add_run_options(evaluate)
    _add_stopping_options(evaluate)
    evaluate.add_argument("--exact", action="store_true", help="show the exact values too")

    compare = command("compare", "rank policies")
    compare.add_argument(
        "--policy", nargs="+", action="extend", required=True, help=f"each is {_POLICY}"
    )
    _add_run_options(compare)
    _add_stopping_options(compare)
    compare.add_argument("--by", choices=list(METRICS), default="value", help="(default: value)")
    compare.add_argument("--paired", action="store_true", help="the same seeds for all episodes")
    tolerance = "race the policies, and stop once the leader is within this much of the best"
    compare.add_argument("--tolerance", type=float, help=tolerance)
    pool = "value every policy from the steps of all"
    compare.add_argument("--pool", action="store_true", help=pool)

    mistakes = command("mistakes", "find where a policy goes wrong, and what correcting that gains")
    mistakes.add_argument(
        "--policy", nargs="+", action="extend", help=f"{_POLICY} (default: random)"
    )
    _add_run_options(mistakes)
    explore = "the probability of a random action (default: 0.2)"
    mistakes.add_argument("--explore", type=float, default=0.2, help=explore)

    log = command("log", "estimate values from a CSV, TSV, JSON Lines or Parquet log")
    log.add_argument("file", nargs="?", metavar="FILE", help="a path, or a glob in quotes")
    for name, meaning in LOG_COLUMNS.items():
        nargs = "+" if name in ("state", "episode", "time", "next_state") else None
        option = "--" + name.replace("_", "-")
        log.add_argument(option, nargs=nargs, metavar="COLUMN", help=f"{meaning} (default: {name})")
    log.add_argument("--time-format", metavar="FORMAT", help="as for strptime, such as %%d/%%m/%%Y")
    log.add_argument("--encoding", default="utf-8", help="of a file of text (default: utf-8)")
    log.add_argument("--estimator", choices=list(KINDS), default="loop", help="(default: loop)")
    _add_result_options(log, "(default: 0.99)")

    add = command("reproduce", "redo the figures of Dai and Walter's paper").add_argument
    add("--runs", type=count, default=200, help="(default: 200)")
    add("--n-steps", type=count, default=100_000, help="of each run (default: 100000)")
    add("--out", type=Path, default="reproduction", metavar="DIR", help="(default: reproduction)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--n-jobs", type=int, default=-1, help="worker processes (default: -1, one per core)")
    return parser


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "env_id",
        nargs="?",
        metavar="ENV_ID",
        help="such as FrozenLake-v1, or module:Env-v0 to import a module",
    )
    add(
        "--algo",
        action="append",
        default=[],
        help="such as ppo or dqn; once, or once for each .zip (default: the file tells)",
    )
    add(
        "--vec-normalize",
        action="append",
        default=[],
        metavar="FILE",
        help="saved VecNormalize statistics, or false for none; once, or once for each .zip "
        f"(default: those saved with the model). {_PICKLE_WARNING}",
    )
    add("--stochastic", action="store_true", help="sample a model's actions")
    add(
        "--env-kwargs",
        type=keywords,
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="arguments of the environment, such as is_slippery=False; or one JSON object",
    )
    add("--max-episode-steps", type=count, metavar="N", help="the time limit")
    add("--n-steps", type=count, default=100_000, help="the budget of a policy (default: 100000)")
    add("--seed", type=int, help="makes the run repeatable")
    add("--n-jobs", type=int, default=1, help="worker processes; -1 for one per core (default: 1)")
    _add_result_options(parser, "(default: the model's, else 0.99)")


def _add_result_options(parser: argparse.ArgumentParser, default_gamma: str) -> None:
    add = parser.add_argument
    add("--gamma", type=float, help=f"the discount factor {default_gamma}")
    add("--confidence", type=float, default=0.95, help="of the intervals (default: 0.95)")
    add("--plot", type=Path, metavar="FILE", help="save a picture, such as values.png")
    add("--json", action="store_true", help="print JSON, with null for NaN")


def _add_stopping_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--n-envs", type=count, default=1, help="copies to step together (default: 1)")
    add("--n-episodes", type=count, metavar="N", help="stop after this many episodes")
    add("--precision", type=float, help="stop once the start value's half-width is this small")
    add(
        "--min-steps",
        type=count,
        default=Default(10_000),
        help="before --precision stops (default: 10000)",
    )
    add("--estimator", choices=list(KINDS), default="loop", help="(default: loop)")


def count(text: str) -> int:
    """A whole number, which may be written 1e6."""
    if not (number := float(text)).is_integer():
        raise ValueError(text)
    return int(number)


def keywords(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if equals and key.strip().isidentifier():
        return {key.strip(): _literal(value.strip())}
    if isinstance(parsed := _literal(text.strip()), dict):
        return parsed
    raise argparse.ArgumentTypeError(f"expected KEY=VALUE or a JSON object, got {text!r}")


def _literal(text: str) -> Any:
    """JSON or Python data, else the text itself. FALSE must not pass as text, which is true."""
    with suppress(ValueError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text
