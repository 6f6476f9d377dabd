PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint bench docs

run: $(VENV)/examples.installed
	$(BIN)/python examples/digits.py $(ARGS)

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -rfEs -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/bench.installed
	$(BIN)/python benchmarks/train_step.py $(ARGS)

docs: $(VENV)/test.installed
	$(BIN)/python -m docs.write_reference
	PYTHONUTF8=1 $(BIN)/python docs/refresh_outputs.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs the project with the extra of that name, and again when pyproject.toml changes.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
