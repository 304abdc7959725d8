"""Reports a Gymnasium vector environment, in any autoreset mode, to a recorder for each part."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from gym_loop._sources.recorder import Recorder


def unbatch(batch_space: Any, observations: Any) -> Any:
    """Each sub-environment's observation. Plain ints take the recorders' fast path."""
    if type(observations) is np.ndarray and observations.ndim == 1:
        return observations.tolist()
    return iterate(batch_space, observations)


def actions_for(recorders: list[Recorder], batch_space: Any, actions: Any) -> list[Any]:
    """Each sub-environment's action, if it is to be kept."""
    wanted = recorders[0].with_actions
    return list(unbatch(batch_space, actions)) if wanted else [None] * len(recorders)


class VectorRecorder:
    def __init__(self, envs: VectorEnv[Any, Any, Any], recorders: list[Recorder]) -> None:
        self.recorders = recorders
        self._space, self._action_space = envs.observation_space, envs.action_space
        # Older Gymnasium shares one metadata dict among all vector environments of a kind.
        mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)

    def reset(self, observations: Any, mask: Any = None) -> None:
        for i, observation in enumerate(unbatch(self._space, observations)):
            if mask is None or mask[i]:
                self.recorders[i].reset(observation)

    def step(
        self,
        actions: Any,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        infos: Any,
    ) -> None:
        columns = (np.asarray(column).tolist() for column in (rewards, terminated, truncated))
        steps = zip(self.recorders, unbatch(self._space, observations), *columns, strict=True)
        taken = actions_for(self.recorders, self._action_space, actions)
        for i, (recorder, observation, reward, *flags) in enumerate(steps):
            if recorder.over:  # NEXT_STEP: this call was a reset, not a transition.
                if self.mode is AutoresetMode.NEXT_STEP:
                    recorder.reset(observation)
            elif self.mode is AutoresetMode.SAME_STEP and any(flags):
                recorder.roll_over(
                    taken[i], infos["final_obs"][i], reward, flags[0], flags[1], observation
                )
            else:
                recorder.step(taken[i], observation, reward, *flags)
