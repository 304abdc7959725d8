"""Three ways to treat sepsis, in a simulator fitted to intensive-care records.

ICU-Sepsis is by Kartik Choudhary, Dhawal Gupta and Philip S. Thomas, who made it from the MIMIC-III
dataset. A value is the probability of survival. They give 0.78 for random treatment, 0.78 for the
clinicians' and 0.88 for the optimal one. It is a benchmark, not medical advice.

Run `pip install icu-sepsis` first. That brings the old `gym` package and pandas.
"""

import gymnasium as gym
import numpy as np

import gym_loop

env = gym.make("icu_sepsis:Sepsis/ICU-Sepsis-v2")
moves, rewards = (env.unwrapped.dynamics[key] for key in ("tx_mat", "r_mat"))

# Value iteration, which needs the table that an agent would not have.
expected_rewards, values = (moves * rewards).sum(axis=2), np.zeros(len(moves))
for _ in range(300):
    action_values = expected_rewards + moves @ values
    values = action_values.max(axis=1)

clinicians = env.unwrapped.expert_policy.copy()
clinicians[clinicians.sum(axis=1) == 0, 0] = 1  # Where the episode is over, the rows are empty.

policies = {"random": "random", "clinicians": clinicians, "optimal": action_values.argmax(axis=1)}
print(gym_loop.compare(policies, env, gamma=1, n_steps=300_000, seed=0))

# The optimal policy again, from the clinicians' steps alone.
logged = gym_loop.evaluate(clinicians, env, gamma=1, n_steps=300_000, seed=1).trajectory
guess = logged.action_values(1, policies["optimal"])
print(f"\nOptimal, from the clinicians' steps: {guess.values.start}", *guess.notes, sep="\n")
print(f"Exactly: {env.unwrapped.dynamics['d_0'] @ values:.4f}")
