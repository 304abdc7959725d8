"""Steps an SB3 ``VecEnv`` under a policy."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from gym_loop._base.notes import Note
from gym_loop._evaluate.drivers import BatchDriver, MonitorClock
from gym_loop._recording.envs import as_batched
from gym_loop._recording.sb3 import VecEnvRecorder, VecEnvView

_UNSEEDED_NOTE = Note(
    "unseeded",
    "The VecEnv cannot be seeded, so seed= does not make the run repeatable: seed it yourself.",
)


class VecEnvDriver(BatchDriver):
    """Steps an SB3 ``VecEnv``, and records its raw observations and rewards."""

    view: VecEnvView

    def __init__(self, env: VecEnv) -> None:
        self._recorder = VecEnvRecorder(env, minds_ends=True)
        super().__init__(self._recorder.view)

    def ends_are_unclear(self) -> bool:
        return self._recorder.ends.are_unclear

    def _raw(self, observations: list[Any]) -> list[Any]:
        return self._recorder.observations

    def _monitor_clock(self, env: int) -> MonitorClock:
        if self.view.has_vec_monitor:  # That sees every end.
            return MonitorClock(None, 0)
        return super()._monitor_clock(env)

    def _reset(self, seed: int | None) -> None:
        if seed is not None and not self.view.seed(seed):
            self.notes.append(_UNSEEDED_NOTE)
        self._recorder.use(self._recorders)
        self._vector = self._recorder.vector
        self._observations = self.env.reset()
        self._recorder.reset(self._observations)
        self._infos = self.view.reset_infos()

    def _step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.env.step(actions)
        self._recorder.step(actions, observations, rewards, dones, infos)
        self._infos = list(infos)
        for i in self._vector.ended:
            self._note_end(i, infos[i])
            if self.has_masks:
                self._infos[i] = self.view.reset_infos(infos)[i]
            last = infos[i].get("terminal_observation")
            if self.on_truncation and infos[i].get("TimeLimit.truncated") and last is not None:
                self.on_truncation(i, as_batched(self.view.observation_space, last))
        return observations
