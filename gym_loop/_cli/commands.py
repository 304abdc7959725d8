"""What each command does."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from gym_loop._checks import as_count, check_choice
from gym_loop._cli.arguments import LOG_COLUMNS
from gym_loop._compare import compare
from gym_loop._evaluate import evaluate
from gym_loop._evaluate_actions import evaluate_actions
from gym_loop._evaluation import Interrupted
from gym_loop._io.logs import read_log
from gym_loop._theory.exact import exact_values
from gym_loop._theory.paper import reproduce


def run_evaluate(arguments: Namespace) -> None:
    canvas, exact = _canvas(arguments.plot), None
    env, options, policy = _env_maker(arguments), _options(arguments), _one_policy(arguments)
    if arguments.exact:
        with redirect_stdout(sys.stderr):
            exact = exact_values(
                policy, env, gamma=arguments.gamma, deterministic=not arguments.stochastic
            )

    def show(result: Any) -> None:
        if arguments.json:
            _print_json(result.to_dict() | ({} if exact is None else {"exact": exact.to_dict()}))
        else:
            print(result._page(exact).text())

    result = _run(partial(evaluate, policy, env, **options), show)
    _plot(canvas, arguments.plot, "plot_values", result, env, exact=exact)


def run_mistakes(arguments: Namespace) -> None:
    canvas, env, policy = _canvas(arguments.plot), _env_maker(arguments), _one_policy(arguments)
    result = _run(
        partial(evaluate_actions, policy, env, **_options(arguments)), _printer(arguments)
    )
    _plot(canvas, arguments.plot, "plot_values", result, env)


def run_compare(arguments: Namespace) -> None:
    canvas, env = _canvas(arguments.plot), _env_maker(arguments)
    policies = _policies(arguments.policy, arguments.algo)
    comparison = _run(
        partial(
            compare, policies, env, by=arguments.by, paired=arguments.paired, **_options(arguments)
        ),
        _printer(arguments),
    )
    _plot(canvas, arguments.plot, "plot_comparison", comparison)


def run_log(arguments: Namespace) -> None:
    canvas = _canvas(arguments.plot)
    if arguments.file is None:
        if len(arguments.time or ()) < 2:
            raise ValueError("the following arguments are required: FILE")
        arguments.file = arguments.time.pop()  # As in `--time month log.csv`.
    columns = {name: given for name in LOG_COLUMNS if (given := getattr(arguments, name))}
    if (word := columns.get("terminated", "").lower()) in ("true", "false"):
        columns["terminated"] = word == "true"
    if [name.lower() for name in columns.get("time", ())] == ["false"]:
        columns["time"] = False
    run = read_log(
        arguments.file, **columns, time_format=arguments.time_format, encoding=arguments.encoding
    )
    result = run.estimate(
        arguments.gamma, estimator=arguments.estimator, confidence=arguments.confidence
    )
    _printer(arguments)(result)
    _plot(canvas, arguments.plot, "plot_values", result)


def run_reproduce(arguments: Namespace) -> None:
    from gym_loop import plotting  # noqa: F401 (without matplotlib, it says how to get it)
    from gym_loop._plots.paper import figure_1, figure_2

    (out := arguments.out).mkdir(parents=True, exist_ok=True)
    outcome = reproduce(
        arguments.runs, arguments.n_steps, arguments.seed, arguments.n_jobs, sys.stderr.isatty()
    )
    print(table := outcome.table())
    (out / "table.md").write_text(table + "\n", encoding="utf-8")
    figure_1(outcome).savefig(out / "figure1.png")
    figure_2(outcome).savefig(out / "figure2.png")
    print(f"Wrote figure1.png, figure2.png and table.md to {out}")


def _run(work: Callable[[], Any], show: Callable[[Any], None]) -> Any:
    """Show the result, or what there is of it at Ctrl-C. Nothing else gets to stdout."""
    try:
        with redirect_stdout(sys.stderr):
            result = work()
    except Interrupted as stop:
        show(stop.result)
        raise
    show(result)
    return result


def _printer(arguments: Namespace) -> Callable[[Any], None]:
    return lambda result: _print_json(result.to_dict()) if arguments.json else print(result)


def _plot(canvas: Any, path: Path, plot: str, *arguments: Any, **options: Any) -> None:
    if canvas:
        from gym_loop import plotting

        with redirect_stdout(sys.stderr):
            getattr(plotting, plot)(*arguments, **options, ax=canvas.subplots())
        canvas.savefig(path)


def _one_policy(arguments: Namespace) -> Any:
    if len(names := arguments.policy or ["random"]) > 1:
        raise ValueError(f"{arguments.command} takes one --policy, got {names}: use compare")
    return next(iter(_policies(names, arguments.algo).values()))


def _print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, allow_nan=False))


def _options(arguments: Namespace) -> dict[str, Any]:
    names = "gamma n_steps n_episodes precision min_steps confidence estimator seed n_jobs explore"
    options = {name: getattr(arguments, name) for name in names.split() if name in arguments}
    return {
        **options,
        "deterministic": not arguments.stochastic,
        "progress_bar": sys.stderr.isatty(),
    }


def _env_maker(arguments: Namespace) -> Callable[[], gym.Env[Any, Any]]:
    keywords = {key: value for given in arguments.env_kwargs for key, value in given.items()}
    if arguments.max_episode_steps is not None:
        keywords["max_episode_steps"] = as_count(
            "--max-episode-steps", arguments.max_episode_steps, 1
        )
    make = partial(gym.make, arguments.env_id, **{"disable_env_checker": True, **keywords})
    try:
        with redirect_stdout(sys.stderr):
            make().close()
    except Exception as error:  # An environment may refuse its arguments in any way.
        raise ValueError(
            f"cannot make {arguments.env_id}: {type(error).__name__}: {error}"
        ) from error
    return make


def _policies(names: list[str], algos: list[str]) -> dict[str, Any]:
    models = [name for name in names if name.lower().endswith(".zip")]
    if models and not algos:
        raise ValueError(f"{models[0]} needs --algo, such as --algo ppo")
    if algos and (not models or len(algos) not in (1, len(models))):
        raise ValueError(f"give --algo once, or once for each .zip, got {algos} for {models}")
    algo = iter(algos * len(models))
    policies = {}
    for position, name in enumerate(names, 1):
        label = f"{name} ({position})" if names.count(name) > 1 else name
        policies[label] = _policy(name, next(algo) if name in models else None)
    return policies


def _policy(name: str, algo: str | None) -> Any:
    if name == "random":
        return name
    if not (algo or name.lower().endswith(".npy")):
        raise ValueError(f"--policy must be random, an .npy file or a .zip file, got {name!r}")
    if not (path := Path(name).expanduser()).is_file():
        raise FileNotFoundError(f"no such file: {name}")
    if algo:
        from gym_loop.sb3._loading import load_model

        return load_model(path, algo)
    try:
        return np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{name} is not an .npy array of numbers") from error


def _canvas(path: Path | None) -> Any:
    """A figure that can be saved to ``path``, checked before the run."""
    if path is None:
        return None
    from gym_loop import plotting  # noqa: F401, I001 (without matplotlib, it says how to get it)
    from matplotlib.figure import Figure

    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot: no such folder: {path.parent}")
    figure = Figure(layout="constrained", dpi=130)
    formats = tuple(figure.canvas.get_supported_filetypes())
    check_choice("the ending of --plot", path.suffix[1:].lower(), formats)
    return figure
