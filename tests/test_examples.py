"""Every example runs, with its training cut short."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "blackjack": r"20 against a 10: 0\.4",
    "cartpole": r"Start value: 3\d\.",
    "check_the_critic": r"Critic bias -?\d",
    "customers": r"Exactly: {.trial.: 1\d\d",
    "demo": r"Timestep [\d,]+: return [\s\S]*exactly \d",
    "empty_queue": r"exactly: 22\.44",
    "icu_sepsis_policies": "Best: optimal",
    "keep_the_best": r"best model, from timestep [\d,]+: \d",
    "overestimation": r"DDPG\nCritic minus truth[\s\S]*TD3\nCritic minus truth",
    "two_methods": r"policy +value +low +high[\s\S]*PPO minus A2C",
    "vector": r"Start value \(state 0\): 0\.0",
    "wrap": r"Start value \(state 0\): 0\.",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path, monkeypatch, capsys):
    source = (EXAMPLES / f"{name}.py").read_text(encoding="utf-8")
    for package in ("stable_baselines3", "icu_sepsis"):
        if package in source:
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    timesteps = 120 if "TD3" in source else 1000 if re.search("DQN|A2C", source) else 8192
    exec(re.sub(r"TIMESTEPS = \w+", f"TIMESTEPS = {timesteps}", source), {"__name__": "__main__"})
    assert re.search(EXPECTED[name], capsys.readouterr().out)
