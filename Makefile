PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/runtime
	$(BIN)/warmslot serve --model $(MODEL) $(ARGS)

# The tests start hundreds of processes, which would each compile the source where Python may not
# write its bytecode.
test: lint
	$(BIN)/python -m compileall -q engine gateway
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/python
	@echo "Installing. The first time, llama.cpp takes a few minutes to compile."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev: pyproject.toml | .venv/runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
