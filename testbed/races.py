"""Races between policies whose exact values are known."""

from gym_loop import compare
from testbed.envs import Rule

N_POLICIES, BUDGET = 12, 10**6


def outcome(policies, env, exact, rng, **options):
    """The steps, whether the pick is wrong or missing, and how the winner's interval did."""
    found = compare(policies, env, n_steps=BUDGET, seed=int(rng.integers(2**31)), **options)
    leader = found.contenders[0]
    estimate, named = found.estimates[leader], found.best is not None
    wrong = named and exact[leader] < max(exact) - options["tolerance"]
    missed = not estimate.low <= exact[leader] <= estimate.high
    return (
        found.n_steps,
        wrong,
        not named,
        missed,
        estimate.half_width,
        estimate.value - exact[leader],
    )


def balancer(bias):
    return lambda x: int(x[2] + 0.2 * x[3] > bias)


LENGTH, SHORT_SIGHT = 2, 0.5
WAYS = {
    "value": {},
    "value, pooled": {"pool": True},
    "episode_return": {"by": "episode_return"},
    "episode_return, pooled": {"by": "episode_return", "pool": True},
    "discounted_return": {"by": "discounted_return"},
    "success_rate": {"by": "success_rate"},
    "average_reward": {"by": "average_reward"},
}


def gamble(rare, rate, way, rng):
    """A race of a steady policy and one that mostly looks 5 better, or worse, than it is.

    The second of two steps pays. A crash or a jackpot puts the gambler 5 on the other side.
    """
    sign, by = 1 if rare == "jackpot" else -1, WAYS[way].get("by", "value")
    means, success = [0, 5 * sign], [1 - rate / 2, 1 - rate] if sign < 0 else [rate / 2, rate]

    def rule(state, action, draws):
        if state < LENGTH - 1:
            return state + 1, 0, False
        draw = draws.random()
        env.won = draw > 1 - success[action]
        lucky = draw > 1 - rate if sign > 0 else draw < rate
        return 0, action * sign * (10 / rate * lucky - 5) + draws.uniform(-1, 1), True

    env = Rule(rule, LENGTH, info=lambda _: {"is_success": env.won})
    env.won = False
    unit = {"episode_return": 1, "average_reward": 1 / LENGTH}.get(by, SHORT_SIGHT ** (LENGTH - 1))
    exact, tolerance = [unit * mean for mean in means], 4.5 * unit
    if by == "success_rate":
        exact, tolerance = success, 0.45 * rate
    options = {"tolerance": tolerance, "gamma": SHORT_SIGHT, **WAYS[way]}
    if by not in ("value", "average_reward"):
        options["keep_steps"] = 0  # It only saves time.
    return outcome({x: [x] * LENGTH for x in (0, 1)}, env, exact, rng, **options)
