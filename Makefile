# Every target sets up what it needs in a local virtual environment, and rebuilds what is stale.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
COMPILED := $(shell grep -rl --include='*.py' '^. cython:' shmrt) $(shell find shmrt -name '*.pxd') setup.py

.PHONY: demo test test-heavy lint stress asan packages bench build clean

demo: build  ## the main job; `make demo DATA=path` runs it on an LMDB or a folder of text files
	@$(BIN)/shmrt demo $(if $(DATA),"$$DATA")

test: build $(VENV)/.test  ## the tests that need no heavy package
	$(BIN)/python -m pytest -q -m "not heavy"

test-heavy: build $(VENV)/.test $(VENV)/.heavy  ## those that need PyTorch, TensorFlow or Ray
	$(BIN)/python -m pytest -q -m heavy

lint: build $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

KILLS ?= 10000
SEED ?= 0
RECOVERY ?= 1
stress: build $(VENV)/.test  ## random kills under load
	$(BIN)/python -m tests.stress --kills $(KILLS) --seed $(SEED) --recovery $(RECOVERY)

asan: build $(VENV)/.test  ## the compiled modules' tests under AddressSanitizer
	.ci/asan $(abspath $(BIN))/python

packages: build $(VENV)/.test  ## builds the sdist and the wheel, and tries them outside the checkout
	.ci/packages $(abspath $(BIN))/python

bench: build $(VENV)/.test $(VENV)/.heavy $(VENV)/.bench  ## rewrites docs/performance.md; `ONLY=table` just prints
	$(BIN)/python -m benchmarks $(or $(ONLY),--write)

build: $(VENV)/.built

clean:
	rm -rf $(VENV) build dist *.egg-info
	find shmrt -name '*.so' -delete

$(VENV)/.installed: pyproject.toml
	@test "$$(uname)" = Linux || { echo "shmrt runs only on Linux, since it relies on /dev/shm and file locks."; exit 1; }
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("shmrt needs Python 3.11 or later: set PYTHON=.")'
	@echo "Setting up $(VENV) and compiling shmrt; this takes a minute or two."
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) install 'pip>=25.1'
	@$(PIP) install --group build
	@PYTHONWARNINGS=ignore $(PIP) install --no-build-isolation --editable .
	@touch $@ $(VENV)/.built

$(VENV)/.built: $(COMPILED) | $(VENV)/.installed
	@test $@ -nt $(shell ls -t $(COMPILED) | head -1) || $(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.heavy $(VENV)/.bench: $(VENV)/.%: $(VENV)/.installed
	$(PIP) install --group $*
	@touch $@
