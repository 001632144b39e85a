PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python -m $(PIP) -c constraints.txt
# The CUDA build of torch takes 5 GB, so all checkouts share one.
CUDA_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cuda-stand-in/venv
CUDA_PINS := tests/cuda/requirements.txt
CUDA_GIB := 10

QUICK := tests/config tests/sharding tests/optim tests/pipeline tests/tensor_parallel tests/zero \
	tests/models/test_mistakes.py --ignore tests/config/test_megatron_flags.py

.PHONY: demo test quick lint cuda-check cuda-environment cuda-fits gpu-check

demo: $(VENV)/.installed
	$(BIN)/megazero demo

# A file's tests stay in one process, as they share fixtures.
test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

quick: lint
	$(BIN)/pytest $(QUICK)

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The CUDA path without a GPU. TESTS takes any arguments for pytest.
cuda-check: cuda-environment
	$(CUDA_VENV)/bin/python -m tests.cuda $(TESTS)

# By content, not by date: each checkout's files have dates of their own.
cuda-environment:
	@cmp -s $(CUDA_PINS) $(CUDA_VENV)/requirements.txt || { set -ex; \
		$(PYTHON) -m venv $(CUDA_VENV); \
		$(CUDA_VENV)/bin/python -m $(PIP) --no-cache-dir -r $(CUDA_PINS); \
		cp $(CUDA_PINS) $(CUDA_VENV)/requirements.txt; }

# Fails if the environment is not there yet, and the disk could not hold it and its downloads.
cuda-fits:
	@mkdir -p $(CUDA_VENV)
	@test -e $(CUDA_VENV)/requirements.txt || \
		test $$(df -Pk $(CUDA_VENV) | awk 'NR == 2 { print $$4 }') -ge $$(($(CUDA_GIB) << 20)) || \
		{ echo "$(CUDA_VENV) needs $(CUDA_GIB) GiB free"; exit 1; }

# Installs nothing, so it needs no network: it uses the environment if there is one, else $(PYTHON).
gpu-check:
	$(if $(wildcard $(VENV)/.installed-for-tests),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(PARTS)

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

# megatron-core is only an oracle for the data tests, which need none of its dependencies.
$(VENV)/.installed-for-tests: $(VENV)/.installed
	$(INSTALL) -e '.[test]'
	$(INSTALL) --no-deps megatron-core
	touch $@
