PYTHON ?= python3
OUT ?= results
BIN := .venv/bin

# Passed through the environment, so that spaces, quotes and $ in a path stay text.
override DATA := $(value DATA)
override OUT := $(value OUT)
export DATA OUT

.PHONY: run test test-slow test-lowest test-hosts lint docs reference bench

run: .venv/.base
	@if [ -n "$$DATA" ]; then $(BIN)/distlbp run --out "$$OUT" -- "$$DATA"; else $(BIN)/distlbp demo; fi

test: .venv/.test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# Two files at a time, since much of their time is spent waiting for servers and time-outs.
test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "slow and not extended"

# Tests that touch every dependency, on its lowest declared version. Old releases use deprecated
# parts of the new ones that they depend on, hence the filter.
LOWEST := .venv/lowest/bin/pytest -n 2 --dist loadfile -W ignore::DeprecationWarning
test-lowest: .venv/.lowest
	$(LOWEST) tests/released
	$(LOWEST) -m "not slow" tests/cli tests/cluster tests/estimators tests/formats tests/report

test-hosts: .venv/.dev
	$(BIN)/pytest tests/faults/test_hosts.py $(HOSTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

reference: .venv/.dev
	$(BIN)/python docs/write_reference.py

# An environment may pin OpenBLAS to an older core type, which would slow the peers.
bench: .venv/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(BENCH)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.test .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

.venv/.lowest: .venv/.dev
	$(PYTHON) -m venv --clear .venv/lowest
	$(BIN)/uv pip install --quiet --python .venv/lowest --resolution lowest-direct \
		--only-binary :all: --editable ".[detect,heic,jobqueue,s3,test]"
	@touch $@

# Both OpenCV wheels install `cv2`. The one with LBPH, which has all that the other has, goes last.
.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-contrib-python-headless
	@touch $@
