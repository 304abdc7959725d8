"""Saved models, in the layouts of RL Zoo and ``CheckpointCallback``."""

import copy
import json
import pickle
import re
import shutil
import sys
import types
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import gym_loop
from gym_loop._cli import main
from gym_loop.sb3 import StateValueEvalCallback, load_policy
from tests.sb3.support import boxed_pond, make_model

pytestmark = pytest.mark.filterwarnings("error:.*zip", "default:the (run|environment) ")
POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
SHORT, PATHS = {"eval_freq": 32, "n_steps": 99, "verbose": 0}, ("log_path", "best_model_save_path")
OBSERVATIONS = np.random.default_rng(0).normal(0, 0.1, (200, 4)).astype(np.float32)
EPISODES = {"n_episodes": 6, "seed": 0}


def write_run(folder, config=None, **arguments):
    """As RL Zoo's ``ExperimentManager._save_config`` does."""
    config = {"normalize": True, "train_freq": (1, "step"), **(config or {})}
    arguments = {"algo": "ppo", "env": POLE, "env_kwargs": None, **arguments}
    for name, content in (("config.yml", config), ("args.yml", arguments)):
        (folder / POLE / name).write_text(yaml.dump(OrderedDict(content)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    env = VecNormalize(make_vec_env(POLE, 2, seed=0))
    model = make_model(PPO, env)
    model.learn(128, CheckpointCallback(16, folder, save_vecnormalize=True))
    model.save(folder / POLE)
    (folder / POLE).mkdir()
    env.save(folder / POLE / "vecnormalize.pkl")
    return folder


@pytest.fixture
def checkpoints(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "checkpoints")


@pytest.fixture
def zoo(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "zoo", ignore=shutil.ignore_patterns("*steps.pkl"))
    write_run(folder)
    return folder


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(list(map(str, words)))
        out, err = capsys.readouterr()
        return status, out and json.loads(out), err

    return run


def by_hand(model, statistics):
    """The policy as a function, from SB3's own loaders."""
    network, env = PPO.load(model), VecNormalize.load(statistics, make_vec_env(POLE))
    return lambda x: network.predict(env.normalize_obs(x), deterministic=True)[0]


def final(folder):
    return by_hand(folder / f"{POLE}.zip", folder / POLE / "vecnormalize.pkl")


def acts_as(model, function):
    return np.array_equal(
        model.predict(OBSERVATIONS, deterministic=True)[0], function(OBSERVATIONS)
    )


def earned(policy, env=POLE, **options):
    if callable(policy):
        policy.action_space = gym.spaces.Discrete(2)  # So that it uses up seeds as a model does.
    return gym_loop.evaluate(policy, env, gamma=0.9, **EPISODES, **options).episode_return


def codes(model, env=POLE):
    return {note.code for note in gym_loop.evaluate(model, env, n_steps=50).notes}


@pytest.mark.parametrize(
    "algorithm",
    [A2C, PPO, DQN, SAC, TD3, DDPG, ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO],
)
def test_the_file_tells_its_algorithm(algorithm, tmp_path):
    env = "Pendulum-v1" if algorithm in (SAC, TD3, DDPG, TQC, CrossQ) else POLE
    if algorithm is ARS:
        model = ARS("MlpPolicy", env, zero_policy=False)
    else:
        model = make_model(algorithm, env)
    model.save(tmp_path / "model")
    loaded = load_policy(tmp_path / "model")
    assert isinstance(loaded, algorithm) and type(loaded).__name__ == algorithm.__name__
    batch = OBSERVATIONS[:, : model.observation_space.shape[0]]
    mine, theirs = (x.predict(batch, deterministic=True)[0] for x in (loaded, model))
    assert np.array_equal(mine, theirs)


def test_custom_networks_and_algorithms(tmp_path):
    class Extended(ActorCriticPolicy):
        pass

    class Unknown(BasePolicy):
        def __init__(self, observation_space, action_space, *_, **__):
            super().__init__(observation_space, action_space)
            self.layer = torch.nn.Linear(4, 2)
            self.optimizer = torch.optim.Adam(self.parameters())

        def _predict(self, observation, deterministic=False):
            return self.layer(observation).argmax(1)

    class Leftist(PPO):
        def predict(self, observation, **_):
            return np.int64(0), None

    make_model(TRPO, POLE, Extended).save(tmp_path / "extended")
    assert isinstance(load_policy(tmp_path / "extended"), TRPO)
    make_model(PPO, POLE, Unknown).save(path := tmp_path / "unknown")
    with pytest.raises(ValueError, match="cannot tell which algorithm"):
        load_policy(path)
    assert isinstance(load_policy(path, algo="ppo"), PPO)
    assert earned(load_policy(path, algo=Leftist)) == earned(lambda _: 0)


def test_a_name_that_would_lose_the_masks_is_refused(tmp_path):
    make_model(MaskablePPO, POLE).save(tmp_path / "model")
    with pytest.raises(ValueError, match="not a saved PPO model: MaskablePPO"):
        load_policy(tmp_path / "model", algo="ppo")


def test_what_only_training_needs_is_not_loaded(tmp_path, monkeypatch):
    module = types.ModuleType("schedules")
    exec("def linear(left): return left / 1000", vars(module))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "schedules", module)
        make_model(PPO, POLE, learning_rate=module.linear).save(tmp_path / "ppo")
    her = {"replay_buffer_class": HerReplayBuffer}
    make_model(DQN, BitFlippingEnv(3), "MultiInputPolicy", **her).save(tmp_path / "her")
    np.random.seed(1)
    model, _ = load_policy(tmp_path / "ppo"), load_policy(tmp_path / "her")
    assert np.random.random() == np.random.RandomState(1).random()
    with pytest.raises(TypeError, match=r"PPO\.load"):
        model.set_env(gym.make(POLE))


def test_each_checkpoint_gets_its_own_statistics(checkpoints):
    shutil.copy(checkpoints / POLE / "vecnormalize.pkl", checkpoints)
    path, own = (
        checkpoints / f"rl_model_{x}" for x in ("32_steps.zip", "vecnormalize_32_steps.pkl")
    )
    truth, model = by_hand(path, own), load_policy(path)
    assert acts_as(model, truth) and "borrowed_normalizer" not in codes(model)
    assert not acts_as(load_policy(path, vec_normalize=checkpoints / "vecnormalize.pkl"), truth)
    assert not acts_as(load_policy(path, vec_normalize=False), truth)
    assert acts_as(
        load_policy(path, vec_normalize=VecNormalize.load(own, make_vec_env(POLE))), truth
    )
    own.rename(checkpoints / "best_model_vecnormalize.pkl")
    assert acts_as(load_policy(path.rename(checkpoints / "best_model.zip")), truth)


def test_observations_are_normalised_once_by_every_road(zoo):
    model, truth = load_policy(zoo / POLE), final(zoo)
    assert acts_as(model, truth) and acts_as(
        copy.deepcopy(pickle.loads(pickle.dumps(model))), truth
    )
    assert earned(model) == earned(truth) != earned(PPO.load(zoo / f"{POLE}.zip").policy)
    assert earned(model, n_envs=3) == earned(truth, n_envs=3)
    both = gym_loop.compare(
        {"model": model, "truth": truth},
        POLE,
        by="episode_return",
        paired=True,
        n_jobs=2,
        **EPISODES,
    )
    assert both.results["model"].episode_return == both.results["truth"].episode_return

    def normalized():
        return VecNormalize.load(zoo / POLE / "vecnormalize.pkl", make_vec_env(POLE))

    assert earned(model, normalized()) == earned(PPO.load(zoo / f"{POLE}.zip"), normalized())


def test_every_question_gets_the_live_models_answer(tmp_path):
    class Pond(gym.Env):
        def __init__(self):
            inner = boxed_pond()
            self.observation_space, self.action_space = inner.observation_space, inner.action_space
            self.reset, self.step = inner.reset, inner.step

    env = VecNormalize(DummyVecEnv([Pond]))
    (live := make_model(PPO, env).learn(64)).save(tmp_path / "model")
    env.save(tmp_path / "vec_normalize.pkl")

    def answers(model):
        options = {"n_steps": 300, "seed": 0, "deterministic": False}
        result = gym_loop.evaluate(model, Pond, **options)
        critic = gym_loop.check_critic(model, result, deterministic=False)
        actions = gym_loop.evaluate_actions(model, Pond, **options)
        return [answer.to_dict() for answer in (result, critic, actions)]

    assert answers(load_policy(tmp_path / "model")) == answers(live)
    assert gym_loop.evaluate(load_policy(tmp_path / "model"), boxed_pond, n_steps=9).n_steps


def test_exact_values(tmp_path):
    env = VecNormalize(make_vec_env("FrozenLake-v1"), norm_obs=False)
    (live := make_model(PPO, env).learn(32)).save(tmp_path / "model")
    env.save(tmp_path / "vecnormalize.pkl")
    loaded, truth = (
        gym_loop.exact_values(model, "FrozenLake-v1", deterministic=False).to_dict()
        for model in (load_policy(tmp_path / "model"), live)
    )
    assert loaded == truth


def test_statistics_from_another_time_are_not_used_in_silence(zoo):
    path = zoo / "rl_model_32_steps.zip"
    with pytest.warns(UserWarning, match="saved at another time"):
        early = load_policy(path)
    assert acts_as(early, by_hand(path, zoo / POLE / "vecnormalize.pkl"))
    assert "borrowed_normalizer" in codes(early)
    for name in (POLE, "rl_model_128_steps"):  # Saved after the same step as the statistics.
        assert "borrowed_normalizer" not in codes(load_policy(zoo / name))


def test_missing_statistics(zoo):
    (zoo / POLE / "vecnormalize.pkl").unlink()
    with pytest.raises(FileNotFoundError, match=r"vecnormalize\.pkl is missing"):
        load_policy(zoo / POLE)
    shutil.rmtree(zoo / POLE)
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        bare = load_policy(zoo / POLE)
    with pytest.raises(ValueError, match="not in its file"):
        codes(bare)


def test_another_runs_statistics_are_not_taken(checkpoints):
    shutil.copy(checkpoints / POLE / "vecnormalize.pkl", checkpoints)
    (plain := make_model(PPO, POLE).learn(32)).save(checkpoints / "plain")
    model = load_policy(checkpoints / "plain")
    assert acts_as(model, lambda x: plain.predict(x, deterministic=True)[0])


def test_one_model_does_not_spoil_the_next(tmp_path):
    make_model(DQN, POLE, n_steps=3).save(tmp_path / "three")
    make_model(DQN, POLE).save(tmp_path / "plain")
    make_model(SAC, PENDULUM).save(tmp_path / "sac")
    assert [load_policy(tmp_path / x).n_steps for x in ("three", "plain", "sac")] == [3, 1, 1]


def saved(algorithm, path, env=POLE, seed=0, calls=1, **normalize):
    """Trained under VecNormalize if there are options for one, which is saved for the folder."""
    env = make_vec_env(env, seed=seed)
    env = VecNormalize(env, **normalize) if normalize else env
    model = make_model(algorithm, env, seed=seed)
    for _ in range(calls):
        model.learn(64)
    model.save(path)
    if normalize:
        env.save(path.with_name("vecnormalize.pkl"))
    return model


def same_policy(loaded, live, env=POLE):
    return earned(loaded, env) == earned(live, env)


@pytest.mark.parametrize("normalize", [{"norm_obs": True}, {"norm_obs": False}])
def test_another_algorithms_statistics_are_passed_over(tmp_path, normalize):
    saved(PPO, tmp_path / "ppo", PENDULUM, **normalize)
    live = saved(SAC, tmp_path / "sac", PENDULUM)
    assert critic_bias(load_policy(tmp_path / "sac"), PENDULUM) == critic_bias(live, PENDULUM)


@pytest.mark.parametrize(("algorithm", "first"), [(PPO, {"norm_obs": True}), (DQN, {})])
def test_statistics_that_may_be_another_runs_are_refused(tmp_path, algorithm, first):
    saved(algorithm, tmp_path / "first", **first)
    second = saved(algorithm, tmp_path / "second", seed=1, norm_obs=True)  # Of as many steps.
    assert same_policy(load_policy(tmp_path / "second"), second)
    with pytest.raises(ValueError, match=r"vecnormalize\.pkl may be another run's"):
        load_policy(tmp_path / "first")
    if not first:  # Nor does it help that their own model has gone.
        (tmp_path / "second.zip").unlink()
        with pytest.raises(ValueError, match="may be another run's"):
            load_policy(tmp_path / "first")


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_runs_checkpoints_get_its_statistics(tmp_path, algorithm):
    env = VecNormalize(make_vec_env(POLE, seed=0))
    model = make_model(algorithm, env).learn(96, CheckpointCallback(8, tmp_path))
    model.save(tmp_path / "final")
    env.save(tmp_path / "vecnormalize.pkl")
    results = gym_loop.compare(tmp_path, POLE, n_steps=20).results
    own = [x for x in results if all(y.code != "borrowed_normalizer" for y in results[x].notes)]
    assert len(results) == 13 and own == ["final", "rl_model_96_steps"]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_statistics_saved_after_two_calls_of_learn_are_the_models_own(tmp_path, algorithm):
    live = saved(algorithm, tmp_path / "model", calls=2, norm_obs=True)
    loaded = load_policy(tmp_path / "model")
    assert same_policy(loaded, live) and "borrowed_normalizer" not in codes(loaded)


def critic_bias(model, env=POLE):
    return gym_loop.evaluate_critic(model, env, n_steps=300, seed=0).bias.value


def test_a_dqn_whose_rewards_were_normalised(tmp_path):
    live = saved(DQN, tmp_path / "model", norm_obs=False)
    assert critic_bias(load_policy(tmp_path / "model")) == critic_bias(live)
    (tmp_path / "vecnormalize.pkl").unlink()
    for bare in (load_policy(tmp_path / "model"), DQN.load(tmp_path / "model")):
        assert same_policy(bare, live)
        with pytest.raises(ValueError, match="statistics are not in the model's file"):
            critic_bias(bare)
    assert critic_bias(load_policy(tmp_path / "model", vec_normalize=False)) != critic_bias(live)


@pytest.mark.parametrize("race", [{}, {"tolerance": 50, "by": "episode_return"}])
def test_every_file_of_a_folder_is_ranked_or_named(tmp_path, run, race):
    model = make_model(PPO, POLE)
    model.learn(32, StateValueEvalCallback(POLE, **SHORT, **dict.fromkeys(PATHS, tmp_path)))
    for name in ("lr0.01", "lr0.001", "previous/old", "deeper/more"):
        model.save(tmp_path / name)
    whole = (tmp_path / "lr0.01").read_bytes()
    named = {"half.zip": whole[:999], "lr0.1": whole[:999], "lr0.2": b"", "notes.txt": b"text"}
    for name, content in named.items():
        (tmp_path / name).write_bytes(content)
    result = gym_loop.compare(tmp_path, POLE, n_steps=99, seed=0, **race)
    assert set(result.results) == {"best_model", "lr0.01", "lr0.001"}
    assert result.notes[0].code == "files_left_out"
    assert set(re.findall(rf"{tmp_path}/(\S+)", result.notes[0])) == {*named, "deeper"}
    flags = [f"--{name}={value}" for name, value in race.items()]
    line = ("compare", POLE, "--n-steps=99", "--seed=0", "--json", *flags, "--policy")
    assert run(*line, tmp_path) == (0, result.to_dict(), "")
    status, _, err = run(*line, tmp_path / "lr0.01", tmp_path / "half.zip")
    assert status == 2 and "half.zip is not a saved SB3 model" in err


def test_compare_takes_paths_and_models(zoo):
    paths = [zoo / "rl_model_128_steps.zip", str(zoo / POLE)]
    models = [load_policy(path) for path in paths]

    def estimates(policies):
        return gym_loop.compare(policies, POLE, by="episode_return", **EPISODES).estimates

    truth = list(estimates({"a": models[0], "b": models[1]}).values())
    for policies, names in (
        (paths, map(str, paths)),
        (iter(models), [0, 1]),
        ([paths[0], models[1]], [str(paths[0]), 1]),
        ({"a": models[0], "b": paths[1]}, "ab"),
    ):
        assert dict(estimates(policies)) == dict(zip(names, truth, strict=True))
    with pytest.raises(FileNotFoundError, match=r"no such file: none\.zip"):
        estimates([*paths, "none.zip"])
    with pytest.raises(TypeError, match="a dict, a list or a folder"):
        estimates(models[0])


def test_compare_makes_the_runs_environment(zoo):
    write_run(zoo, env_kwargs={"sutton_barto_reward": True})
    for env, sign, said in ((POLE, -1, "was made with"), (gym.make(POLE), 1, "used as it is")):
        with pytest.warns(UserWarning, match=said):
            result = gym_loop.compare(zoo, env, by="episode_return", **EPISODES)
        assert np.sign(result.estimates[POLE].value) == sign


def test_a_frame_stack_shows_in_the_statistics_too(tmp_path):
    env = VecNormalize(make_vec_env(POLE))
    make_model(PPO, VecFrameStack(env, 2)).save(tmp_path / "model")
    env.save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(ValueError, match="VecFrameStack"):
        load_policy(tmp_path / "model")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"frame_stack": 4}, "a stack of 4 frames"),
        ({"env_wrapper": "my.Wrapper"}, "my.Wrapper"),
        ({"env_wrapper": [{"my.Skip": {"skip": 2}}, "my.Other"]}, "with my.Skip, my.Other "),
        ({"env_wrapper": [gym.wrappers.ClipAction]}, "ClipAction"),
        ({"vec_env_wrapper": "my.VecWrapper"}, "my.VecWrapper"),
    ],
)
def test_wrappers_are_refused_by_name(zoo, run, config, named):
    write_run(zoo, config)
    with pytest.raises(ValueError, match=named):
        load_policy(zoo / POLE)
    options = ("--policy", zoo / f"{POLE}.zip", "--n-steps", 50, "--json")
    status, _, err = run("evaluate", POLE, *options)
    assert status == 2 and named in err
    status, _, err = run("evaluate", "CartPole-v0", *options)
    assert status == 0 and named.strip() in err


def test_yaml_runs_no_code(zoo, run):
    class Call:
        def __reduce__(self):
            return shutil.rmtree, (str(zoo / "kept"),)

    (zoo / "kept").mkdir()
    write_run(zoo, {"callback": Call()}, env_kwargs={"render_mode": Call()})
    status, _, err = run("evaluate", POLE, "--policy", zoo / f"{POLE}.zip")
    assert status == 2 and "shutil.rmtree" in err and (zoo / "kept").exists()


@pytest.mark.parametrize("place", ["config", "arguments"])
def test_the_runs_env_kwargs(zoo, run, place):
    kwargs = {"env_kwargs": {"sutton_barto_reward": True}}  # A fall pays -1, and all else 0.
    write_run(zoo, **({"config": kwargs} if place == "config" else kwargs))
    with pytest.warns(UserWarning, match="sutton_barto_reward"):
        load_policy(zoo / POLE)
    line = ("evaluate", POLE, "--policy", zoo / f"{POLE}.zip", "--n-episodes", 3, "--json")
    _, data, err = run(*line)
    assert data["episode_return"]["value"] <= 0 and "sutton_barto_reward" in err
    _, data, err = run(*line, "--env-kwargs", "sutton_barto_reward=False")
    assert data["episode_return"]["value"] > 0 and not err


def test_runs_that_differ_in_env_kwargs_are_refused(zoo, run):
    other = shutil.copytree(zoo, zoo.with_name("other"))
    write_run(other, env_kwargs={"sutton_barto_reward": True})
    status, _, err = run("compare", POLE, "--policy", zoo, other)
    assert status == 2 and "different env_kwargs" in err


def test_one_command_ranks_a_folder(zoo, run):
    status, data, err = run("compare", POLE, "--policy", zoo, "--n-steps", 50, "--json")
    names = [POLE, *(f"rl_model_{n}_steps" for n in (32, 64, 96, 128))]
    assert (status, list(data["results"]), err) == (0, names, "")
    noted = [x for x in names if "borrowed_normalizer" in data["results"][x]["note_codes"]]
    assert noted == names[1:-1]


def test_the_command_line_gives_the_true_return(zoo, run, tmp_path):
    alone = shutil.copy(zoo / f"{POLE}.zip", tmp_path)
    line = ("evaluate", POLE, "--n-episodes", 6, "--seed", 0, "--json", "--policy")
    for policy in (
        [zoo / f"{POLE}.zip"],
        [alone, "--vec-normalize", zoo / POLE / "vecnormalize.pkl"],
    ):
        assert run(*line, *policy)[1]["episode_return"]["value"] == earned(final(zoo)).value


def test_the_command_line_takes_false_for_no_statistics(zoo, run, tmp_path):
    alone = shutil.copy(zoo / f"{POLE}.zip", tmp_path)
    line = ("evaluate", POLE, "--n-episodes", 6, "--seed", 0, "--json", "--policy", alone)
    assert run(*line)[0] == 2
    found = run(*line, "--vec-normalize", "false")[1]["episode_return"]["value"]
    assert found == earned(PPO.load(alone).policy).value


def test_bad_files(zoo):
    (zoo / "text.zip").write_text("text")
    for path, options, cause in (
        (zoo / "none", {}, "no such file"),
        (zoo, {}, "is a folder"),
        (zoo / "text.zip", {}, "not a saved SB3 model"),
        (zoo / POLE, {"algo": "pop"}, "'pop'"),
        (zoo / POLE, {"vec_normalize": zoo / "text.zip"}, "not a saved VecNormalize"),
        (zoo / POLE, {"vec_normalize": True}, "got True"),
    ):
        with pytest.raises((OSError, TypeError, ValueError), match=cause):
            load_policy(path, **options)
    (zoo / POLE / "config.yml").write_text("[")
    with pytest.raises(ValueError, match=r"cannot read .*config\.yml"):
        load_policy(zoo / POLE)
