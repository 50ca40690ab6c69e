PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench test-gpu bench-gpu

demo: .venv/base
	$(BIN)/oddmul demo

test: lint
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench FAMILIES="gf2 boolean"` runs and rewrites only those.
bench: .venv/dev .venv/bench .venv/larq
	$(BIN)/python -m benchmarks --publish $(FAMILIES)

# These two need a GPU, and a build of torch for it.
test-gpu: .venv/dev
	TRITON_INTERPRET=0 $(BIN)/pytest -q tests/gpu -m ""

bench-gpu: .venv/dev
	$(BIN)/pip install -q spconv-triton
	$(BIN)/python -m benchmarks --publish gpu_bits gpu_semiring gpu_reduce gpu_sparse

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/larq:
	$(PYTHON) -m venv $@
	$@/bin/pip install -q larq larq-compute-engine "tensorflow-cpu==2.16.*" "tf-keras==2.16.*"

.venv/dev .venv/bench: .venv/base
	$(BIN)/pip install -q -e ".[$(@F)]"
	touch $@
