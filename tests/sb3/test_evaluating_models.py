import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from gym_loop import compare, evaluate, exact_values
from testbed.envs import RIVER, TAXI
from tests.sb3.support import ALGORITHMS, boxed_pond, events_of, make_model, pond, ponds
from tests.support import SURE, Chain, Z, assert_covers, assert_same, replay


class Actions(gym.Wrapper):
    """Keeps the actions taken."""

    def __init__(self, env):
        super().__init__(env)
        self.taken = []

    def step(self, action):
        self.taken.append(action)
        return self.env.step(action)


def opinionated(model):
    """An untrained network is nearly uniform, which would hide a wrong distribution."""
    for weights in model.policy.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    model.exploration_rate = 0.3
    return model


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_cache_changes_nothing_for_a_deterministic_model(algorithm):
    model = opinionated(make_model(algorithm, pond()))
    runs = [evaluate(model, pond, n_steps=200, cache_policy=c, seed=0) for c in (None, False)]
    assert_same(*runs)
    assert runs[0].gamma == 0.9
    assert any("memory" in note for note in runs[0].notes) == (algorithm is RecurrentPPO)


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [
        *((each, gym.spaces.Discrete(4)) for each in ALGORITHMS if each is not RecurrentPPO),
        (PPO, gym.spaces.MultiDiscrete([2, 3])),
        (PPO, gym.spaces.MultiBinary(2)),
        (PPO, gym.spaces.Box(-1, 1, (1,))),
    ],
)
def test_the_cache_draws_as_predict_does(algorithm, space):
    env, n = Chain(show=lambda _: 1), 1000
    env.action_space, env.action_masks = space, lambda: np.array([1, 1, 0, 1], bool)
    model = opinionated(make_model(algorithm, env))
    evaluate(model, spy := Actions(env), n_steps=n, deterministic=False, seed=0)
    masks = {"action_masks": env.action_masks()} if algorithm is MaskablePPO else {}
    theirs = [model.predict(np.array(1), **masks)[0] for _ in range(n)]
    ours, theirs = (np.reshape(actions, (n, -1)).round() for actions in (spy.taken, theirs))
    assert len(np.unique(ours, axis=0)) > 1
    for action in np.unique(np.vstack([ours, theirs]), axis=0):
        a, b = ((actions == action).all(axis=1).mean() for actions in (ours, theirs))
        assert abs(a - b) <= Z * np.sqrt((a + b) * (1 - (a + b) / 2) / n)


def test_a_stock_model_is_asked_once_per_state_and_an_override_every_time():
    class Moody(PPO):
        def predict(self, *arguments, **options):
            return super().predict(*arguments, **options)

    for algorithm, calls in ((PPO, 3), (Moody, 30)):
        model, passes = make_model(algorithm, Chain()), []
        model.policy.action_net.register_forward_hook(lambda *_, seen=passes: seen.append(1))
        evaluate(model, Chain(), n_steps=30)
        assert len(passes) == calls


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("algorithm", [PPO, DQN, MaskablePPO])
def test_estimates_agree_with_exact_values(algorithm, deterministic):
    model = opinionated(make_model(algorithm, pond()))
    env = pond()
    env.env = env.env.env  # P knows nothing of the spy.
    result = evaluate(
        model, env, n_steps=9000, deterministic=deterministic, confidence=SURE, seed=0
    )
    truth = exact_values(model, env, deterministic=deterministic).start.value
    assert not abs(result.start.value - truth) > result.start.half_width
    assert result.start.half_width < 0.1 or result.start.value == truth == 0


@pytest.mark.parametrize("kind", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")])
def test_a_vec_env_shares_one_budget(kind):
    env = VecNormalize(kind([boxed_pond] * 3))
    model = opinionated(make_model(PPO, boxed_pond()))
    result = evaluate(model, env, n_steps=1000, deterministic=False, seed=0)
    assert result.n_steps == 999 and env.obs_rms.count < 1
    assert_same(result, replay(events_of(env), 0.9).estimate())
    env.close()


@pytest.mark.parametrize("cache_policy", [None, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make(TAXI),
        lambda: gym.make_vec(TAXI, 2),
        lambda: gym.make_vec(TAXI, 2, vector_kwargs={"autoreset_mode": "Disabled"}),
        lambda: DummyVecEnv([lambda: gym.make(TAXI)] * 2),
    ],
)
def test_taxis_masks_are_obeyed(make, cache_policy):
    model = make_model(MaskablePPO, TAXI)
    result = evaluate(model, make, n_steps=500, deterministic=False, cache_policy=cache_policy)
    assert "rewards seen from -1 to" in str(result)  # An illegal action costs 10.


@pytest.mark.parametrize("make", [pond, ponds, lambda: gym.vector.SyncVectorEnv([pond] * 2)])
def test_an_action_masks_method_is_obeyed(make):
    model = make_model(MaskablePPO, pond())
    model.policy.action_net.bias.data[3] = 99  # Unmasked, it goes up, and stays in the top row.
    assert 3 in evaluate(model, make, n_steps=300, deterministic=False, seed=0)
    bare = evaluate(model, lambda: pond().env, n_steps=300, deterministic=False, seed=0)
    assert 3 not in bare and "gives none" in bare.notes[0]


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize("n_envs", [0, 2])
def test_a_recurrent_model_earns_what_it_does_in_evaluate_policy(n_envs):
    class Paying(Chain):
        def step(self, action):
            self.reward = float(action[0])
            return super().step(action)

    def make():
        env = Paying(show=lambda _: 0)
        env.action_space = gym.spaces.Box(-99, 99, (1,))
        return env

    model = opinionated(make_model(RecurrentPPO, make()))
    result = evaluate(model, DummyVecEnv([make] * n_envs) if n_envs else make, n_steps=30)
    assert result.episode_return.value == pytest.approx(evaluate_policy(model, make())[0], abs=1e-5)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_model_that_has_lost_its_vec_normalize_is_refused(algorithm, tmp_path):
    plain = make_model(algorithm, "CartPole-v1").learn(32)
    assert "VecNormalize" not in str(evaluate(plain, "CartPole-v1", n_steps=9, state_fn=len))
    model = make_model(algorithm, VecNormalize(DummyVecEnv([boxed_pond]))).learn(32)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model")
    assert "VecNormalize" not in str(evaluate(model, boxed_pond, n_steps=9))
    assert "VecNormalize" not in str(evaluate(loaded, model.get_env(), n_steps=9))
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        evaluate(loaded, boxed_pond, n_steps=9)


def test_a_model_goes_to_workers():
    model = opinionated(make_model(PPO, RIVER)).learn(32)
    result = evaluate(model, RIVER, deterministic=False, n_jobs=2, confidence=SURE, seed=0)
    assert_covers(result.start, exact_values(model, RIVER, deterministic=False).start.value)
    assert model.get_env() is not None


def test_predict_alone_is_refused():
    with pytest.raises(TypeError, match="the model itself"):
        evaluate(make_model(PPO, RIVER).predict, RIVER)


def test_models_are_compared_at_one_gamma():
    models = {"a": make_model(PPO, RIVER), "b": make_model(PPO, RIVER, gamma=0.5)}
    with pytest.raises(ValueError, match="different gammas"):
        compare(models, RIVER)
    comparison = compare({"a": models["a"], "b": "random"}, RIVER, n_steps=9)
    assert comparison.results["b"].gamma == 0.9
