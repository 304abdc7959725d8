"""Tuple states: when to stick in Blackjack."""

import gym_loop

STICK, HIT = 0, 1


def stick_from(total):
    # An observation is (the player's total, the dealer's card, whether an ace counts as 11).
    return lambda observation: STICK if observation[0] >= total else HIT


policies = {f"stick from {total}": stick_from(total) for total in (12, 16, 20)}
comparison = gym_loop.compare(policies, "Blackjack-v1", gamma=1, n_steps=30_000, seed=0)
print(comparison)
print("\n20 against a 10:", comparison.results["stick from 16"][20, 10, 0])
