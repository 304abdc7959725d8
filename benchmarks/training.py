"""`StateValueCallback` beside `EvalCallback`. `python -m benchmarks.training [NAME]`"""

import sys
import tempfile
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.actions import tables
from benchmarks.learners import BIG_LAKE, TASKS, q_learning
from benchmarks.problems import table
from benchmarks.returns import exact
from gym_loop._intervals.means import mean_estimate
from gym_loop._offline.episodes import EpisodeModel
from gym_loop._offline.experience import Experience
from gym_loop._policies.base import PolicyTable
from gym_loop._sources.progress import confidence_to_stop
from gym_loop.sb3 import StateValueCallback
from gym_loop.sb3._referee import Referee
from tests.support import LAKE, TAXI, Rule

N_LOOKS, N_EPISODES = 20, 5
_DQN = {"target_update_interval": 500, "exploration_fraction": 0.5, "exploration_final_eps": 0.1}
_LAKE_DQN = {**_DQN, "learning_rate": 1e-3, "batch_size": 64, "train_freq": 2}
_LAKE_PPO = {"n_steps": 125, "learning_rate": 1e-3, "batch_size": 250}
# With the settings for the lakes, neither learns to deliver a passenger.
_TAXI = {"policy_kwargs": {"net_arch": [64]}}
_TAXI_DQN = {**_DQN, **_TAXI, "learning_rate": 2e-3, "batch_size": 128, "train_freq": 1}
_TAXI_PPO = {**_TAXI, "n_steps": 125, "learning_rate": 3e-3, "batch_size": 500}
_TAXI_PPO |= {"ent_coef": 0.05, "gae_lambda": 0.8}
# The algorithm, its settings, the environment, how many of it, and the steps.
SB3_RUNS = {
    "PPO, FrozenLake": (PPO, _LAKE_PPO, LAKE, 8, 40_000),
    "PPO, FrozenLake 8x8": (PPO, _LAKE_PPO, BIG_LAKE, 8, 100_000),
    "PPO, Taxi": (PPO, _TAXI_PPO, TAXI, 16, 240_000),
    "DQN, FrozenLake": (DQN, _LAKE_DQN, LAKE, 4, 40_000),
    "DQN, FrozenLake 8x8": (DQN, _LAKE_DQN, BIG_LAKE, 4, 100_000),
    "DQN, Taxi": (DQN, _TAXI_DQN, TAXI, 8, 160_000),
}
TARGETS = {"FrozenLake": 0.65, "Slippery CliffWalking": -75}


class Every(BaseCallback):
    def __init__(self, n_timesteps, function):
        super().__init__()
        self.n_timesteps, self.function = n_timesteps, function

    def _on_step(self):
        if self.num_timesteps % self.n_timesteps == 0:
            self.function()
        return True


def sb3_run(name, seed):
    """By look: our return and its bounds, the exact one, an episode's variance, and a save."""
    algorithm, settings, env_id, n_envs, n_steps = SB3_RUNS[name]
    model = algorithm("MlpPolicy", make_vec_env(env_id, n_envs, seed), seed=seed, **settings)
    gap, rows = n_steps // N_LOOKS, []

    def witness():
        policy = model.predict(np.arange(model.observation_space.n), deterministic=True)[0]
        mean, _, _, square = exact(env_id, policy)
        ours = [watch._folder.history[f"episode_return{x}"][-1] for x in ("", "_low", "_high")]
        rows.append([*ours, mean, square - mean**2, watch.best_timestep == model.num_timesteps])

    with tempfile.TemporaryDirectory() as folder:
        paths = {"log_path": folder, "best_model_save_path": folder}
        watch = StateValueCallback(eval_freq=gap // n_envs, best_by="episode_return", **paths)
        model.learn(n_steps, [watch, Every(gap, witness)])
    return rows[:N_LOOKS]


def sb3_training(n_runs=1):
    row = table(
        *("SB3", "steps", "looks with an interval", "coverage", "RMSE", "of five episodes"),
        *("ratio", "regret of the saved model"),
    )
    for name, (*_, n_steps) in SB3_RUNS.items():
        runs = np.array([sb3_run(name, seed) for seed in range(n_runs)])
        value, low, high, truth, variance, saves = np.moveaxis(runs, -1, 0)
        given, late = ~np.isnan(low), np.s_[:, N_LOOKS // 2 :]
        held = (truth >= low - 1e-6) & (truth <= high + 1e-6)
        errors = np.nanmean((value - truth)[late] ** 2), variance[late].mean() / N_EPISODES
        ours, theirs = np.sqrt(errors)
        kept = truth[np.arange(n_runs), N_LOOKS - 1 - saves[:, ::-1].argmax(axis=1)]
        row(
            *(name, f"{n_steps:,}", f"{given.sum()} of {given.size}", f"{held[given].mean():.1%}"),
            *(f"{round(ours, 9):.2g}", f"{theirs:.2g}", f"{ours / theirs:.2f}"),
            f"{np.mean(truth.max(axis=1) - kept).round(9):.2g}",
        )


def five_episodes(env_id, policy, rng):
    outcomes, start, limit, *_ = tables(env_id)
    total = 0.0
    for state in rng.choice(len(start), N_EPISODES, p=start):
        for draw in rng.random(limit).tolist():
            for odds, state, reward, ended in outcomes[int(state), policy[int(state)]].tolist():  # noqa: B007, B020
                if (draw := draw - odds) < 0:
                    break
            total += reward
            if ended:
                break
    return total / N_EPISODES


def stopping_run(task, n_looks, rng):
    """For our rule and SB3's: the share of the run before it stops, and whether that is wrong."""
    env_id, target = TASKS[task][0], TARGETS[task]
    experience, seen, stops = Experience(1), 0, {}
    for look, (policy, run) in enumerate(q_learning(task, n_looks, rng), 1):
        experience.add(0, 0, run._steps[seen:].with_origin(time_limit=tables(env_id)[2]))
        seen, met = len(run), {}
        if "ours" not in stops:
            greedy = PolicyTable({state: {action: 1.0} for state, action in enumerate(policy)}, {})
            episodes = EpisodeModel(experience.model(), greedy)
            met["ours"] = episodes.estimate("episode_return", confidence_to_stop(look), True).low
        if "theirs" not in stops:
            met["theirs"] = five_episodes(env_id, policy, rng)
        for rule in (rule for rule, figure in met.items() if figure >= target):
            stops[rule] = look / n_looks, exact(env_id, policy)[0] < target
        if len(stops) == 2:
            break
    return [stops.get(rule, (np.inf, False)) for rule in ("ours", "theirs")]


def stopping():
    row = table(
        *("Q-learning", "target", "looks", "runs", "wrong stops, ours / theirs"),
        *("runs that stop", "median steps to the stop"),
    )
    for task, target in TARGETS.items():
        for n_looks, n_runs in ((25, 40), (500, 20)):
            runs = [stopping_run(task, n_looks, np.random.default_rng(i)) for i in range(n_runs)]
            share, wrong = np.transpose(runs)
            cells = (
                wrong.sum(axis=1),
                np.isfinite(share).sum(axis=1),
                np.median(share, axis=1) * TASKS[task][2],
            )
            row(
                task,
                target,
                n_looks,
                n_runs,
                *(" / ".join(f"{x:,.0f}" for x in own) for own in cells),
            )


def stops_by_episodes(draw, target, n_looks, rng):
    """Whether our rule and SB3's stop. A look has five episodes or, if ours asks, more."""
    theirs = draw(rng, (n_looks, N_EPISODES)).mean(axis=1).max() >= target
    referee = Referee(None)
    for look in range(1, n_looks + 1):
        sample = draw(rng, max(N_EPISODES, referee.wanted))
        referee._n_episodes += len(sample)
        referee.span = max(referee.span, np.ptp(sample))
        if referee.shows(mean_estimate(sample, 0.95), target, look):
            return True, theirs
    return False, theirs


def crashing(rng, n):
    return np.where(rng.random(n) < 0.1, -100, rng.normal(20, 0.01, n))


def stopping_by_episodes():
    """Every policy falls just short, so every stop is wrong."""
    row = table("An episode's return", "target", "wrong stops in 25 looks, ours / theirs", "in 500")
    for name, draw, target in (
        ("1 with probability 0.6", lambda rng, n: 1.0 * (rng.random(n) < 0.6), 0.62),
        ("1 with probability 0.9", lambda rng, n: 1.0 * (rng.random(n) < 0.9), 0.92),
        ("1 with probability 0.97", lambda rng, n: 1.0 * (rng.random(n) < 0.97), 0.98),
        ("About 20, or −100 one time in ten", crashing, 15),
        ("Standard normal", lambda rng, n: rng.normal(size=n), 0.02),
    ):
        rates = (
            np.mean(
                [stops_by_episodes(draw, target, n, np.random.default_rng(i)) for i in range(300)],
                0,
            )
            for n in (25, 500)
        )
        row(name, target, *(f"{ours:.1%} / {theirs:.0%}" for ours, theirs in rates))


def grid(env_id):
    """The view as a flat vector of small integers, which a small network learns from quickly."""
    from minigrid.wrappers import ImgObsWrapper

    env = ImgObsWrapper(gym.make(env_id, disable_env_checker=True))
    space = gym.spaces.Box(0, 10, (49,), np.int64)
    return gym.wrappers.TransformObservation(env, lambda x: x[..., 0].ravel().astype(int), space)


def grid_return(model, env):
    """Exact: the task is deterministic, and each start is as likely as any other."""
    core, total = env.unwrapped, []
    env.reset(seed=0)
    cells = [(x, y) for x in range(1, core.width - 1) for y in range(1, core.height - 1)][:-1]
    starts = [((1, 1), 0)] if core.agent_start_pos else [(x, i) for x in cells for i in range(4)]
    for core.agent_start_pos, core.agent_start_dir in starts:
        observation, seen, reward = env.reset()[0], set(), 0
        while not reward and (place := (*core.agent_pos, core.agent_dir)) not in seen:
            seen.add(place)
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
        total.append(reward)
    core.agent_start_pos = (1, 1) if len(starts) == 1 else None
    return np.mean(total)


def minigrid_run(env_id, n_steps, seed):
    """One run feeds a callback without `eval_env` and one with."""
    make, truths, held = partial(grid, env_id), [], []
    settings = {"n_steps": 64, "batch_size": 128, "n_epochs": 4, "learning_rate": 2e-3}
    model, env = PPO("MlpPolicy", make_vec_env(make, 8, seed), seed=seed, **settings), make()

    def witness():
        low, high = (watches[1]._folder.history[f"episode_return_{x}"][-1] for x in ("low", "high"))
        if not np.isnan(low):
            held.append(low - 1e-6 <= grid_return(model, env) <= high + 1e-6)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watches = [
            StateValueCallback(best_model_save_path=f"{folder}/0"),
            StateValueCallback(
                eval_env=make,
                best_model_save_path=f"{folder}/1",
                log_path=f"{folder}/1",
                callback_after_eval=Every(1, witness),
            ),
        ]
        model.learn(
            n_steps,
            [*watches, Every(n_steps // 10, lambda: truths.append(grid_return(model, env)))],
        )
        saved = [grid_return(PPO.load(f"{folder}/{i}/best_model"), env) for i in range(2)]
    changed = any("chang" in str(x.message) for x in caught)
    spent, covered = watches[1]._referee.n_steps, f"{sum(held)} of {len(held)}"
    return max(*truths, grid_return(model, env)), *saved, spent, covered, changed


def minigrid():
    row = table(
        "PPO",
        "seed",
        "best checkpoint",
        "saved, no eval_env",
        "saved, with one",
        "eval steps",
        "intervals that hold",
        "said to change",
    )
    for env_id, n_steps in (
        ("MiniGrid-Empty-5x5-v0", 15_360),
        ("MiniGrid-Empty-Random-6x6-v0", 25_600),
    ):
        for seed in range(5):
            *returns, spent, covered, changed = minigrid_run(env_id, n_steps, seed)
            row(env_id, seed, *(f"{x:.3f}" for x in returns), spent, covered, changed)


def wandering(n_states, n_successors, limit):
    """Each state and action leads to one of some random others."""
    successors = np.random.default_rng(0).integers(n_states, size=(n_states, 4, n_successors))

    def rule(state, action, rng):
        return (
            int(successors[state, action, int(rng.random() * n_successors)]),
            action == state % 4,
            False,
        )

    return gym.wrappers.TimeLimit(Rule(rule, n_states, 4), limit)


class Timed(StateValueCallback):
    seconds = 0.0

    def on_step(self):
        start, go_on = time.process_time(), super().on_step()
        self.seconds += time.process_time() - start
        return go_on


def cost():
    """CPU time inside the callback's steps, over all else of PPO at its default settings."""
    row = table("PPO", "environments", "steps", "looks", "callback / the rest")
    for name, env, n_envs, n_steps in (
        ("FrozenLake", LAKE, 1, 16_384),
        ("FrozenLake", LAKE, 16, 65_536),
        ("Taxi", TAXI, 1, 16_384),
        ("Taxi", TAXI, 16, 65_536),
        ("MiniGrid-Empty-5x5", partial(grid, "MiniGrid-Empty-5x5-v0"), 8, 32_768),
        ("900 states", partial(wandering, 900, 20, 200), 8, 65_536),
        ("900 states, a limit of 1,000", partial(wandering, 900, 20, 1000), 8, 65_536),
        ("10,000 states", partial(wandering, 10_000, 3, 200), 8, 16_384),
    ):
        with tempfile.TemporaryDirectory() as folder:
            model = PPO("MlpPolicy", make_vec_env(env, n_envs), seed=0)
            watch, start = Timed(log_path=folder, best_model_save_path=folder), time.process_time()
            share = model.learn(n_steps, watch) and watch.seconds / (
                time.process_time() - start - watch.seconds
            )
        row(name, n_envs, f"{n_steps:,}", watch._folder.n_rows, f"{share:.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for make in (minigrid, stopping, stopping_by_episodes, cost, sb3_training):
        if make.__name__ in sys.argv or len(sys.argv) == 1:
            make()
