"""Every snippet in the manual runs, and every link leads somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from gym_loop._cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
SNIPPET = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if SNIPPET.search(text)])
def test_snippets_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    pytest.importorskip("sb3_contrib", reason="the snippets need the dev extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    namespace = {"__name__": "__main__"}
    for language, code in SNIPPET.findall(TEXTS[page]):
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
            continue
        for program, *arguments in (shlex.split(x, comments=True) for x in code.splitlines()):
            if program == "gym-loop":
                small = ["--runs=2", "--n-steps=200"] * (arguments[0] == "reproduce")
                assert main(arguments + small) == 0
            elif program == "make":
                assert re.search(
                    rf"^\.PHONY:.* {arguments[0]}\b", (ROOT / "Makefile").read_text(), re.M
                )


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXTS[path.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page == "README.md" or f"docs/{page}" in TEXTS["README.md"]
