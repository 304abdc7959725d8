"""What a customer is worth, from a log in which most are still active. The answer is known."""

import csv

import numpy as np

import gym_loop

PLANS, FEES = ["trial", "basic", "plus"], [0, 10, 25]
# From each plan to each plan in a month. What is missing to 1 is the probability of leaving.
MOVES = np.array([[0.3, 0.4, 0.05], [0, 0.8, 0.1], [0, 0.05, 0.9]])

rng = np.random.default_rng(0)
with open("customers.csv", "w", newline="") as file:
    log = csv.writer(file)
    log.writerow(["customer", "month", "plan", "fee", "left"])
    for customer in range(5000):
        plan = 0
        for month in range(rng.integers(1, 13), 13):  # The log stops in December.
            after = np.searchsorted(MOVES[plan].cumsum(), rng.random())
            log.writerow([customer, f"2025-{month:02}", PLANS[plan], FEES[plan], after == 3])
            if (plan := after) == 3:
                break

run = gym_loop.read_log(
    "customers.csv", state="plan", reward="fee", episode="customer", time="month", terminated="left"
)
print(run.estimate(gamma=1))
exact = gym_loop.MarkovRewardProcess(MOVES, FEES).values(gamma=1)
print("\nExactly:", dict(zip(PLANS, exact.round(1).tolist(), strict=True)))
print(f"The mean paid so far is only {run.episodes()['return'].mean():.1f}.")
