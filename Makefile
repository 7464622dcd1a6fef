# Each target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-downloads lint docs bench

demo: .venv/demo-installed
	$(BIN)/python examples/digits/run.py

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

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
	$(BIN)/pip install -q -e . scikit-learn
	touch $@

.venv/all-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[tensorflow,jax,torch,onnx,onnxruntime,tensorboard,plot,examples,dev]"
	touch $@
