PYTHON ?= python3
BIN := .venv/bin
# Pinned, because an open range can pull several GB of CUDA that nothing here needs.
TORCH := torch==2.13.0
PXD := $(wildcard gym_loop/*/*.pxd)

.PHONY: kernel demo test test-uncompiled lint docs bench accuracy coverage wheel-check

demo: kernel
	$(BIN)/python examples/demo.py

test: kernel
	$(BIN)/pytest -q -n auto --dist worksteal

test-uncompiled: kernel
	$(BIN)/pytest -q -n auto --dist worksteal --uncompiled tests/core tests/sources tests/test_storage.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: kernel
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs

bench: kernel
	$(BIN)/python -m benchmarks.speed $(ROWS)

accuracy coverage: kernel
	$(BIN)/python -m benchmarks.$@ $(ROWS)

wheel-check: .venv/installed
	bash .ci/wheel-check

# A second make, which sees that installing has built the kernel already.
kernel: .venv/installed
	@$(MAKE) --silent .venv/built

.venv/installed: pyproject.toml
	rm -f gym_loop/*/*.so
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@ .venv/built

# The old extensions go first: if the compiler fails, they must not run in place of the new source.
.venv/built: setup.py $(PXD) $(PXD:.pxd=.py)
	rm -rf gym_loop/*/*.so build/lib.*
	$(BIN)/python setup.py --quiet build_ext --inplace --parallel 2
	touch $@
