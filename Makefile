PYTHON ?= python3
VENV := .venv
BENCH := .tools/bench
INTEGRATIONS := .tools/integrations
MACHINES := .tools/machines
PINS := tests/integrations/constraints.txt
# What the scripts installed without root lies in .tools. Its bwrap must hide an older one.
export PATH := $(CURDIR)/$(VENV)/bin:$(CURDIR)/.tools/sandbox/bin:$(PATH):$(CURDIR)/.tools/redis/bin
# Or every process of the tests and benchmarks would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-compose test-integrations test-machines chaos fuzz bench lint format wheel-check redis s3 releases debian-image machine-image

demo: $(VENV)/.runtime redis
	@scripts/ensure-git
	@scripts/ensure-sandbox-tools || echo "The demo goes on without them." >&2
	@scripts/demo

test: MARKS := not slow
test-slow: MARKS := slow
test-slow: s3
test test-slow: $(VENV)/.dev redis releases
	@scripts/ensure-sandbox-tools --tests || echo "The tests that need them will fail." >&2
	$(VENV)/bin/pytest -n 4 -m '$(MARKS)' $(ARGS)

# On a bare machine these two are the slow steps, so they run side by side.
test-compose:
	@$(MAKE) --no-print-directory --silent -j 2 $(VENV)/.dev debian-image
	$(VENV)/bin/pytest -ra tests/compose $(ARGS)

test-integrations: $(INTEGRATIONS)/.ready redis machine-image
	@scripts/ensure-sandbox-tools --tests || echo "The tests that need them will fail." >&2
	$(INTEGRATIONS)/bin/mypy --config-file tests/integrations/mypy.ini
	$(INTEGRATIONS)/bin/pytest -n 2 tests/integrations $(ARGS)

# Sandboxes beside Docker, under Harbor, and with cgroup v2 in an emulator.
test-machines: $(VENV)/.dev $(MACHINES)/.ready redis machine-image
	@scripts/ensure-sandbox-tools --tests || echo "The tests that need them will fail." >&2
	@scripts/ensure-emulator
	$(MACHINES)/bin/mypy --config-file tests/machines/mypy.ini
	$(VENV)/bin/pytest -n 2 --dist loadgroup tests/machines $(ARGS)

chaos: $(VENV)/.dev redis
	@scripts/ensure-sandbox-tools
	$(VENV)/bin/python -m tests.chaos $(ARGS)

fuzz: $(VENV)/.dev redis
	$(VENV)/bin/pytest tests/fuzz --hypothesis-profile=long --timeout=0 $(ARGS)

bench: $(BENCH)/.ready $(INTEGRATIONS)/.ready redis releases machine-image
	@scripts/ensure-sandbox-tools --tests || echo "The measures that need them are left out." >&2
	$(BENCH)/bin/python -m benchmarks $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo
	@scripts/ensure-luacheck
	luacheck --quiet protocol

format: $(VENV)/.dev
	$(VENV)/bin/ruff check --fix-only --quiet .
	$(VENV)/bin/ruff format .

wheel-check: $(VENV)/.runtime redis
	scripts/check-wheel

redis:
	@scripts/ensure-redis

s3:
	@scripts/ensure-s3 >/dev/null

# After make-venv, since both may need apt's lock.
releases: | $(VENV)/bin/pip
	@scripts/install-releases $(PYTHON)

# After make-venv, since both may need apt's lock. Without an engine the tests say why they skip.
debian-image: | $(VENV)/bin/pip
	@if docker version >/dev/null 2>&1; then scripts/build-debian-image >/dev/null; fi

machine-image: | $(VENV)/bin/pip
	@scripts/build-machine-image >/dev/null

$(VENV)/bin/pip:
	@scripts/make-venv $(PYTHON) $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.runtime

# The frameworks bring 900 MB and pins of their own, so they get an environment, and uv fills it.
$(INTEGRATIONS)/.ready: pyproject.toml $(PINS)
	@scripts/make-venv $(PYTHON) $(INTEGRATIONS)
	$(INTEGRATIONS)/bin/pip install --quiet -c $(PINS) uv
	$(INTEGRATIONS)/bin/uv pip install --quiet --system-certs --python $(INTEGRATIONS) -c $(PINS) \
		--group integrations -e '.[inspect,mini-swe-agent,deepagents,openai-agents]'
	@touch $@

# Harbor needs Python 3.12, which may be later than the one that Farhand is tested on.
$(MACHINES)/.ready: pyproject.toml tests/machines/constraints.txt
	@scripts/make-venv $$(scripts/find-python 3.12) $(MACHINES)
	$(MACHINES)/bin/pip install --quiet -c tests/machines/constraints.txt uv
	$(MACHINES)/bin/uv pip install --quiet --system-certs --python $(MACHINES) \
		-c tests/machines/constraints.txt -e '.[harbor]' mypy
	@touch $@

# The peers' pins conflict with ours, so they get an environment of their own.
$(BENCH)/.ready: pyproject.toml
	@scripts/make-venv $(PYTHON) $(BENCH)
	$(BENCH)/bin/pip install --quiet 'pip>=25.1'
	$(BENCH)/bin/pip install --quiet -e . --group bench
	@touch $@
