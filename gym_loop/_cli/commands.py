"""What each command does. It takes its options by name, and hands on the rest."""

import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from gym_loop._base.checks import as_count, check_choice
from gym_loop._compare import compare
from gym_loop._evaluate import evaluate
from gym_loop._evaluate.actions import evaluate_actions
from gym_loop._evaluate.runner import Interrupted
from gym_loop._logs.logs import read_log
from gym_loop._saved import Opened, open_policies
from gym_loop._theory.exact import exact_values
from gym_loop._theory.paper import reproduce

_RUNS: dict[str, Any] = {"evaluate": evaluate, "mistakes": evaluate_actions, "compare": compare}


def run(command: str, plot: Path | None = None, **options: Any) -> None:
    """Show the result, or what there is of it at Ctrl-C. Nothing else gets to stdout."""
    if command == "reproduce":
        return _reproduce(**options)
    show = partial(_show, options.pop("json", False))
    plotting = plot and _plotting(plot)
    env = exact = None
    try:
        with redirect_stdout(sys.stderr):
            if command == "log":
                result = _value_log(**options)
            else:
                policy, env, options = _set_up(command, **options)
                if options.pop("exact", False):
                    gamma, deterministic = options.get("gamma"), options["deterministic"]
                    exact = exact_values(policy, env, gamma=gamma, deterministic=deterministic)
                result = _RUNS[command](policy, env, **options, progress_bar=sys.stderr.isatty())
    except Interrupted as stop:
        show(stop.result, exact)
        raise
    show(result, exact)
    if plotting:
        with redirect_stdout(sys.stderr):
            if command == "compare":
                ax = plotting.plot_comparison(result)
            else:
                ax = plotting.plot_values(result, env, exact=exact)
        ax.figure.savefig(plot, dpi=130)


def _set_up(
    command: str,
    env_id: str,
    policy: Sequence[str] = ("random",),
    algo: Sequence[str] = (),
    vec_normalize: Sequence[str | bool] = (),
    env_kwargs: Sequence[dict[str, Any]] = (),
    max_episode_steps: int | None = None,
    stochastic: bool = False,
    **options: Any,
) -> tuple[Any, Any, dict[str, Any]]:
    """The policy or policies, what makes the environment, and the options of the run."""
    keywords = {key: value for given in env_kwargs for key, value in given.items()}
    if max_episode_steps is not None:
        keywords["max_episode_steps"] = as_count("--max-episode-steps", max_episode_steps, 1)
    least = 2 if command == "compare" else 1
    policies = open_policies(policy, env_id, least, keywords, algo, vec_normalize)
    env = partial(gym.make, env_id, **{"disable_env_checker": True, **policies.env_kwargs})
    try:
        env().close()
    except Exception as error:  # An environment may refuse its arguments in any way.
        raise ValueError(f"cannot make {env_id}: {type(error).__name__}: {error}") from error
    options["deterministic"] = not stochastic
    return policies if command == "compare" else _only(policies, command), env, options


def _only(policies: Opened, command: str) -> Any:
    if len(policies) > 1:
        raise ValueError(f"{command} takes one --policy, got {list(policies)}: use compare")
    for note in policies.notes:
        warnings.warn(note, stacklevel=1)
    return next(iter(policies.values()))


def _value_log(
    gamma: Any = None, estimator: str = "loop", confidence: float = 0.95, **log: Any
) -> Any:
    if [name.lower() for name in log.get("time", ())] == ["false"]:
        log["time"] = False
    return read_log(**log).estimate(gamma, estimator=estimator, confidence=confidence)


def _reproduce(out: Path, **options: Any) -> None:
    from gym_loop import plotting  # noqa: F401 (without matplotlib, it says how to get it)
    from gym_loop._plots.paper import figure_1, figure_2

    out.mkdir(parents=True, exist_ok=True)
    outcome = reproduce(**options, progress_bar=sys.stderr.isatty())
    print(table := outcome.table())
    (out / "table.md").write_text(table + "\n", encoding="utf-8")
    figure_1(outcome).savefig(out / "figure1.png")
    figure_2(outcome).savefig(out / "figure2.png")
    print(f"Wrote figure1.png, figure2.png and table.md to {out}")


def _show(as_json: bool, result: Any, exact: Any) -> None:
    if as_json:
        data = result.to_dict() | ({} if exact is None else {"exact": exact.to_dict()})
        print(json.dumps(data, allow_nan=False))
    else:
        print(result if exact is None else result._page(exact).text())


def _plotting(path: Path) -> Any:
    """The plotting module, once it is sure that a picture can be saved to ``path``."""
    from gym_loop import plotting  # noqa: I001 (without matplotlib, it says how to get it)
    from matplotlib import backend_bases, use

    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot: no such folder: {path.parent}")
    formats = tuple(backend_bases.FigureCanvasBase.get_supported_filetypes())
    check_choice("the ending of --plot", path.suffix[1:].lower(), formats)
    use("agg")
    return plotting
