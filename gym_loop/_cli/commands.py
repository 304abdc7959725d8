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

from gym_loop._base.checks import as_count, check_choice
from gym_loop._cli.arguments import LOG_COLUMNS, Default
from gym_loop._cli.policies import Source, find_sources, load_policies
from gym_loop._compare import compare
from gym_loop._evaluate import evaluate
from gym_loop._evaluate.actions import evaluate_actions
from gym_loop._evaluate.run import Interrupted
from gym_loop._logs.logs import read_log
from gym_loop._theory.exact import exact_values
from gym_loop._theory.paper import reproduce

EnvMaker = Callable[[], gym.Env[Any, Any]]


def run_evaluate(arguments: Namespace) -> None:
    canvas, exact = _canvas(arguments.plot), None
    policy, env = _one_policy(arguments)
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

    result = _run(partial(evaluate, policy, env, **_options(arguments)), show)
    _plot(canvas, arguments.plot, "plot_values", result, env, exact=exact)


def run_mistakes(arguments: Namespace) -> None:
    canvas = _canvas(arguments.plot)
    policy, env = _one_policy(arguments)
    result = _run(
        partial(evaluate_actions, policy, env, **_options(arguments)), _printer(arguments)
    )
    _plot(canvas, arguments.plot, "plot_values", result, env)


def run_compare(arguments: Namespace) -> None:
    canvas = _canvas(arguments.plot)
    policies, env = _policies(find_sources(arguments.policy), arguments)
    options = _options(arguments) | {"by": arguments.by, "paired": arguments.paired}
    if arguments.tolerance is not None:
        options["tolerance"] = arguments.tolerance
    if arguments.pool:
        options["pool"] = True
    comparison = _run(partial(compare, policies, env, **options), _printer(arguments))
    if canvas:
        from gym_loop._plots.ranks import size_for

        canvas.set_size_inches(size_for(len(policies)))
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


def _one_policy(arguments: Namespace) -> tuple[Any, EnvMaker]:
    if len(sources := find_sources(arguments.policy or ["random"])) > 1:
        names = [source.name for source in sources]
        raise ValueError(f"{arguments.command} takes one --policy, got {names}: use compare")
    policies, env = _policies(sources, arguments)
    return policies[sources[0].name], env


def _policies(sources: list[Source], arguments: Namespace) -> tuple[dict[str, Any], EnvMaker]:
    """The policies by name, and the environment to run them in."""
    keywords = {key: value for given in arguments.env_kwargs for key, value in given.items()}
    if arguments.max_episode_steps is not None:
        keywords["max_episode_steps"] = as_count(
            "--max-episode-steps", arguments.max_episode_steps, 1
        )
    with redirect_stdout(sys.stderr):
        policies, trained_with = load_policies(sources, arguments, keywords)
    return policies, _env_maker(arguments.env_id, trained_with | keywords)


def _print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, allow_nan=False))


def _options(arguments: Namespace) -> dict[str, Any]:
    names = "gamma n_steps n_episodes precision confidence estimator seed n_jobs n_envs explore"
    options = {name: getattr(arguments, name) for name in names.split() if name in arguments}
    if "min_steps" in arguments and not isinstance(arguments.min_steps, Default):
        options["min_steps"] = arguments.min_steps  # It holds a race back only if it is given.
    return {
        **options,
        "deterministic": not arguments.stochastic,
        "progress_bar": sys.stderr.isatty(),
    }


def _env_maker(env_id: str, keywords: dict[str, Any]) -> EnvMaker:
    make = partial(gym.make, env_id, **{"disable_env_checker": True, **keywords})
    try:
        with redirect_stdout(sys.stderr):
            make().close()
    except Exception as error:  # An environment may refuse its arguments in any way.
        raise ValueError(f"cannot make {env_id}: {type(error).__name__}: {error}") from error
    return make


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
