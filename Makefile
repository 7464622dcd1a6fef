# Each target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin
# Bytecode is written on first import, which takes far less than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-downloads lint docs bench

demo: .venv/demo-installed
	$(BIN)/python examples/table/run.py

# Two workers share the cores, so their libraries' idle threads must not spin.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist worksteal
# These run long enough, or depend enough on rounding, to need XLA's real machine code. The rest mostly wait for it.
OPTIMIZED := tests/backends/test_large.py tests/compiler/test_long_sums.py tests/examples \
	tests/layers/test_normalization.py tests/ops/test_edges.py tests/training/test_same_everywhere.py
QUICK_XLA := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true

test: lint
	XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) $(addprefix --ignore=,$(OPTIMIZED))
	$(PYTEST) $(OPTIMIZED)

test-downloads: .venv/all-installed
	$(BIN)/pip install -q -e ".[downloads]"
	$(BIN)/pytest -q -m download

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/all-installed
	$(BIN)/mkdocs build --strict

bench: .venv/all-installed
	$(BIN)/pip install -q -e ".[downloads]"
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[data]" mlxtend
	touch $@

.venv/all-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e ".[tensorflow,jax,torch,onnx,onnxruntime,tensorboard,data,pretrained,sklearn,plot,examples,dev]"
	touch $@
