# Each target sets up .venv first, which takes only Python 3.11 or later.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TOOLS_INSTALLED := .venv/tools-installed

.PHONY: demo test test-slow lint tools

demo: $(INSTALLED)
	$(BIN)/tilewright demo

test: tools
	$(BIN)/pytest -m "not slow" -n 2

test-slow: tools
	$(BIN)/pytest -m slow -n 2

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

tools: $(TOOLS_INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(TOOLS_INSTALLED): $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	touch $@
