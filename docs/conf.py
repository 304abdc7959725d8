"""Builds the manual from the README, the Markdown pages and the docstrings: `make docs`."""

import re

import gym_loop

project, release = "gym_loop", gym_loop.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"gym_loop {release}"
html_show_copyright = False

# The source folder is the repository, so each link works both there and here.
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
myst_heading_anchors = 3

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
python_use_unqualified_type_names = True


def add_navigation(app, name, source):
    """The README's table of pages is the sidebar, with the docstrings under the reference."""
    if name == "README":
        pages = re.findall(r"^\| \[.*?\]\((.*?)\.md\) \|", source[0], re.MULTILINE)
        source[0] += "\n```{toctree}\n:hidden:\n" + "\n".join(pages) + "\n```\n"
    if name == "docs/reference":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\napi/*\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
