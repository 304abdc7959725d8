"""Tabular Q-learning as an SB3 algorithm, for many cheap runs under the real callbacks."""

import numpy as np
from stable_baselines3 import DQN


class QLearning(DQN):
    """A DQN whose network is a table, which each step updates by the Q-learning rule."""

    def __init__(self, policy, env, step_size=0.2, epsilon=0.2, **options):
        defaults = {"policy_kwargs": {"net_arch": []}, "learning_starts": 0, "buffer_size": 1}
        super().__init__(policy, env, gradient_steps=0, **defaults | options)
        self.step_size, self.epsilon = step_size, epsilon

    def _setup_model(self):
        super()._setup_model()
        (layer,) = self.q_net.q_net
        layer.bias.data.zero_()
        layer.weight.data *= 1e-6  # Ties are broken at random.

    @property
    def table(self):
        return self.q_net.q_net[0].weight.data.numpy().T

    def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
        explores = np.random.random(n_envs) < self.epsilon
        others = np.random.randint(self.action_space.n, size=n_envs)
        actions = np.where(explores, others, self.table[self._last_obs].argmax(axis=1))
        return actions, actions

    def _store_transition(self, replay_buffer, actions, observations, rewards, dones, infos):
        q = self.table
        for i, (state, action) in enumerate(zip(self._last_obs, actions, strict=True)):
            goes_on = not dones[i] or infos[i]["TimeLimit.truncated"]
            after = infos[i]["terminal_observation"] if dones[i] else observations[i]
            target = rewards[i] + goes_on * self.gamma * q[after].max()
            q[state, action] += self.step_size * (target - q[state, action])
        self._last_obs = observations
