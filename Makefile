PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-live lint bench

demo: .venv/.core
	$(BIN)/toolnexus demo

test: .venv/.dev
	$(BIN)/pytest

test-live: .venv/.dev
	$(BIN)/pytest -m live -v

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/run.py
	for each in growth store stream_chunks rate_limit ctrl_c; do $(BIN)/python benchmarks/$$each.py || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.core
