PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST_PYTHON ?= python3.10
OLDEST := build/oldest
DEMO := build/demo
# Given twice, --quiet hides warnings too. Errors still show.
PIP_INSTALL := -m pip install --quiet --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP_INSTALL)
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-oldest lint reference docs peers bench

demo: $(READY)
	@rm -rf $(DEMO)
	@$(BIN)/python examples/make_demo_data.py $(DEMO)/mri
	@$(BIN)/convert-dataset $(DEMO)/mri --to arrow -o $(DEMO)/mri.shards
	@$(BIN)/python examples/train_classifier.py $(DEMO)/mri.shards --augment
	@$(BIN)/shardloader inspect $(DEMO)/mri.shards --preview $(DEMO)/augmented.png --augment nnunet >/dev/null
	@$(BIN)/shardloader bench $(DEMO)/mri.shards --seconds 1

test: $(READY)
	@$(BIN)/python -m compileall -q src  # Many tests start processes, which may not write bytecode.
	$(BIN)/python $(PYTEST) $(ARGS)

test-oldest: $(OLDEST)/.ready
	@$(OLDEST)/bin/python -m compileall -q src
	$(OLDEST)/bin/python $(PYTEST) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(READY)
	$(BIN)/python -m tools.reference

docs: $(READY)
	@$(INSTALL) -r requirements-docs.txt
	$(BIN)/mkdocs build

peers: $(READY)
	$(INSTALL) --no-deps -r requirements-peers.txt

bench: peers
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml requirements-dev.txt requirements-nnunet.txt
	@echo "Setting up .venv. The first time, this takes a few minutes."
	@$(PYTHON) -m venv .venv
	@$(INSTALL) -r requirements-dev.txt
	@$(INSTALL) --no-deps -r requirements-nnunet.txt
	@$(INSTALL) --no-build-isolation --no-deps -e .
	@touch $@

# Python 3.10's own pip finds no test packages that fit the old versions, so it is upgraded.
$(OLDEST)/.ready: pyproject.toml requirements-test.txt tools/lower_bounds.py
	@echo "Setting up $(OLDEST), with every dependency at its lower bound."
	@$(OLDEST_PYTHON) -m venv $(OLDEST)
	@$(PYTHON) -m tools.lower_bounds > $(OLDEST)/pins.txt
	@$(OLDEST)/bin/python $(PIP_INSTALL) --upgrade pip
	@$(OLDEST)/bin/python $(PIP_INSTALL) -r $(OLDEST)/pins.txt -r requirements-test.txt
	@$(OLDEST)/bin/python $(PIP_INSTALL) --no-build-isolation --no-deps -e .
	@touch $@
