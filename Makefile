PYTHON ?= python3
BIN := .venv/bin

# More workers than cores, since many tests wait for a process or a server.
JOBS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')
PARALLEL = -n $(JOBS) --dist worksteal
EXTRAS := mcp otel prometheus postgres temporal serve prices scripts xlsx

# The tests start hundreds of processes, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs demo test test-slow test-lowest test-live lint bench

demo: .venv/.core
	$(BIN)/toolnexus demo

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL) $(TESTS)

test-slow: .venv/.dev
	$(BIN)/pytest $(PARALLEL) -m slow $(TESTS)

# The same tests, with each dependency at the lowest version that pyproject.toml allows and the newest test tools.
# It leaves out the searches through our own logic, and uses PostgreSQL only in the stores' tests.
LOWEST := not (promises or test_actor.py or test_damage.py) and (stores or not postgres)
test-lowest: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip compile --quiet --python .venv/lowest --resolution lowest-direct $(EXTRAS:%=--extra %) \
		pyproject.toml >.venv/lowest/versions.txt
	$(BIN)/uv pip install --quiet --python .venv/lowest --constraint .venv/lowest/versions.txt --editable '.[dev]'
	.venv/lowest/bin/pytest $(PARALLEL) -k '$(LOWEST)' $(TESTS)
	.venv/lowest/bin/pytest $(PARALLEL) -m slow tests/integrations/test_temporal.py

test-live: .venv/.dev
	$(BIN)/pytest -m live -v

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the API reference, as a site in build/docs. A broken link is an error.
docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/docs
	@echo "Open build/docs/index.html"

bench: .venv/.dev
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/store.py --peers
	for each in growth lifecycle conversations mailbox workflows scripts listing stream_chunks streams rate_limit \
		ctrl_c resume flat_memory spreadsheet batches; do \
		$(BIN)/python benchmarks/$$each.py || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# uv installs the test tools in seconds, where pip takes a minute.
$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

.venv/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --editable '.[dev]'
	@touch $@ .venv/.core

.venv/.docs: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --editable '.[docs]'
	@touch $@ .venv/.core
