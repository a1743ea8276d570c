PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

# Partition a transformer block for four ranks, run them all, and compare with one device.
demo: $(VENV)/.core
	$(BIN)/distir partition examples/transformer.pir -o build/demo
	$(BIN)/distir check examples/transformer.pir

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.lint $(VENV)/.test $(VENV)/.torch
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e .
	touch $@

# The release of torch that the tests are held to, and the models that they train.
$(VENV)/.torch: $(VENV)/.core
	$(BIN)/pip install --quiet -e '.[torch]' 'torch==2.13.0' 'transformers~=5.27'
	touch $@

# One marker for each other installed extra: test, lint, paddle, gpt2.
$(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@
