PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The public data sets of docs/measurements.md. A benchmark whose data is not there is skipped.
DATA ?= data
# Many tests wait for other processes, so more run at once than a small machine has cores.
JOBS ?= 6
# Tests start Python hundreds of times, and each would compile tacl anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-examples test-clusters lint bench chaos

demo: $(VENV)/.demo
	$(BIN)/tacl demo

test: $(VENV)/.dev
	@command -v redis-server >/dev/null || command -v valkey-server >/dev/null || \
		echo "No redis-server or valkey-server is installed, so the tests that need one will be skipped."
	$(BIN)/python -c "import tacl.planner; tacl.planner.warm_up()"
	$(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder --ignore tests/clusters \
		--ignore tests/examples --ignore tests/deployment/test_hosts.py

# Trains each of the examples, and follows examples/regions/README.md under a real "tacl up".
test-examples: $(VENV)/.dev
	$(BIN)/python -c "import tacl.planner; tacl.planner.warm_up()"
	$(BIN)/pytest tests/examples

# On five hosts in network namespaces, and on a real Kubernetes and a real Slurm, which it unpacks into a temporary
# folder. It needs root.
test-clusters: $(VENV)/.dev
	$(BIN)/python -c "import tacl.planner; tacl.planner.warm_up()"
	$(BIN)/pytest tests/deployment/test_hosts.py
	tests/clusters/run $(BIN)/pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/planner.py --data $(DATA)

chaos: $(VENV)/.dev
	$(BIN)/python benchmarks/chaos.py

# One stamp for each extra in pyproject.toml.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench $(VENV)/.frameworks: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing tacl with its \"$*\" extra in $(VENV)"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tacl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
