PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-peers lint wheel

demo: $(VENV)/.installed
	$(BIN)/python main.py

# Needs no GPU, no PyTorch and, once installed, no network.
test: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not peers" $(ARGS)

# The comparisons with PyTorch, torchattacks, timm and onnxruntime, and the browser test if chromium is on PATH.
test-peers: $(VENV)/.peers
	$(BIN)/pytest -n 2 -m peers $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel: $(VENV)/.test
	rm -rf build dist
	$(BIN)/python -m build --wheel

$(VENV)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -c 'import sys; sys.exit("ntjax needs Python 3.11 or later. Try: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@

$(VENV)/.peers: $(VENV)/.test
	$(BIN)/pip install --quiet --editable ".[peers]"
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1
	touch $@
