"""Looks into environments of every kind, and turns their resets and steps into transitions."""

from typing import Any

import gymnasium as gym

from gym_loop._recording.views import EnvView, VectorView


def view_of(env: Any) -> EnvView:
    if isinstance(env, gym.vector.VectorEnv):  # EnvPool's are both.
        return VectorView(env)
    if isinstance(env, gym.Env):
        return EnvView(env)
    from gym_loop._recording.sb3 import VecEnvView

    return VecEnvView(env)
