# Every target sets up what it needs, in .venv.

VENV := .venv
BIN := $(VENV)/bin
# Luigi does not support Python 3.14 yet.
SUITABLE := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python \
	$$(uv python find '>=3.11,<3.14' 2>/dev/null); do \
	$$python -c '$(SUITABLE)' 2>/dev/null && echo $$python && break; done)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --dist loadgroup
ORDINARY := not hive and not soak and not install

.PHONY: help demo shop dashboard ui graph mlb taxi sfgov logs weather test test-slow test-hive test-install lint docs bench soak

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile
	@echo '  Pass options in ARGS: make mlb ARGS="--team Mets --season 2024"'

demo: $(VENV)/.base ## Run all five pipelines offline, on invented data
	@$(BIN)/etl demo $(ARGS)

shop: $(VENV)/.base ## Run examples/shop, an invented shop with SQL models, offline
	@$(BIN)/python examples/shop/demo.py

dashboard: $(VENV)/.dashboard ## Open the dashboard (ARGS=--demo for the demo's data)
	@$(BIN)/etl dashboard $(ARGS)

ui: $(VENV)/.base ## Start luigid, which shows each run's graph, on 127.0.0.1:8082
	@$(BIN)/etl ui $(ARGS)

graph: $(VENV)/.base ## Show a pipeline's whole graph in luigid (ARGS=taxi; default mlb)
	@$(BIN)/etl graph $(or $(ARGS),mlb)

mlb: $(VENV)/.base ## Report a club's left-handed batters and first home games
	@$(BIN)/luigi --module etl.mlb WriteReport $(ARGS)

taxi: $(VENV)/.base ## Load New York taxi months and report on them
	@$(BIN)/luigi --module etl.taxi TaxiReport $(ARGS)

sfgov: $(VENV)/.base ## Load San Francisco's open data and report on 311 cases
	@$(BIN)/luigi --module etl.sfgov SfgovReport $(ARGS)

logs: $(VENV)/.base ## Collect errors from application logs (ARGS="--source FOLDER")
	@$(BIN)/luigi --module etl.logs ErrorReport $(ARGS)

weather: $(VENV)/.base ## Load weather and climate data and summarise each city
	@$(BIN)/luigi --module etl.weather WeatherReport $(ARGS)

test: $(VENV)/.dev ## Run the quick tests
	$(PYTEST) -m 'not slow and $(ORDINARY)' $(ARGS)

test-slow: $(VENV)/.dev ## Run the tests of servers, the browser, kills and long scenarios
	$(PYTEST) -m 'slow and $(ORDINARY)' $(ARGS)

test-hive: $(VENV)/.spark ## Run the Hive tests against Spark's Thrift Server (needs Java 17)
	$(BIN)/pytest -m hive $(ARGS)

test-install: $(VENV)/.dev ## Install the wheel in a clean environment and try it there
	$(BIN)/pytest -m install --timeout 900 $(ARGS)

lint: $(VENV)/.dev ## Run ruff, mypy and the import rule
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev ## Write docs/reference.md from the code
	$(BIN)/python -m tests.whole.reference

bench: $(VENV)/.dev ## Measure speed and memory beside the peers (ARGS=taxi for one)
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.spark ## Kill each pipeline at random moments and compare the end state
	$(BIN)/pytest -m 'soak or fault' --numprocesses auto --dist worksteal --timeout 0 $(ARGS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "etl needs Python 3.11, 3.12 or 3.13. Get one with" \
		"'uv python install 3.13' or from python.org, or name it: make PYTHON=/path/to/python" >&2; \
		exit 1; }
	@$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/.base: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing etl into $(VENV) ..."
	@$(INSTALL) --editable . && $(BIN)/python -m compileall -q etl && touch $@

$(VENV)/.dashboard: $(VENV)/.base
	@echo "Installing the dashboard ..."
	@$(INSTALL) --editable '.[dashboard]' && touch $@

# pip compiles on one core. Like pip, this passes over the files of packages that do not compile.
$(VENV)/.dev: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing etl, its extras and the development tools into $(VENV) ..."
	@$(INSTALL) --no-compile --editable '.[alerts,dashboard,hive,dev]'
	@$(BIN)/python -W ignore -m compileall -qq -j 0 etl $(VENV)/lib || true
	@touch $(VENV)/.base $(VENV)/.dashboard $@

$(VENV)/.spark: $(VENV)/.dev
	@echo "Installing Spark ..."
	@$(INSTALL) pyspark && touch $@
