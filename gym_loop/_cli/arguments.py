"""The command line's grammar. An option that is not given is left to the function's default."""

import argparse
import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from gym_loop import __version__
from gym_loop._estimators import segments
from gym_loop._estimators.kinds import KINDS
from gym_loop._evaluate.metrics import METRICS
from gym_loop._evaluate.options import AVERAGES
from gym_loop._saved.files import is_model, models_in

_PICKLES = "Loading an SB3 model or its statistics runs pickled code: load only files you trust"
_POLICY = (
    "'random', an .npy array of actions (S,) or probabilities (S, A), a saved SB3 model, or a "
    f"folder of those models. {_PICKLES}"
)
_COMMANDS = {
    "evaluate": "estimate one policy's values",
    "compare": "rank policies",
    "mistakes": "find where a policy goes wrong, and what correcting that gains",
    "log": "estimate values from a CSV, TSV, JSON Lines or Parquet log",
    "reproduce": "redo the figures of Dai and Walter's paper",
}
_LOG_COLUMNS = {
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
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    """Parse the command line.

    An option with several words may have taken ENV_ID or FILE too, as in ``--time t a.csv``.
    """
    given = vars(_make_parser().parse_args(argv))
    words, times = given.get("policy", []), given.get("time", [])
    strangers = [word for word in words if not _names_policy(word)]
    if given["command"] == "log" and "source" not in given:
        if len(times) < 2:
            raise ValueError("the following arguments are required: FILE")
        given["source"] = times.pop()
    if given["command"] not in ("log", "reproduce") and "env_id" not in given:
        if len(words) > 1 and strangers:
            given["env_id"] = strangers.pop()
            words.remove(given["env_id"])
        elif len(given.get("metrics", ())) > 1:
            given["env_id"] = given["metrics"].pop()
        else:
            raise ValueError("the following arguments are required: ENV_ID")
    if "metrics" in given:
        pairs = (word.partition("=") for word in given["metrics"])
        given["metrics"] = {name: key or name for name, _, key in pairs}
    if strangers:
        raise ValueError(
            "--policy must be random, an .npy file, a saved model or a folder with .zip files in "
            f"it, got {strangers[0]!r}"
        )
    return given


def _names_policy(word: str) -> bool:
    path = Path(word).expanduser()
    return (
        word == "random" or path.suffix.lower() == ".npy" or is_model(path) or any(models_in(path))
    )


def _make_parser() -> argparse.ArgumentParser:
    purpose = "What a policy is worth: discounted state values with error bars."
    parser = _Parser(prog="gym-loop", description=purpose, epilog=f"{_PICKLES}.")
    form = "pure Python" if segments.__file__.endswith(".py") else "compiled"
    version = f"gym-loop {__version__} ({form} kernel)"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    evaluate, compare, mistakes, log, reproduce = (
        commands.add_parser(name, help=purpose, description=purpose).add_argument
        for name, purpose in _COMMANDS.items()
    )
    flag: dict[str, Any] = {"action": "store_true"}
    words: dict[str, Any] = {"nargs": "+", "action": "extend"}

    compare("--policy", **words, required=True, help=f"each is {_POLICY}")
    for add in (evaluate, mistakes):
        add("--policy", **words, help=f"{_POLICY} (default: random)")
    for add in (evaluate, compare, mistakes):
        add("env_id", nargs="?", metavar="ENV_ID", help="such as FrozenLake-v1, or module:Env-v0")
        each = "once, or once for each model (default: found from its file)"
        add("--algo", action="append", help=f"such as ppo or dqn; {each}")
        meaning = f"saved VecNormalize statistics, or false for none; {each}"
        add("--vec-normalize", action="append", type=_or_flag, metavar="FILE", help=meaning)
        add("--stochastic", **flag, help="sample a model's actions")
        meaning = "arguments of the environment, such as is_slippery=False; or one JSON object"
        add("--env-kwargs", **words, type=keywords, metavar="KEY=VALUE", help=meaning)
        add("--max-episode-steps", type=count, metavar="N", help="the time limit")
        add("--n-steps", type=count, help="the budget of a policy (default: 100000)")
        add("--seed", type=int, help="makes the run repeatable")
        add("--n-jobs", type=int, help="worker processes; -1 for one per core (default: 1)")
    for add in (evaluate, compare):
        add("--n-envs", type=count, help="copies to step together (default: 1)")
        add("--n-episodes", type=count, metavar="N", help="stop after this many episodes")
        add("--precision", type=float, help="stop once a half-width is this small")
        meaning = f"value (the default), {', '.join(AVERAGES)}, or one of --metrics"
        add("--precision-of", metavar="METRIC", help=meaning)
        meaning = "keys of the info of an episode's last step, to average; NAME=KEY renames one"
        add("--metrics", **words, metavar="KEY", help=meaning)
        add("--min-steps", type=count, help="before --precision stops (default: 10000)")
    evaluate("--exact", **flag, help="show the exact values too")
    meaning = f"{', '.join(METRICS)}, or one of --metrics (default: value)"
    compare("--by", metavar="METRIC", help=meaning)
    compare("--paired", **flag, help="the same seeds for all episodes")
    compare("--tolerance", type=float, help="race, until the leader is this close to the best")
    compare("--pool", **flag, help="value every policy from the steps of all")
    mistakes("--explore", type=float, help="the probability of a random action (default: 0.2)")

    log("source", nargs="?", metavar="FILE", help="a path, or a glob in quotes")
    for name, meaning in _LOG_COLUMNS.items():
        nargs = "+" if name in ("state", "episode", "time", "next_state") else None
        option, kind = "--" + name.replace("_", "-"), _or_flag if name == "terminated" else str
        log(option, nargs=nargs, type=kind, metavar="COLUMN", help=f"{meaning} (default: {name})")
    log("--time-format", metavar="FORMAT", help="as for strptime, such as %%d/%%m/%%Y")
    log("--encoding", help="of a file of text (default: utf-8)")

    for add in (evaluate, compare, log):
        add("--estimator", choices=list(KINDS), help="(default: loop)")
    for add in (evaluate, compare, mistakes, log):
        add("--gamma", type=float, help="the discount factor (default: a model's own, else 0.99)")
        add("--confidence", type=float, help="of the intervals (default: 0.95)")
        add("--plot", type=Path, metavar="FILE", help="save a picture, such as values.png")
        add("--json", **flag, help="print JSON, with null for NaN")

    usual = "(default: %(default)s)"
    reproduce("--runs", type=count, default=200, help=usual)
    reproduce("--n-steps", type=count, default=100_000, help=f"of each run {usual}")
    reproduce("--out", type=Path, default="reproduction", metavar="DIR", help=usual)
    reproduce("--seed", type=int, default=0, help=usual)
    reproduce("--n-jobs", type=int, default=-1, help="worker processes (default: one per core)")
    return parser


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


def _or_flag(text: str) -> str | bool:
    return {"true": True, "false": False}.get(text.lower(), text)


def _literal(text: str) -> Any:
    """JSON or Python data, else the text itself. FALSE must not pass as text, which is true."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return _or_flag(text)
