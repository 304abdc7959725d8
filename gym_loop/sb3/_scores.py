"""What a look says of a model, and the ways of judging one that need no states."""

import copy
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from gym_loop._base.checks import as_seeds
from gym_loop._evaluate.evaluation import AVERAGES, Evaluation
from gym_loop._evaluate.evaluator import Evaluator, Options
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._intervals.interval import t_score
from gym_loop._intervals.results import NO_ESTIMATE, Estimate
from gym_loop._policies.sb3 import normalizers_of
from gym_loop._recording import view_of
from gym_loop._recording.envs import layers, opened, sub_envs
from gym_loop._recording.sb3 import normalizers
from gym_loop._sources.progress import risk_of_try

_LEAST_EPISODES, _SHARE_OF_STEPS, _RARE = 5, 0.1, 0.05


@dataclass
class Score:
    """Figures of one model, by name: ``"value"``, and the averages over episodes."""

    figures: dict[str, Estimate]

    def __getitem__(self, name: str) -> Estimate:
        return self.figures.get(name, NO_ESTIMATE)

    def merit(self, name: str) -> float:
        """What models are ranked by; NaN if it lacks that figure."""
        return self[name].value

    def least_return(self, n_looks: int) -> float:
        """A lower bound that allows for this many looks; NaN if there is none."""
        return math.nan

    def of_rival(self, model: Any, latest: "Score | None") -> "Score":
        """Another model's score, in a form that can be held against this one."""
        return latest or Score({})


@dataclass
class EvaluatedScore(Score):
    """From real episodes.

    Attributes:
        span, n_seen: Over all evaluations so far, the widest range of one's returns; the episodes.
    """

    result: Evaluation
    span: float
    n_seen: int

    def least_return(self, n_looks: int) -> float:
        """Student's bound, less an unseen outcome as far off as any so far.

        A task counts as deterministic once its episodes rule out an outcome of one in twenty.
        """
        mean, risk = self["episode_return"], risk_of_try(n_looks)
        if mean.count < 2 or (not self.span and self.n_seen < -math.log(risk) / _RARE):
            return math.nan
        noise = t_score(1 - 2 * risk, mean.count) * np.nan_to_num(mean.stderr)
        return mean.value - math.hypot(noise, self.span * math.log(risk) / mean.count)


class Referee:
    """Judges models by real episodes, and leaves training's random numbers alone.

    Attributes:
        n_steps: Those that it has taken.
        effort: How many times the usual episodes the next evaluation is to have.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.n_steps, self.effort = env, 0, 1
        self._span, self._n_episodes = 0.0, 0
        self._longest, self._mean_length, self._n_envs = 1, math.inf, 1

    def judge(self, model: Any, options: Options, seed: Any, *listeners: Any) -> EvaluatedScore:
        def in_step(env: Any) -> Any:
            if isinstance(env, VecEnv):
                _copy_statistics(normalizers_of(model), normalizers(env))
            return env

        # Making an environment may draw random numbers, so that is left to `evaluate`.
        env = (lambda: in_step(self.env())) if callable(self.env) else in_step(self.env)
        was_training = model.policy.training
        result = Evaluator(model, env, options, listeners).evaluate(seed)
        model.policy.set_training_mode(was_training)

        episodes, self._n_envs = result.episodes, result._n_envs
        self.n_steps += result.n_steps
        self._n_episodes += len(episodes["return"])
        self._span = max(self._span, np.ptp(episodes["return"].tolist() or [0]))
        self._longest = max(self._longest, *episodes["length"].tolist(), *result._unfinished, 1)
        self._mean_length = episodes["length"].mean() if len(episodes["length"]) else math.inf
        figures = {name: getattr(result, name) for name in AVERAGES}
        return EvaluatedScore(
            {"value": result.start, **figures}, result, self._span, self._n_episodes
        )

    def afford(
        self, timestep: int, n_episodes: int | None, last: bool, n_models: int
    ) -> tuple[int, int]:
        """Each model's share of what is left of a tenth of training's steps, and its episodes.

        No steps until the least number of episodes would fit, were each as long as any so far.
        Unless told how many, it asks for those that a quarter of the steps should give.
        """
        n_steps = (int(_SHARE_OF_STEPS * timestep) - self.n_steps) // n_models
        least = (n_episodes or _LEAST_EPISODES) * self.effort
        if n_steps < self._longest * max(1 if last else least, self._n_envs):
            return 0, 0
        return n_steps, least if n_episodes else max(least, int(n_steps / 4 / self._mean_length))

    def is_like(self, training_env: Any) -> bool:
        """Whether the two are one task, as far as their time limits and their specs show."""
        with borrowed_generators(as_seeds(0), []), opened(self.env) as env:
            limits = {view_of(each).time_limit for each in (env, training_env)}
            specs = [getattr(x, "spec", None) for x in (*cores(env), *cores(training_env))]
        tasks = {repr((x.id, sorted((x.kwargs | {"render_mode": 0}).items()))) for x in specs if x}
        return len(limits) == 1 and len(tasks) <= 1


class TrainingEpisodes:
    """The returns of the latest training episodes: the judge of last resort.

    Attributes:
        monitor_differs: Whether a ``Monitor`` has reported another return for one.
    """

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=50)
        self.monitor_differs = False

    def start(self, n_envs: int, was_reset: bool) -> None:
        self._totals = [0.0 if was_reset else math.nan] * n_envs

    def step(self, rewards: Any, dones: Any, infos: Any) -> None:
        for i, (reward, done) in enumerate(zip(rewards.tolist(), dones.tolist(), strict=True)):
            total = self._totals[i] + reward
            self._totals[i] = 0.0 if done else total
            if done and not math.isnan(total):
                self._latest.append(total)
                theirs = infos[i].get("episode", {}).get("r", total)
                self.monitor_differs |= not math.isclose(total, theirs, rel_tol=1e-3, abs_tol=1e-3)

    def mean(self) -> float:
        return float(np.mean(self._latest)) if self._latest else math.nan


class TrainingScore(Score):
    """From the training episodes. A model carries its own, also in its file."""

    @classmethod
    def of(cls, model: Any) -> "TrainingScore":
        mean = float(getattr(model, "_gym_loop_return", math.nan))
        return cls({"episode_return": Estimate(mean, math.nan, math.nan, math.nan, 0)})

    def of_rival(self, model: Any, latest: Score | None) -> Score:
        return self.of(model)


def cores(env: Any) -> list[Any]:
    """The innermost environments in this process."""
    return [layers(each)[-1] for each in (env, *sub_envs(env))]


def _copy_statistics(trained: list[Any], own: list[Any]) -> None:
    """From each ``VecNormalize`` of the training env to its like in the evaluation env."""
    sources, targets = ([x for x in each if x.norm_obs] for each in (trained, own))
    if targets and len(targets) != len(sources):
        raise ValueError(
            f"eval_env normalises observations with {len(targets)} VecNormalize, but the training "
            f"env with {len(sources)}: wrap the two alike"
        )
    for source, target in zip(sources, targets, strict=False):
        target.obs_rms = copy.deepcopy(source.obs_rms)
    for source, target in zip(trained, own, strict=False):
        target.ret_rms = copy.deepcopy(source.ret_rms)
