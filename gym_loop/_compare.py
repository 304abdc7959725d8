"""Runs several policies, to rank them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from gym_loop._checks import as_seeds, check_choice
from gym_loop._comparison import TITLES, Comparison
from gym_loop._core.kernel import as_flag
from gym_loop._core.states import to_states
from gym_loop._estimators import refuse_instance
from gym_loop._evaluate import evaluate
from gym_loop._evaluation import Interrupted
from gym_loop._policies import model_gamma
from gym_loop._ranking import rank
from gym_loop._rollout.seeding import PairedSeeds, borrowed_generators, next_seed, run_seeds
from gym_loop._stats.intervals import Interval


class Seeds:
    """One method, trained several times. In `compare` each of its models gives one sample.

    Attributes:
        policies: The models, or policies of any other form.
    """

    def __init__(self, policies: Iterable[Any]) -> None:
        if isinstance(policies, str | Mapping) or not isinstance(policies, Iterable):
            raise TypeError(f"Seeds takes a list of trained policies, got {policies!r}")
        self.policies = tuple(policies)
        if len(self.policies) < 2:
            raise ValueError(f"Seeds needs two or more policies, got {len(self.policies)}")


class _Run(NamedTuple):
    """One policy to evaluate: the how-manyth under its name, and what errors call it."""

    name: Any
    number: int
    title: str
    policy: Any


def compare(
    policies: Mapping[Any, Any],
    env: Any,
    *,
    by: str = "value",
    paired: bool = False,
    **options: Any,
) -> Comparison:
    """Evaluate policies at one gamma, and rank them.

    Args:
        policies: Two or more policies, or `Seeds`, by name.
        env: As for `evaluate`.
        by: The start ``"value"``, or ``"episode_return"``, ``"discounted_return"`` or
            ``"success_rate"``.
        paired: For the last three: give episode k of every policy the same seed.
        **options: Those of `evaluate`. Each policy, and each seed, gets the whole budget.

    Example:
        >>> swimmers = {"up": [1] * 6, "random": "random"}
        >>> compare(swimmers, "gym_loop/RiverSwim-v0", n_steps=20_000, seed=0).best
        'up'
    """
    if not isinstance(policies, Mapping):
        raise TypeError(f"policies must be a dict from name to policy, got {policies!r}")
    if len(policies) < 2:
        raise ValueError(f"policies must hold two or more, got {list(policies)}")
    check_choice("by", by, tuple(TITLES))
    if (paired := as_flag("paired", paired)) and by == "value":
        raise ValueError("paired=True compares episodes: pass by='discounted_return', or another")
    refuse_instance(options.get("estimator", "loop"), "compare")
    runs = []
    for name, given in policies.items():
        if isinstance(given, Seeds):
            runs += [
                _Run(name, i, f"{name!r}, seed {i + 1}", x) for i, x in enumerate(given.policies)
            ]
        else:
            runs.append(_Run(name, 0, repr(name), given))
    options["gamma"] = _common_gamma({run.title: run.policy for run in runs}, options.get("gamma"))
    if options.get("states") is not None:
        options["states"] = to_states(options["states"])
    wanted = (options.get("confidence", 0.95), options.get("interval", "normal"))
    interval = Interval.parse(*wanted, options.get("return_range"))
    root = run_seeds(options.pop("seed", None))
    seeds: list[Any] = root.spawn(len(runs))
    if paired:
        shared = next_seed(root)
        seeds = [
            PairedSeeds(own, (shared, run.number)) for own, run in zip(seeds, runs, strict=True)
        ]

    dry_run: dict[str, Any] = {**options, "n_steps": 0, "n_jobs": 1, "progress_bar": False}
    with borrowed_generators(as_seeds(0), []):
        evaluate("random", env, seed=seeds[0] if paired else None, **dry_run)
        for _, _, title, policy in runs:  # A bad policy should not cost the runs before it.
            with _blaming(title):
                evaluate(policy, env, **dry_run)

    results: dict[Any, Any] = {}

    def keep(name: Any, result: Any) -> None:
        several = isinstance(policies[name], Seeds)
        results[name] = (*results.get(name, ()), result) if several else result

    for (name, _, title, policy), seed in zip(runs, seeds, strict=True):
        try:
            with _blaming(title):
                keep(name, evaluate(policy, env, seed=seed, **options))
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                keep(name, stop.result)
            raise Interrupted(rank(results, by, paired, interval, finished=False)) from None
    return rank(results, by, paired, interval, finished=True)


@contextmanager
def _blaming(title: str) -> Iterator[None]:
    """An error keeps its type, and names the policy."""
    try:
        yield
    except Exception as error:
        error.args = (f"{title}: {error}",)
        if title not in str(error):  # It makes its text from something else.
            raise RuntimeError(f"{title}: {error!r}") from error
        raise


def _common_gamma(policies: Mapping[str, Any], gamma: float | None) -> float | None:
    own = {name: g for name, policy in policies.items() if (g := model_gamma(policy)) is not None}
    if gamma is None and len(set(own.values())) > 1:
        listed = ", ".join(f"{name}: {g}" for name, g in own.items())
        raise ValueError(f"the models were trained at different gammas ({listed}): pass gamma")
    return next(iter(own.values()), None) if gamma is None else gamma
