# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-slow lint bench

demo: $(READY)
	$(BIN)/python examples/mp2.py

test: $(READY)
	$(BIN)/pytest -q -n 3 -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/versus_dask_array.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/plan_quality.py
	$(BIN)/python benchmarks/out_of_core.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/persist_loop.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
