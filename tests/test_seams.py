"""The same steps give the same answer by every road into the library.

A new way in belongs in `ROADS`, and a new form of policy in `FORMS`.
"""

import pickle
from dataclasses import dataclass, replace
from functools import cached_property

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import gym_loop
from gym_loop import RecordStateValues, Trajectory, compare, evaluate, evaluate_critic, read_log
from gym_loop._offline.transitions import TransitionStatistics
from gym_loop._offline.valuation import Valuation
from gym_loop._policies.base import PolicyTable

KEEP = 10**5


@dataclass
class Task:
    """A random MDP, a deterministic policy for it, and the options to run it with."""

    seed: int
    n_states: int
    first_state: int
    first_action: int
    renamed: bool
    masked: bool
    limit: int | None
    n_episodes: int
    gamma: float
    estimator: str
    form: str

    @cached_property
    def tables(self):
        rng, shape = np.random.default_rng(self.seed), (self.n_states, 3)
        allowed = rng.random(shape) < (0.6 if self.masked else 1)
        allowed[np.arange(self.n_states), rng.integers(3, size=self.n_states)] = True
        moves = rng.dirichlet(np.ones(self.n_states), shape)
        return moves, rng.integers(-8, 9, shape) / 4, allowed, rng.random(shape)

    @cached_property
    def actions(self):
        """By the position of the state."""
        *_, allowed, preferences = self.tables
        return (np.where(allowed, preferences, -1).argmax(1) + self.first_action).tolist()

    def act(self, observation):
        return self.actions[int(observation) - self.first_state]

    @property
    def state_fn(self):
        return (lambda x: self.n_states - 1 - (int(x) - self.first_state)) if self.renamed else None

    @property
    def by_state(self):
        observations = range(self.first_state, self.first_state + self.n_states)
        return dict(sorted(((self.state_fn or int)(x), self.act(x)) for x in observations))

    @property
    def policy(self):
        return FORMS[self.form](self)

    @property
    def options(self):
        return {"gamma": self.gamma, "estimator": self.estimator, "state_fn": self.state_fn}

    def env(self):
        env = TaskEnv(self)
        return gym.wrappers.TimeLimit(env, self.limit) if self.limit else env


class TaskEnv(gym.Env):
    """It has its own generator, so it takes the same steps however it is seeded."""

    def __init__(self, task):
        self.task, self.draws = task, np.random.default_rng(task.seed + 1)
        self.observation_space = gym.spaces.Discrete(task.n_states, start=task.first_state)
        self.action_space = gym.spaces.Discrete(3, start=task.first_action)

    def action_masks(self):
        return self.task.tables[2][self.at]

    def reset(self, *, seed=None, options=None):
        self.at = int(self.draws.integers(2))
        return self.at + self.task.first_state, {}

    def step(self, action):
        moves, rewards, allowed, _ = self.task.tables
        pair = self.at, int(action) - self.task.first_action
        assert allowed[pair]
        self.at = int(self.draws.choice(self.task.n_states, p=moves[pair]))
        reward, terminated = rewards[pair] + self.draws.integers(2), self.draws.random() < 0.1
        return self.at + self.task.first_state, float(reward), terminated, False, {}


class MaskedModel:
    def __init__(self, task):
        self.task = task

    def predict(self, observation, action_masks=None):
        preferences = self.task.tables[3][np.asarray(observation) - self.task.first_state]
        return np.where(action_masks, preferences, -1).argmax(-1) + self.task.first_action, None


FORMS = {
    "function": lambda task: task.act,
    "model": MaskedModel,
    "dict": lambda task: task.by_state,
    "dict of probabilities": lambda task: {s: {a: 1.0} for s, a in task.by_state.items()},
    "array": lambda task: list(task.by_state.values()),
    "probabilities": lambda task: np.eye(3)[
        np.array([*task.by_state.values()]) - task.first_action
    ],
}


def wrapped(task):
    env = RecordStateValues(task.env(), keep_steps=KEEP, **task.options)
    for _ in range(task.n_episodes):
        (observation, _), over = env.reset(), False
        while not over:
            observation, _, terminated, truncated, _ = env.step(task.act(observation))
            over = terminated or truncated
    return env


def vector_wrapped(task, mode):
    envs = SyncVectorEnv([task.env], autoreset_mode=mode)
    envs = gym_loop.vector.RecordStateValues(envs, keep_steps=KEEP, **task.options)
    (observations, _), n_ended = envs.reset(), 0
    while n_ended < task.n_episodes:
        observations, _, terminated, truncated, _ = envs.step(np.array([task.act(observations[0])]))
        n_ended += int(terminated[0] or truncated[0])
        if mode is AutoresetMode.DISABLED and (terminated[0] or truncated[0]):
            observations, _ = envs.reset(options={"reset_mask": np.array([True])})
    return envs


def evaluated(task, env=None):
    return evaluate(task.policy, env or task.env(), n_episodes=task.n_episodes, **task.options)


def vec_env(task):
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([task.env])


def in_sb3(task):
    return evaluated(task, vec_env(task))


def logged(task):
    return read_log(evaluated(task).trajectory.columns())


def reloaded(task, folder):
    wrapped(task).estimator.save(folder / "saved")
    return gym_loop.load(folder / "saved")


ROADS = {
    "wrapper": wrapped,
    **{f"vector wrapper, {x.name}": lambda t, x=x: vector_wrapped(t, x) for x in AutoresetMode},
    "evaluate": evaluated,
    **{
        f"evaluate, {x.name}": lambda t, x=x: evaluated(t, SyncVectorEnv([t.env], autoreset_mode=x))
        for x in AutoresetMode
    },
    "evaluate, VecEnv": in_sb3,
    "log": logged,
}
CRITIC_ROADS = {
    "Env": Task.env,
    **{x.name: lambda t, x=x: SyncVectorEnv([t.env], autoreset_mode=x) for x in AutoresetMode},
    "VecEnv": vec_env,
}
TASKS = st.builds(
    Task,
    seed=st.integers(0, 2**31),
    n_states=st.integers(2, 6),
    first_state=st.sampled_from([0, 1, -2]),
    first_action=st.sampled_from([0, 1, -1]),
    renamed=st.booleans(),
    masked=st.booleans(),
    limit=st.sampled_from([None, 1, 4]),
    n_episodes=st.sampled_from([1, 5, 35]),
    gamma=st.sampled_from([0.5, 0.95, 1]),
    estimator=st.sampled_from(["loop", "model"]),
    form=st.sampled_from(list(FORMS)),
)


def assert_agree(found, expected, unknowable=()):
    """``unknowable`` has the codes of notes that only one of the two could give."""
    assert (list(found), found.n_steps, found.n_episodes) == (
        list(expected),
        expected.n_steps,
        expected.n_episodes,
    )
    tables = [[[*vars(x).values()] for x in (y.start, *y.values())] for y in (found, expected)]
    np.testing.assert_allclose(*tables, rtol=1e-7, atol=1e-7)
    codes = [{note.code for note in y.notes} - set(unknowable) for y in (found, expected)]
    assert codes[0] == codes[1]


@pytest.mark.parametrize("road", ROADS)
@settings(max_examples=25)
@given(task=TASKS)
def test_values_counts_and_notes_agree(road, task):
    expected = wrapped(task).trajectory.estimate(task.gamma, estimator=task.estimator)
    found = ROADS[road](task)
    run = found if isinstance(found, Trajectory) else found.trajectory
    assert_agree(run.estimate(task.gamma, estimator=task.estimator), expected)
    if isinstance(found, gym_loop.Evaluation):
        assert_agree(found, expected)
    elif found is not run:
        assert_agree(found.estimate(), expected)


@settings(max_examples=25)
@given(task=TASKS)
def test_a_saved_estimator_agrees(task, tmp_path_factory):
    loaded = reloaded(task, tmp_path_factory.mktemp("seams"))
    assert_agree(loaded.estimate(), evaluated(task).estimator.estimate())


@pytest.mark.parametrize("road", CRITIC_ROADS)
@settings(max_examples=25)
@given(task=TASKS)
def test_a_critic_of_zero_errs_by_minus_the_start_value(road, task):
    # Only whole episodes make the two alike: otherwise one goes by states, and the other by bins.
    task = replace(task, limit=None, renamed=False, n_episodes=35, estimator="loop")
    expected = evaluated(task)
    found = evaluate_critic(
        task.policy,
        CRITIC_ROADS[road](task),
        critic=np.zeros_like,
        gamma=task.gamma,
        n_steps=expected.n_steps,
    )
    assert (found.n_steps, found.n_episodes) == (expected.n_steps, expected.n_episodes)
    assert found.start_bias.value == pytest.approx(-expected.start.value)


@settings(max_examples=100)
@given(task=TASKS)
def test_a_kept_run_reads_a_policy_as_the_run_did(task):
    run = evaluated(task).trajectory
    if task.renamed and task.form in ("function", "model"):  # They mean observations.
        with pytest.raises(ValueError, match="Pass a dict or an array"):
            run.action_values(task.gamma, task.policy)
        return
    found, own = run.action_values(task.gamma, task.policy), run.action_values(task.gamma)
    assert_agree(found.values, own.values, {"masks_guessed"})
    assert not found.mistakes
    fitted = run.action_values(task.gamma, task.policy, fitted=True)
    assert fitted.columns()["value"].tobytes() == found.columns()["value"].tobytes()
    assert not fitted.values.start.low > found.values.start.low
    assert_agree(
        evaluate(
            pickle.loads(pickle.dumps(found.improved)),
            task.env(),
            n_episodes=task.n_episodes,
            **task.options,
        ),
        evaluated(task),
    )
    online = run.estimate(task.gamma, estimator="model")
    ours, theirs = found.values.columns()["value"], online.columns()["value"]
    both = ~np.isnan(ours + theirs)  # Each has its own measure of when too much is unresolved.
    np.testing.assert_allclose(ours[both], theirs[both], atol=1e-7)


@settings(max_examples=25)
@given(task=TASKS)
def test_a_pool_reads_every_form_of_a_policy_alike(task):
    """Its second policy goes by state, and takes the very steps of the first."""
    policies = {"given": task.policy, "dict": task.by_state}
    found = compare(policies, task.env, pool=True, n_steps=100, **task.options)
    (run, twin), difference = found.results.values(), found.difference("given", "dict")
    assert_agree(run, twin)
    pooled = run.trajectory.action_values(task.gamma, task.by_state).values.start
    if "pooled steps" in str(found) and not np.isnan(pooled.value):
        assert found.estimates["dict"].value == pytest.approx(pooled.value)
        assert difference.value == 0


@settings(max_examples=25)
@given(task=TASKS)
def test_training_sums_up_the_steps_as_a_kept_run_does(task):
    run, transitions = evaluated(task).trajectory, TransitionStatistics(task.gamma)
    for first in range(0, len(run), 7):
        transitions.add(0, 0, run._steps[first : first + 7])
        model = transitions.mdp()
    table = PolicyTable({state: {action: 1.0} for state, action in task.by_state.items()}, {})
    found = Valuation(model, table, task.gamma).estimate("value", 0.95)
    expected = run.action_values(task.gamma, task.by_state).values.start
    np.testing.assert_allclose([*vars(found).values()], [*vars(expected).values()], atol=1e-7)
