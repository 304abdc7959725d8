"""A shop that never closes. The state is its stock, and the action is its order."""

import gymnasium as gym
import numpy as np
from scipy import stats

CAPACITY, MEAN_DEMAND = 20, 4
PRICE, DELIVERY_FEE, UNIT_COST, HOLDING_COST = 5, 8, 2, 0.4
TOP_UP_TO_8 = [max(8 - stock, 0) for stock in range(CAPACITY + 1)]


def day(stock, order, demand):
    """The stock at night, and the profit."""
    order = min(order, CAPACITY - stock)
    sold = min(stock + order, demand)
    left = stock + order - sold
    purchase = DELIVERY_FEE + UNIT_COST * order if order else 0
    return left, PRICE * sold - purchase - HOLDING_COST * left


class Inventory(gym.Env):
    def __init__(self):
        self.observation_space = gym.spaces.Discrete(CAPACITY + 1)
        self.action_space = gym.spaces.Discrete(CAPACITY + 1)

    def action_masks(self):
        return np.arange(CAPACITY + 1) + self.stock <= CAPACITY

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 0
        return 0, {}

    def step(self, action):
        self.stock, profit = day(self.stock, int(action), int(self.np_random.poisson(MEAN_DEMAND)))
        return self.stock, profit, False, False, {}


def exact(policy, gamma=0.99):
    """The values and action values of a function from stock to order."""
    n, demands = CAPACITY + 1, stats.poisson.pmf(np.arange(40), MEAN_DEMAND)
    p, r = np.zeros((n, n, n)), np.zeros((n, n))
    for stock, order, demand in np.ndindex(n, n, len(demands)):
        left, profit = day(stock, order, demand)
        p[stock, order, left] += demands[demand]
        r[stock, order] += demands[demand] * profit
    own = np.arange(n), [policy(stock) for stock in range(n)]
    v = np.linalg.solve(np.eye(n) - gamma * p[own], r[own])
    return v, r + gamma * p @ v
