PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet -c constraints.txt

.PHONY: test lint demo bench bench-memory crash-test grid-test oldest-test

# torch goes first, so that nothing else chooses its version. torch-harmonics asks for a newer torch than it needs.
$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) -e '.[dev]'
	$(PIP) --no-deps torch-harmonics
	touch $@

$(VENV)/bench-ready: $(VENV)/ready
	$(PIP) -e '.[bench]'
	touch $@

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -q

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lite strategies
	$(BIN)/lint-imports

demo: $(VENV)/ready
	$(BIN)/python examples/digits.py --accelerator cpu --devices 2

bench: $(VENV)/bench-ready
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-memory: $(VENV)/ready
	$(BIN)/python -m benchmarks.memory $(ARGS)

crash-test: $(VENV)/ready
	LITE_TEST_KILLS=100 $(BIN)/pytest -q -s --timeout 3600 tests/checkpoint/test_crashes.py

grid-test: $(VENV)/ready
	LITE_TEST_FULL_SIZE=1 $(BIN)/pytest -q --timeout 3600 tests/strategies/grid/test_disco.py
