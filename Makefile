PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint gpu-check

demo: $(VENV)/.installed
	$(BIN)/megazero demo

test: lint
	$(BIN)/pytest

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so it needs no network: it uses the environment if there is one, else $(PYTHON).
gpu-check:
	$(if $(wildcard $(VENV)/.installed-for-tests),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

# megatron-core is only an oracle for the data tests, which need none of its dependencies.
$(VENV)/.installed-for-tests: $(VENV)/.installed
	$(INSTALL) -e '.[test]'
	$(INSTALL) --no-deps megatron-core
	touch $@
