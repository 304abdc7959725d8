import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import gym_loop

PACKAGE = Path(gym_loop.__file__).parent
# A topic may import from its own line of this list, and from those above it.
LAYERS = [
    "_base",
    "_steps bounds _envs",
    "_solve",
    "_intervals",
    "_estimators",
    "_recording",
    "_policies",
    "_offline _saved",
    "_sources vector _logs _theory",
    "_evaluate",
    "_compare _critic",
    "_plots plotting",
    "sb3 __init__",
    "_cli __main__",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports():
    """What each module imports: at its top, in a function, for typing, or by a name in a string."""
    paths = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                found[name] |= {x if x in paths else node.module for x in members}
            elif isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Call) and "import_module" in ast.unparse(node.func):
                found[name] |= {x.value for x in node.args if isinstance(x, ast.Constant)}
    return {name: others & paths.keys() for name, others in found.items()}


def test_imports_point_one_way():
    def depth(module):
        return DEPTH[[*module.split("."), "__init__"][1]]

    assert not [(a, b) for a, others in imports().items() for b in others if depth(b) > depth(a)]


def test_no_modules_import_each_other_in_a_circle():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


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


def test_tests_and_benchmarks_share_only_the_testbed():
    root = Path(__file__).parents[1]
    banned = {"tests": "benchmarks", "benchmarks": "tests", "testbed": "tests|benchmarks"}
    for folder, others in banned.items():
        files = list((root / folder).rglob("*.py"))
        imports = re.compile(rf"^\s*(from|import) ({others})\b", re.MULTILINE)
        assert files and not [x.name for x in files if imports.search(x.read_text())]
