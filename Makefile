PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
export DVC_NO_ANALYTICS := 1

# Recipes name the environment's programs in full: some makes look up a plain command before they export PATH.
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --maxprocesses 4 --dist worksteal --durations 15
# One more than the cores, since many tests wait for a download, a server or the container engine.
WORKERS = $(shell $(PYTHON) -c 'import os; print(os.cpu_count() + 1)')
LOCK := $(BIN)/uv pip compile --quiet --generate-hashes --no-header --no-annotate --python-version 3.11
NOT_QUICK := hailo export quantize/test_operators.py quantize/test_pitfalls.py

.PHONY: demo test test-quick test-accuracy test-slow lint format lock docs base

# The demo imports few of the environment's modules, and compiles those as it goes.
demo: export PYTHONDONTWRITEBYTECODE :=
demo: $(VENV)/installed base
	$(BIN)/python -m demo
	$(BIN)/edgekiln toolchain build
	$(BIN)/edgekiln build
	$(BIN)/edgekiln check

test: $(VENV)/compiled lint base
	$(PYTEST) --numprocesses $(WORKERS)

test-quick: $(VENV)/compiled
	$(PYTEST) --numprocesses auto -m 'not (pipeline or docker or zoo or slow or accuracy)' $(addprefix --ignore tests/,$(NOT_QUICK))

test-accuracy: $(VENV)/compiled base
	$(PYTEST) --numprocesses auto -m accuracy

test-slow: $(VENV)/compiled base
	$(BIN)/pytest -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(VENV)/installed
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

docs: $(VENV)/installed
	$(BIN)/python -m stages.tools.schema.reference > docs/params.md
	$(BIN)/python -m stages.tools.schema.dvc_yaml > dvc.yaml

base:
	@bash .ci/base

# Tests import stages/ directly, so this environment holds the onnx toolchain's packages at the same versions.
lock: $(VENV)/installed
	$(LOCK) docker/onnx/requirements.in --python-platform x86_64-manylinux_2_28 -o docker/onnx/requirements.txt
	$(LOCK) pyproject.toml docker/onnx/requirements.txt --extra ray --extra s3 --group dev --universal -o requirements-dev.txt

$(VENV)/installed: requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("edgekiln needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check $$(grep -o '^uv==[^ ]*' requirements-dev.txt)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --require-hashes -r requirements-dev.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

# Steps write no bytecode, and tests start thousands. Some packages hold files that are not meant to compile.
$(VENV)/compiled: $(VENV)/installed
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib || true
	touch $@
