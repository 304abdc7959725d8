"""Runs several policies, to rank them."""

import inspect
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gym_loop._base.checks import as_flag, as_positive, as_seeds
from gym_loop._compare.comparators import Comparator
from gym_loop._compare.comparison import Comparison
from gym_loop._compare.pooling import Contribution, Pool
from gym_loop._compare.race import Arm, Race, blaming
from gym_loop._compare.ranking import Rule, rank
from gym_loop._estimators.arguments import refuse_instance
from gym_loop._evaluate import evaluate
from gym_loop._evaluate.evaluator import Evaluator
from gym_loop._evaluate.metrics import as_metric
from gym_loop._evaluate.options import Options
from gym_loop._evaluate.runner import Interrupted, despite_ctrl_c
from gym_loop._evaluate.seeding import PairedSeeds, borrowed_generators, next_seed, run_seeds
from gym_loop._policies import model_gamma
from gym_loop._saved import Opened, open_policies
from gym_loop._saved.seeds import Seeds

_POOLED = ("value", "episode_return", "success_rate")


class _Run(NamedTuple):
    """One policy to evaluate: its name, its number among that name's seeds, and its title."""

    name: Any
    number: int
    title: str
    policy: Any


def compare(
    policies: Mapping[Any, Any] | Iterable[Any] | str | os.PathLike[str],
    env: Any,
    *,
    by: str = "value",
    paired: bool = False,
    tolerance: float | None = None,
    pool: bool = False,
    **options: Any,
) -> Comparison:
    """Evaluate policies at one gamma, and rank them.

    Args:
        policies: Two or more policies, `Seeds` or paths of saved ones: by name, or in a list, where
            a path is its own name and any other goes by its position. Or a folder of saved
            models. Loading runs their pickled code: load only files that you trust.
        env: The environment, in any form that `evaluate` takes.
        by: The start ``"value"``; ``"episode_return"``, ``"discounted_return"`` or
            ``"success_rate"``; ``"average_reward"``, for a task that never ends; or the name of
            one of ``metrics``. More is better.
        paired: For an average over episodes: give episode k of every policy the same seed.
        tolerance: Race them: give steps only to those that could still win, and stop once the
            leader is surely within this much of the best.
        pool: Value every policy from the steps of all, by ``"value"``, ``"episode_return"`` or
            ``"success_rate"``. It needs discrete Markov states, discrete actions, and policies
            without memory.
        **options: Any other arguments of `evaluate`, such as ``n_steps``, ``metrics`` and ``seed``.
            Each policy, and each seed, gets the whole budget, or in a race at most that.

    Example:
        >>> swimmers = {"up": [1] * 6, "random": "random"}
        >>> compare(swimmers, "gym_loop/RiverSwim-v0", n_steps=20_000, seed=0).best
        'up'
    """
    if not isinstance(policies, Opened):
        policies = open_policies(policies, env, least=2)
        env = policies.environment(env)
    notes = policies.notes
    if len(policies) < 2:
        raise ValueError(f"policies must hold two or more, got {list(policies)}")
    tolerance = None if tolerance is None else as_positive("tolerance", tolerance)
    root = run_seeds(options.pop("seed", None))
    inspect.signature(evaluate).bind(None, env, **options)  # It names an unknown argument.
    given = Options(**{"min_steps": 0, **options} if tolerance or pool else options)
    refuse_instance(given.estimator, "compare")
    metric = as_metric("by", by, given.user_metrics)
    if (paired := as_flag("paired", paired)) and not metric.of_episodes:
        raise ValueError(
            "paired=True compares episodes: pass by='discounted_return', 'episode_return', "
            f"'success_rate' or one of metrics, got by={by!r}"
        )
    if (pool := as_flag("pool", pool)) or tolerance:
        _check_race("pool=True" if pool else "tolerance", policies, given)
    if pool and by not in _POOLED:
        raise ValueError(f"pool=True needs by= to be one of {_POOLED}, got by={by!r}")
    if pool and paired:
        raise ValueError(
            "pool=True does not go with paired=True: pooled steps already share their noise"
        )
    if metric.needs_steps and not given.keep_steps:
        raise ValueError(f"by={by!r} needs the steps, got keep_steps=0")
    runs = []
    for name, given_policy in policies.items():
        if isinstance(given_policy, Seeds):
            runs += [
                _Run(name, i, f"{name!r}, seed {i + 1}", x)
                for i, x in enumerate(given_policy.policies)
            ]
        else:
            runs.append(_Run(name, 0, repr(name), given_policy))
    given.gamma = _common_gamma({run.title: run.policy for run in runs}, given.gamma)
    seeds: list[Any] = root.spawn(len(runs))
    if paired:
        shared = next_seed(root)
        seeds = [
            PairedSeeds(given_policy, (shared, run.number))
            for given_policy, run in zip(seeds, runs, strict=True)
        ]

    dry_run = replace(given, n_steps=0, n_jobs=1, progress_bar=False)
    with borrowed_generators(as_seeds(0), []):
        Evaluator("random", env, dry_run).evaluate(seeds[0] if paired else None)
        for _, _, title, policy in runs:  # A bad policy should not cost the runs before it.
            with blaming(title):
                empty = Evaluator(policy, env, dry_run).evaluate(None)

    def comparator(results: dict[Hashable, Any]) -> Comparator:
        return Comparator(results, metric, paired, given.wanted)

    if pool or tolerance:
        if pool and not empty._has_states:
            raise ValueError("pool=True needs discrete states: pass state_fn, or leave pool out")
        given.gamma = empty.gamma
        shared_steps = Pool(dict(policies), empty.gamma, given.deterministic) if pool else None
        arms = []
        for (name, _, _, policy), seed in zip(runs, seeds, strict=True):
            listeners = [Contribution(shared_steps, name)] if shared_steps else []
            arms.append(Arm(name, Evaluator(policy, env, given, listeners), seed))
        return Race(arms, comparator, shared_steps, tolerance, given, empty, notes).run()

    results: dict[Any, Any] = {}

    def keep(name: Hashable, result: Any) -> None:
        several = isinstance(policies[name], Seeds)
        results[name] = (*results.get(name, ()), result) if several else result

    for (name, _, title, policy), seed in zip(runs, seeds, strict=True):
        try:
            with blaming(title):
                keep(name, Evaluator(policy, env, given).evaluate(seed))
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                keep(name, stop.result)
            so_far = despite_ctrl_c(
                lambda: rank(comparator(results), Rule(), [*notes], finished=False)
            )
            raise Interrupted(so_far) from None
    return despite_ctrl_c(lambda: rank(comparator(results), Rule(), [*notes]))


def _check_race(asked: str, policies: Mapping[Hashable, Any], options: Options) -> None:
    """Raise if the policies or the options do not suit a race or pooling, as ``asked``."""
    for name, given in policies.items():
        if isinstance(given, Seeds):
            raise ValueError(
                f"{asked} is for single policies, but {name!r} is Seeds, whose spread no number of "
                "steps would narrow"
            )
    refused = ["precision"]
    if asked == "pool=True":
        refused += ["states", "return_range"]
    for name in refused:
        if (value := getattr(options, name)) is not None:
            raise ValueError(f"{asked} does not go with {name}, got {name}={value!r}")


def _common_gamma(policies: Mapping[str, Any], gamma: float | None) -> float | None:
    """The one discount factor for all policies. If models differ, the user must choose."""
    trained = {
        name: g for name, policy in policies.items() if (g := model_gamma(policy)) is not None
    }
    if gamma is None and len(set(trained.values())) > 1:
        listed = ", ".join(f"{name}: {g}" for name, g in trained.items())
        raise ValueError(f"the models were trained at different gammas ({listed}): pass gamma")
    return next(iter(trained.values()), None) if gamma is None else gamma
