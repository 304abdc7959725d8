"""The arguments of a run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gym_loop._base.checks import as_count, as_flag, as_number, as_positive, check_choice
from gym_loop._estimators.arguments import EstimatorLike
from gym_loop._evaluate.user_metrics import MetricsLike, as_user_metrics
from gym_loop._intervals.interval import Interval
from gym_loop._steps.states import StateFn, to_states

AVERAGES = {
    "episode_return": "reward",
    "discounted_return": "discounted_reward",
    "episode_length": "length",
    "success_rate": "success",
}


@dataclass(kw_only=True)
class Options:
    """The arguments of `evaluate`, which explains them, with their defaults and their checks.

    The last four are not for users. A function sets them by what it needs of the run.

    Attributes:
        needs_states: Whether a run is of no use without states.
        blind: Whether to make no states and keep no image, unless the policy goes by states.
        explore: The probability of a random action in place of the policy's, if it is to explore.
        episode_seed: What each episode's own seed is made from, if they are to have one.
    """

    gamma: float | None = None
    n_steps: int = 100_000
    precision: float | None = None
    precision_of: str = "value"
    min_steps: int = 10_000
    deterministic: bool = True
    estimator: EstimatorLike = "loop"
    states: Iterable[Any] | None = None
    state_fn: StateFn | None = None
    confidence: float = 0.95
    interval: str = "normal"
    return_range: tuple[float, float] | None = None
    n_jobs: int = 1
    cache_policy: bool | None = None
    progress_bar: bool = False
    n_episodes: int | None = None
    keep_steps: int = 1_000_000
    label_fn: Callable[[Any], str] | None = None
    n_envs: int = 1
    metrics: MetricsLike = None

    needs_states: bool = False
    blind: bool = False
    explore: float | None = None
    episode_seed: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self.wanted = Interval.parse(self.confidence, self.interval, self.return_range)
        self.n_steps = as_count("n_steps", self.n_steps)
        self.min_steps = as_count("min_steps", self.min_steps)
        self.deterministic = as_flag("deterministic", self.deterministic)
        self.n_jobs, self.n_envs = _as_workers(self.n_jobs), as_count("n_envs", self.n_envs, 1)
        if self.precision is not None:
            self.precision = as_positive("precision", self.precision)
        self.metrics = self.user_metrics = as_user_metrics(self.metrics)
        averages = dict.fromkeys([*AVERAGES, *self.user_metrics])
        check_choice("precision_of", self.precision_of, ("value", *averages))
        if self.states is not None:
            self.states = to_states(self.states)
        if self.cache_policy is not None:
            self.cache_policy = as_flag("cache_policy", self.cache_policy)
        if self.n_episodes is not None:
            self.n_episodes = as_count("n_episodes", self.n_episodes, 1)


def _as_workers(n_jobs: int) -> int:
    if as_number("n_jobs", n_jobs) < 0:
        import joblib

        n_jobs = joblib.effective_n_jobs(n_jobs)
    return as_count("n_jobs", n_jobs, 1)
