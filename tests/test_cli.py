import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest

import gym_loop
from gym_loop._cli import main
from testbed.envs import RIGHT, RIVER


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("right.npy", RIGHT)

    def run(line, *more):
        status = main([*line.split(), *more])
        return status, *capsys.readouterr()

    return run


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_it_prints_what_evaluate_returns(run):
    line = f"evaluate {RIVER} --policy right.npy --gamma 0.9 --n-steps 2e3 --seed 1"
    result = gym_loop.evaluate(RIGHT, RIVER, gamma=0.9, n_steps=2000, seed=1)
    assert run(line) == (0, f"{result}\n", "")
    assert strict_json(run(line, "--json")[1]) == result.to_dict()
    assert "Exact start value: 0.510321" in run(line, "--exact")[1]


def test_n_envs_reaches_the_run(run):
    result = gym_loop.evaluate(RIGHT, RIVER, n_steps=2000, n_envs=4, seed=1)
    line = f"evaluate {RIVER} --policy right.npy --n-steps 2e3 --seed 1"
    assert run(line, "--n-envs", "4")[1] == f"{result}\n" != run(line)[1]


@pytest.mark.parametrize(
    "words",
    [
        f"{RIVER} --policy random right.npy",
        f"--policy random right.npy {RIVER}",
        f"--policy random {RIVER} --policy right.npy",
        f"--policy random right.npy --gamma 0.99 {RIVER}",
    ],
)
def test_the_id_may_stand_anywhere(run, words):
    os.makedirs(RIVER)  # As in the folder of an RL Zoo run.
    usual = run(f"compare {RIVER} --policy random --policy right.npy --n-steps 300 --seed 0")
    assert run(f"compare {words} --n-steps 300 --seed 0") == usual and usual[0] == 0


def test_options_reach_the_run(run):
    line = f"evaluate gym_loop:{RIVER} --env-kwargs n_states=2 --max-episode-steps 10 --n-jobs 2"
    data = strict_json(
        run(line, "--estimator=model", "--precision=99", "--min-steps=500", "--exact", "--json")[1]
    )
    assert (len(data["states"]), data["episode_length"]["value"]) == (2, 10)
    assert data["n_steps"] == 500 and data["converged"] and len(data["exact"]["states"]) == 2


@pytest.mark.parametrize(
    "keywords",
    [
        ["is_slippery=False", "desc=['SG']"],
        ["is_slippery=false", "--env-kwargs", 'desc=["SG"]'],
        ['{"is_slippery": false, "desc": ["SG"]}'],
    ],
)
def test_env_kwargs_in_any_form(run, keywords):
    np.save("east.npy", [2, 2])
    out = run("evaluate FrozenLake-v1 --policy east.npy --n-steps 99 --env-kwargs", *keywords)[1]
    assert "Start value (state 0): 1" in out.splitlines()


def test_compare_and_plots(run, tmp_path):
    pytest.importorskip("matplotlib")
    line = f"compare {RIVER} --policy random --policy right.npy --n-steps 3000 --seed 0"
    assert strict_json(run(line, "--json", "--plot", "a.png")[1])["best"] == "right.npy"
    assert run("evaluate FrozenLake-v1 --n-steps 99 --exact --plot b.png")[0] == 0
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("a.png", "b.png"))


def test_models(run):
    sb3 = pytest.importorskip("stable_baselines3")
    (model := sb3.PPO("MlpPolicy", RIVER, gamma=0.8)).save("model.zip")
    line = f"evaluate {RIVER} --policy model.zip --algo PPO --stochastic --n-steps 999 --seed 0"
    result = gym_loop.evaluate(model, RIVER, deterministic=False, n_steps=999, seed=0)
    assert run(line) == (0, f"{result}\n", "")
    for mistake, cause in (
        (line.replace(RIVER, "FrozenLake-v1"), "Discrete(6)"),
        (line.replace("PPO", "dqn"), "not a saved DQN"),
        (line.replace("PPO", "pop"), "'pop'"),
    ):
        status, out, err = run(mistake)
        assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "command"),
        ("evaluate --policy right.npy", "ENV_ID"),
        ("evaluate FrozenLake-v1 --policy .", "folder with .zip"),
        ("evaluate FrozenLake-v1 --vec-normalize a.pkl", "once for each .zip"),
        ("evaluate Nowhere-v0", "Nowhere"),
        ("evaluate nomodule:Env-v0", "nomodule"),
        ("evaluate FrozenLake-v0", "FrozenLake-v1"),
        ("compare CartPole-v1 --policy random --policy random --paired", "by="),
        ("evaluate Blackjack-v1 --exact", "transition table"),
        ("evaluate FrozenLake-v1 --policy none.npy", "none.npy"),
        ("evaluate FrozenLake-v1 --policy right.npy", "(6,)"),
        ("evaluate FrozenLake-v1 --policy model.zip", "no such file: model.zip"),
        ("evaluate FrozenLake-v1 --policy best", "'best'"),
        ("evaluate FrozenLake-v1 --gamma 2", "gamma"),
        ("evaluate FrozenLake-v1 --n-steps many", "'many'"),
        ("evaluate FrozenLake-v1 --env-kwargs slippery=1", "slippery"),
        ("evaluate FrozenLake-v1 --env-kwargs map_name=9x9", "9x9"),
        ("evaluate FrozenLake-v1 --plot none/a.png", "pip install|none"),
        ("compare FrozenLake-v1 --policy random", "two or more"),
        ("reproduce --runs 0", "pip install|runs"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, line, cause):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert any(word in err for word in cause.split("|"))


@pytest.mark.parametrize(
    ("line", "text"), [("--version", gym_loop.__version__), ("evaluate --help", "pickled code")]
)
def test_version_and_help(run, capsys, line, text):
    with pytest.raises(SystemExit, match="0"):
        run(line)
    assert text in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("n_jobs", ["1", "2"])
def test_a_terminal_gets_a_progress_bar_and_ctrl_c_the_estimate_so_far(n_jobs):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    line = f"evaluate {RIVER} --n-steps 1e7 --precision 1e-9 --json --n-jobs {n_jobs}"
    with subprocess.Popen(
        [sys.executable, "-m", "gym_loop", *line.split()],
        stdout=subprocess.PIPE,
        stderr=terminal,
        start_new_session=True,
    ) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"\d\d/10000000", shown):
            shown += os.read(screen, 999)
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 999):
                shown += more
        data = strict_json(process.stdout.read())
    assert process.returncode == 130 and b"Traceback" not in shown
    assert data["n_steps"] > 0 and "Ctrl-C" in data["notes"][0]


def test_reproduce(run, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = run("reproduce --runs 2 --n-steps 300 --n-jobs 1 --out deep/er")
    files = sorted(path.name for path in (tmp_path / "deep/er").iterdir())
    assert (status, files) == (0, ["figure1.png", "figure2.png", "table.md"])
    assert out.startswith((tmp_path / "deep/er/table.md").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--tolerance 0.5", {"tolerance": 0.5}),
        ("--pool", {"pool": True}),
        ("--by average_reward", {"by": "average_reward"}),
    ],
)
def test_choosing_options_reach_compare(run, flags, options):
    policies = {"random": "random", "right.npy": RIGHT}
    result = gym_loop.compare(policies, RIVER, n_steps=10_000, seed=0, **options)
    line = f"compare {RIVER} --policy random right.npy --n-steps 1e4 --seed 0 {flags}"
    assert run(line) == (0, f"{result}\n", "")


def test_a_closed_pipe_is_no_mistake():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gym_loop", "evaluate", RIVER, "--n-steps=10"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
