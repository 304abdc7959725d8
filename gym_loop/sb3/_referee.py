"""Judges models by real episodes, and plans how many those are to be."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from gym_loop._base.checks import as_seeds
from gym_loop._compare.unseen import allowing_for
from gym_loop._evaluate.evaluation import AVERAGES
from gym_loop._evaluate.evaluator import Evaluator, Options
from gym_loop._evaluate.seeding import borrowed_generators
from gym_loop._intervals.interval import t_score
from gym_loop._intervals.means import varies
from gym_loop._intervals.results import Estimate
from gym_loop._policies.sb3 import normalizers_of
from gym_loop._recording import view_of
from gym_loop._recording.envs import opened
from gym_loop._recording.sb3 import normalizers
from gym_loop._recording.tasks import difference
from gym_loop._sources.progress import risk_of_try
from gym_loop.sb3._scores import EvaluatedScore

_LEAST_EPISODES, _SHARE_OF_STEPS = 5, 0.1
_EPISODES_TO_STOP = 100  # In all. They miss an outcome of one in thirty in under 5% of runs.
_SIZES_OF_A_TRY = np.unique(np.geomspace(2, 100_000, 60).astype(int)).tolist()
_MARGIN = 1.25  # On what the latest look has shown to be needed.
# For each figure, what an episode's outcome is. A success rate allows for both outcomes anyway.
_OUTCOMES = {
    "episode_return": "episode_return",
    "episode_length": "episode_length",
    "discounted_return": "discounted_return",
    "value": "discounted_return",
}


class Referee:
    """It leaves training's random numbers alone.

    Attributes:
        n_steps: Those that it has taken.
        span: The widest range of one look's returns.
        wanted: The episodes that the next look needs to show a target, if the last seemed to reach
            it; else 0. Such a look is a *try*.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.n_steps, self.wanted, self.n_tries = env, 0, 0, 0
        self.span, self._n_episodes, self._n_envs = 0.0, 0, 1
        self._longest = self._mean_length = 1.0  # In the latest look that had a return.
        self._time_limit, self._steps_to_retry = math.inf, 0.0
        self._extremes: dict[str, tuple[float, float]] = {}  # By outcome, for `hedged`.

    def difference_from(self, training_env: Any) -> str:
        """What shows that training has another task, if anything does."""
        with borrowed_generators(as_seeds(0), []), opened(self.env) as env:
            view = view_of(env)
            self._time_limit, self._n_envs = view.time_limit or math.inf, view.n_envs
            return difference(view_of(training_env), view)

    def judge(self, model: Any, options: Options, seed: Any, *listeners: Any) -> EvaluatedScore:
        # Making an environment may draw random numbers, so that is left to `evaluate`.
        given, was_training = self.env, model.policy.training
        env = (lambda: in_step(given(), model)) if callable(given) else in_step(given, model)
        result = Evaluator(model, env, options, listeners).evaluate(seed)
        model.policy.set_training_mode(was_training)

        lengths = result.episodes["length"]
        self.n_steps += result.n_steps
        self._n_episodes += len(lengths)
        self.span = max(self.span, np.ptp(result.episodes["return"].tolist() or [0]))
        if math.isnan(result.episode_return.value):  # To creep up on it would waste every look.
            one_each = self._n_envs * self._time_limit
            most = one_each if result.n_steps < one_each else math.inf
            self._steps_to_retry = min(2 * result.n_steps, most)
        else:
            self._longest = max(*lengths.tolist(), *result._unfinished)
            self._mean_length, self._steps_to_retry = float(lengths.mean()), 0
        figures = {name: getattr(result, name) for name in AVERAGES}
        return EvaluatedScore({"value": result.start, **figures}, result)

    def recall(self, history: Mapping[str, Any]) -> None:
        """A run that resumes has met outcomes at least as extreme as its earlier means."""
        for outcome in _OUTCOMES.values():
            if means := [mean for mean in history.get(outcome, []) if math.isfinite(mean)]:
                self._extremes[outcome] = min(means), max(means)

    def hedged(self, score: EvaluatedScore) -> EvaluatedScore:
        """A look of few episodes may have missed any outcome that earlier looks have met."""
        figures, confidence = dict(score.figures), score.result.confidence
        for name, outcome in _OUTCOMES.items():
            if not len(own := score.result._sample(outcome)):
                continue
            seen = np.append(own, self._extremes.get(outcome, ()))
            least, greatest = self._extremes[outcome] = seen.min(), seen.max()
            if varies(seen):
                reach = own.mean() - least, greatest - own.mean()
                figures[name] = allowing_for(figures[name], reach, len(own), confidence)
        return replace(score, figures=figures, span=self.span)

    def afford(self, timestep: int, n_episodes: int | None, last: bool) -> tuple[int, int]:
        """What is left of a tenth of training's steps, and the episodes to ask for.

        No steps until the least number of episodes should fit. Unless told how many, it asks for
        those that a quarter of the steps should give.
        """
        budget = int(_SHARE_OF_STEPS * timestep)
        n_steps = budget - self.n_steps
        if self._cost(self.wanted) > max(n_steps, budget / 2):  # Looks would pause for too long.
            self.wanted = 0
        least = max(n_episodes or _LEAST_EPISODES, self.wanted)
        if n_steps < max(self._steps_to_retry, self._cost(1 if last else least)):
            return 0, 0
        if n_episodes:
            return n_steps, least
        if self._n_episodes and not self._steps_to_retry:
            least = max(least, int(n_steps / 4 / self._mean_length))
        return n_steps, max(least, self._n_envs)

    def _cost(self, n_episodes: int) -> float:
        """All environments go on until the last has its share."""
        each = -(-n_episodes // self._n_envs)
        usual = min(_MARGIN * self._mean_length, self._longest)
        return self._n_envs * ((each - 1) * usual + self._longest)

    def shows(self, mean: Estimate, target: float, n_looks: int) -> bool:
        """Whether a look's return has surely reached the target. If it only seems to, plan a try.

        Half the risk is for all looks, and half for the tries, which are few.
        """
        self.n_tries += bool(self.wanted)
        risk = risk_of_try(min(n_looks, self.n_tries) if self.wanted else n_looks) / 2
        self.wanted, lead = 0, mean.value - target
        if not lead >= 0:
            return False
        if self._margin(mean, mean.count, self._n_episodes, risk) <= lead:
            return True
        risk = risk_of_try(self.n_tries + 1) / 2
        enough = (
            n
            for n in _SIZES_OF_A_TRY
            if _MARGIN * self._margin(mean, n, self._n_episodes + n, risk) <= lead
        )
        self.wanted = next(enough, 0)
        return False

    def _margin(self, mean: Estimate, n: int, n_seen: int, risk: float) -> float:
        """Student's, for ``n`` such episodes, with an unseen outcome as far off as any so far.

        One that is further off can only be ruled out by enough episodes in all, ``n_seen``.
        """
        if n < 2 or n_seen < _EPISODES_TO_STOP:
            return math.inf
        stderr = np.nan_to_num(mean.stderr) * math.sqrt(mean.count / n)
        least, _ = self._extremes.get("episode_return", (math.inf, math.inf))
        reach = max(self.span, mean.value - least)
        return math.hypot(t_score(1 - 2 * risk, n) * stderr, reach * math.log(risk) / n)


def in_step(env: Any, model: Any) -> Any:
    """``env``, with the statistics of each of the model's ``VecNormalize`` in its like."""
    trained, own = normalizers_of(model), normalizers(env) if isinstance(env, VecEnv) else []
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
    return env
