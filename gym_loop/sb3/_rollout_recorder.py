"""Records SB3's training steps, over calls of ``learn``, early stops and new environments."""

import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from gym_loop._base.notes import Note
from gym_loop._estimators.base import Estimator
from gym_loop._offline.trajectory import Trajectory
from gym_loop._recording.envs import check_state_fn, unbatch
from gym_loop._recording.recorder import Recorder
from gym_loop._recording.sb3 import VecEnvRecorder, VecEnvView, tap_beneath
from gym_loop._sources.live import LiveRun
from gym_loop._steps.states import StateFn
from gym_loop._steps.steps import Facts, Origin
from gym_loop.sb3 import _clock
from gym_loop.sb3._greedy import GreedyEvaluator

_SCALED_NOTE = Note(
    "scaled_rewards",
    "The training rewards are those of NormalizeReward, so the values are in its units, which "
    "change as it learns. For the task's own, use VecNormalize instead.",
)


class _Stop(NamedTuple):
    """Where a model's environments were left. Its own ``_last_obs`` is stale after an early stop.

    Attributes:
        starts: Its ``_last_episode_starts``. SB3 tells of no reset, but replaces this at each.
        batch: The raw observations; None if none had been seen.
        begin: Whether an episode begins with each.
    """

    timestep: int
    starts: Any
    batch: Any
    begin: list[bool]

    def holds(self, model: BaseAlgorithm) -> bool:
        """Whether the model has neither stepped nor reset its environments since."""
        return model.num_timesteps == self.timestep and model._last_episode_starts is self.starts


_stops: weakref.WeakKeyDictionary[Any, _Stop] = weakref.WeakKeyDictionary()


def origin_of(model: BaseAlgorithm, state_fn: StateFn | None) -> Origin:
    """The `Origin` of a model's training steps. It raises if they cannot be recorded."""
    if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
        raise TypeError(f"{type(model).__name__} does not show its steps to callbacks")
    env: Any = model.get_env()
    view = VecEnvView(env)
    if view.no_raw:
        raise ValueError(view.no_raw)
    check_state_fn(state_fn)
    if state_fn is None and model._last_obs is not None:  # They are judged again at every step.
        first = Recorder(view.origin(None), None)
        for observation in unbatch(view.raw_space, view.raw.reset(model._last_obs)):
            first.reset(observation)
    if not view.reward_scalers:
        return view.origin(state_fn)
    facts = Facts(rewards_are_scaled=True)
    return replace(view.origin(state_fn), facts=facts, notes=(_SCALED_NOTE,))


class RolloutRecorder:
    """Passes a model's training steps to the estimator, the buffer and the greedy evaluator."""

    def __init__(
        self, estimator: Estimator, keep_steps: int | None, greedy: GreedyEvaluator | None = None
    ) -> None:
        self.estimator, self.greedy = estimator, greedy
        self.origin = Origin()
        self.run = LiveRun(estimator, keep_steps, greedy.add if greedy else None)
        self._recorders: list[Recorder] = []
        self._env: Any = None
        self._stop: _Stop | None = None
        self._listening = ExitStack()

    @property
    def trajectory(self) -> Trajectory | None:
        return self.run.trajectory()

    @property
    def n_states(self) -> int:
        return self.greedy.transitions.n_states if self.greedy else len(self.estimator._kernel.rows)

    def start(self, model: Any, origin: Origin) -> None:
        """Begin a call of ``learn``.

        If the current states are unknown, the first step only establishes them.

        Unless it is known where the environments are, the first step only shows that.
        """
        env, was_reset, stop = model.get_env(), _was_reset(model), _stops.get(model)
        goes_on = env is self._env and (was_reset or (self._stop and self._stop.holds(model)))
        if not goes_on:
            if origin.facts.rewards_are_scaled and not self.origin.facts.rewards_are_scaled:
                warnings.warn(_SCALED_NOTE, stacklevel=2)  # The logger cannot show it.
            self._env, self._source, self.origin = env, VecEnvRecorder(env), origin
            self._recorders = self.run.recorders(origin, env.num_envs)
            self._source.use(self._recorders)
        self._listening.close()
        self._source.raw.listen(self._listening)
        self._tap = self._listening.enter_context(tap_beneath(env))
        self._n_seen = self._tap.n_steps
        with self.estimator._kernel.lock:
            if was_reset:
                self._source.reset(model._last_obs)
            elif not goes_on and stop and stop.holds(model):
                self._join(stop)
        self._show_observations()
        self._stop = None  # So it stays if training ends in an exception.

    def step(self, step: Mapping[str, Any]) -> None:
        """Record one step of all environments, from the callback's ``locals``."""
        if self.greedy and step.get("action_masks") is not None:
            self.greedy.see_masks(
                [recorder.state for recorder in self._recorders], step["action_masks"]
            )
        with self.estimator._kernel.lock:
            self._source.step(
                step.get("actions"), step["new_obs"], step["rewards"], step["dones"], step["infos"]
            )
        self._show_observations()
        self._n_seen = self._tap.n_steps

    def stop(self, model: BaseAlgorithm) -> None:
        """Stop listening, and note where the environments were left."""
        self._listening.close()
        if self._n_seen == self._tap.n_steps:  # After an exception, a step may have gone unseen.
            begin = [recorder.fresh for recorder in self._recorders]
            stop = _Stop(model.num_timesteps, model._last_episode_starts, self._source.batch, begin)
            self._stop = _stops[model] = stop

    def _join(self, stop: _Stop) -> None:
        """Go on from where another callback left off."""
        self._source.batch = stop.batch
        places = zip(self._recorders, self._source.observations, stop.begin, strict=False)
        for recorder, observation, begins in places:
            if begins:
                recorder.reset(observation)
            else:
                recorder.step(None, observation, 0, False, False)  # It only shows the state.

    def _show_observations(self) -> None:
        """Under a ``state_fn``, tell the greedy evaluator the observation of each state."""
        greedy = self.greedy
        if (
            greedy
            and self.origin.state_fn
            and not greedy.why_impossible
            and self._source.batch is not None
        ):
            states = [recorder.state for recorder in self._recorders]
            greedy.see_observations(states, self._source.observations)


def _was_reset(model: Any) -> bool:
    """Whether this call of ``learn`` has begun by resetting the environments."""
    starts, stop = model._last_episode_starts, _stops.get(model)
    if model.num_timesteps == 0:
        return True
    if stop and stop.timestep == model.num_timesteps:
        return starts is not stop.starts and bool(starts.all())
    return _clock.is_fresh_from_file(model) and bool(starts.all())
