"""Compiles each module that has a .pxd beside it. Without a C compiler, they stay as Python."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # The annotations are for mypy, and the .pxd is for Cython.
    "auto_pickle": False,
    "binding": False,
    "cpow": True,
    "cdivision": True,  # No divisor is ever 0, and no dividend of integers is negative.
    "initializedcheck": False,
    "wraparound": False,  # Bounds stay checked, so a negative index is an error too.
}
sources = [path.with_suffix(".py") for path in sorted(Path("gym_loop").rglob("*.pxd"))]
extensions = cythonize(
    [Extension(".".join(path.with_suffix("").parts), [path.as_posix()]) for path in sources],
    build_dir="build",
    compiler_directives=DIRECTIVES,
)
for extension in extensions:
    extension.optional = True  # cythonize drops this if it is set earlier.
setup(ext_modules=extensions)
