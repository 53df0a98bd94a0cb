PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUITE := $(BIN)/python -m pytest -q -n auto --dist worksteal $(addprefix --ignore tests/,parity pretrained notebooks)

.PHONY: demo test test-long parity pretrained notebooks installs lint typing reference bench

demo: $(VENV)/.has-demo
	$(BIN)/python -m pytreenet.demo $(ARGS)

test: $(VENV)/.has-test
	$(SUITE) -m "not long" $(ARGS)

test-long: $(VENV)/.has-test
	$(SUITE) -m long $(ARGS)

parity: $(VENV)/.has-test $(VENV)/.has-parity
	$(BIN)/python -m pytest -q -n auto --dist worksteal tests/parity $(ARGS)

pretrained: $(VENV)/.has-test $(VENV)/.has-pretrained
	$(BIN)/python -m pytest -q tests/pretrained $(ARGS)

notebooks: $(VENV)/.has-test $(VENV)/.has-notebooks
	$(BIN)/python -m pytest -q tests/notebooks $(ARGS)

installs:
	.ci/installs $(PYTHON)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

typing: $(VENV)/.has-lint
	$(BIN)/mypy tests/typing/script.py
	$(BIN)/pyright --project tests/typing --pythonpath $(BIN)/python

reference: $(VENV)/.has-test
	$(BIN)/python -m docs.reference

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("pytreenet needs Python 3.11 or later. Use make PYTHON=python3.11.")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
