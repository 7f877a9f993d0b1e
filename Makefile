PYTHON ?= python3
VENV := .venv
# A server that scripts/ensure-redis took from conda-forge lies in .tools.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH):$(CURDIR)/.tools/redis/bin

.PHONY: demo test lint format wheel-check redis

demo: $(VENV)/.runtime redis
	@scripts/demo

test: $(VENV)/.dev redis
	$(VENV)/bin/pytest -n 4 $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: $(VENV)/.dev
	$(VENV)/bin/ruff check --fix-only --quiet .
	$(VENV)/bin/ruff format .

wheel-check: $(VENV)/.runtime redis
	scripts/check-wheel

redis:
	@scripts/ensure-redis

$(VENV)/bin/pip:
	@scripts/make-venv $(PYTHON) $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.runtime
