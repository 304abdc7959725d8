PYTHON ?= python3
BIN := .venv/bin
# Pinned, because an open range can pull several GB of CUDA that nothing here needs.
TORCH := torch==2.13.0

.PHONY: demo test lint bench accuracy coverage wheel-check

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed $(ROWS)

accuracy coverage: .venv/installed
	$(BIN)/python -m benchmarks.$@

wheel-check: .venv/installed
	bash .ci/wheel-check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
