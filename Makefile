PYTHON ?= python3
BIN := .venv/bin
LOCK := $(BIN)/uv pip compile --quiet --upgrade --no-header --no-annotate --python-version 3.11 \
	--python-platform x86_64-manylinux_2_36
REQUIREMENTS := tests/deploy/requirements
PYTEST := $(BIN)/pytest -rs --numprocesses auto --maxprocesses 4 --dist loadgroup
# The tests start hundreds of Pythons, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-faults test-deploy lint bench lock

demo: .venv/installed
	$(BIN)/kinsplit demo demo

test: .venv/installed
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed
	$(PYTEST) -m slow $(ARGS)

test-faults test-deploy: test-%: .venv/installed
	$(PYTEST) tests/$* $(ARGS)

bench: .venv/installed
	$(BIN)/python -m tests.bench $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The image's packages, and those of the programs that test-deploy runs.
lock: $(BIN)/uv
	echo hatchling | $(LOCK) pyproject.toml - --extra s3 --extra gcs --extra azure \
		--only-binary :all: --output-file deploy/requirements.txt
	echo 'apache-airflow~=3.3' | $(LOCK) - --output-file $(REQUIREMENTS)/airflow.txt
	echo dagster | $(LOCK) - --output-file $(REQUIREMENTS)/dagster.txt
	echo dask-kubernetes | $(LOCK) - --output-file $(REQUIREMENTS)/operator.txt

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --editable ".[dev]"
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "uv~=0.13.15"
