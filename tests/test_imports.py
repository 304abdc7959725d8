import subprocess
import sys
from pathlib import Path

import pytest

import gym_loop

PACKAGE = Path(gym_loop.__file__).parent


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_every_other_module_is_private():
    paths = (path.relative_to(PACKAGE).with_suffix("").parts for path in PACKAGE.rglob("*.py"))
    public = {parts for parts in paths if not any(part.startswith("_") for part in parts)}
    assert public == {("vector",), ("bounds",), ("plotting",)}


def test_the_core_loads_nothing_heavy():
    script = """
import sys, gym_loop, gym_loop._cli
gym_loop.evaluate("random", "FrozenLake-v1", n_steps=10)
heavy = {"torch", "matplotlib", "stable_baselines3", "pandas", "minari", "pyarrow"}
print(heavy & set(sys.modules))
"""
    assert python(script).stdout == "set()\n"


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [
        ("stable_baselines3", "import gym_loop.sb3", "sb3"),
        ("matplotlib", "import gym_loop.plotting", "plot"),
        ("pyarrow", "import gym_loop; gym_loop.read_log('a.csv')", "logs"),
        ("minari", "import gym_loop; gym_loop.from_minari('a-v0', 1)", "minari"),
    ],
)
def test_a_missing_extra_says_how_to_install_it(package, use, extra):
    last = python(f"import sys; sys.modules['{package}'] = None; {use}").stderr.splitlines()[-1]
    assert last.startswith("ImportError") and f'pip install ".[{extra}]"' in last
