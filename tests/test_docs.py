"""Every snippet in the manual runs and prints what the page shows, and every link leads somewhere.

A ``text`` block right after a snippet is its output. In a ``text trained`` block the figures come
from a network, whose training differs between processors, so only the words are compared.
`pytest tests/test_docs.py --write-docs` writes the outputs anew.
"""

import inspect
import re
import shlex
from dataclasses import is_dataclass
from pathlib import Path

import pytest

import gym_loop
from gym_loop._cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
SNIPPET = re.compile(
    r"^```(python|sh)\n((?:(?!```).*\n)*)```\n(?:\n```text( trained)?\n((?:(?!```).*\n)*)```)?",
    re.M,
)


def run(language, code, namespace):
    if language == "python":
        return exec(compile(code, "snippet", "exec"), namespace)
    for program, *arguments in (
        shlex.split(x, comments=True) for x in code.replace("\\\n", "").splitlines()
    ):
        if program == "gym-loop":
            small = ["--runs=2", "--n-steps=200"] * (arguments[0] == "reproduce")
            assert main(arguments + small) == 0
        elif program == "make":
            assert re.search(
                rf"^\.PHONY:.* {arguments[0]}\b", (ROOT / "Makefile").read_text(), re.M
            )


def words(text):
    return set(re.findall(r"[A-Za-z_]{3,}", text.split("Note:")[0]))


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if SNIPPET.search(text)])
def test_snippets_print_what_is_shown(page, tmp_path, monkeypatch, capsys, request):
    pytest.importorskip("sb3_contrib", reason="the snippets need the dev extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    namespace, writing = {"__name__": "__main__"}, request.config.getoption("--write-docs")

    def check(match):
        language, code, trained, shown = match.groups()
        run(language, code, namespace)
        printed = capsys.readouterr().out
        if shown is None:
            assert language == "sh" or not printed, f"the page does not show {printed}"
            return match[0]
        assert writing or (words(printed) == words(shown) if trained else printed == shown)
        return f"{match[0][: match.start(4) - match.start()]}{printed}```"

    text = SNIPPET.sub(check, TEXTS[page])
    if writing:
        PAGES[page].write_text(text, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXTS[path.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page == "README.md" or f"{page})" in TEXTS["README.md"]


def public_callables():
    """Each public function, class and method that this package defines."""
    pytest.importorskip("stable_baselines3")
    from gym_loop import plotting, sb3

    for module in (gym_loop, gym_loop.vector, gym_loop.bounds, plotting, sb3):
        for name in module.__all__:
            thing = getattr(module, name)
            if callable(thing):
                yield f"{module.__name__}.{name}", thing
            for method, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                is_ours = inspect.isfunction(member) or inspect.ismethod(member)
                overrides = any(
                    hasattr(base, method)
                    for base in thing.__mro__
                    if "gym_loop" not in base.__module__
                )
                if is_ours and not (overrides or method.startswith("_")):
                    yield f"{module.__name__}.{name}.{method}", member


def test_the_reference_has_every_name_and_every_parameter():
    reference = "".join(x.read_text(encoding="utf-8") for x in ROOT.glob("docs/api/*.rst"))
    lacking = []
    for name, thing in public_callables():
        if name.count(".") == 1 or inspect.isclass(thing):
            assert thing.__name__ in reference, name
        parameters = [x for x in inspect.signature(thing).parameters if x[0] != "_" and x != "self"]
        text = inspect.getdoc(thing) or ""
        if is_dataclass(thing):  # Users do not make these. Their fields are attributes.
            text = "".join(base.__doc__ or "" for base in thing.__mro__)
        lacking += [f"{name}({x})" for x in parameters if not re.search(rf"(?m)^ +\**{x}: ", text)]
    assert not lacking
