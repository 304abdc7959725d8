import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gym_loop

# A module may import from its own layer and from those above it in this list.
LAYERS = [
    "_version _checks _text _interrupts _notes _extras",
    "_core bounds _envs",
    "_results _policies",
    "_stats",
    "_estimators",
    "_trajectory",
    "_sources",
    "_io vector",
    "_rollout _theory",
    "_evaluation _measurement _evaluate _evaluate_actions",
    "_comparison _judging _race_judge _ranking _pooling _racing _compare",
    "_critic _calibration _evaluate_critic",
    "_plots plotting",
    "sb3",
    "_cli __init__ __main__",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_imports_run_in_one_direction():
    package = Path(gym_loop.__file__).parent
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gym_loop"):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    assert DEPTH[name.split(".")[1]] <= DEPTH[own], f"{path}: {name}"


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
        ("pyarrow", "from gym_loop._io import tables; tables.read_parquet('a', 0, 0)", "logs"),
        ("minari", "import gym_loop; gym_loop.from_minari('a-v0', 1)", "minari"),
    ],
)
def test_a_missing_extra_says_how_to_install_it(package, use, extra):
    last = python(f"import sys; sys.modules['{package}'] = None; {use}").stderr.splitlines()[-1]
    assert last.startswith("ImportError") and f'pip install ".[{extra}]"' in last
