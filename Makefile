PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO := build/demo
# Given twice, --quiet hides warnings too. Errors still show.
INSTALL := $(BIN)/python -m pip install --quiet --quiet --disable-pip-version-check

.PHONY: demo test lint reference docs peers bench

demo: $(READY)
	@rm -rf $(DEMO)
	@$(BIN)/python examples/make_demo_data.py $(DEMO)/mri
	@$(BIN)/convert-dataset $(DEMO)/mri --to arrow -o $(DEMO)/mri.shards
	@$(BIN)/python examples/train_classifier.py $(DEMO)/mri.shards --augment
	@$(BIN)/shardloader inspect $(DEMO)/mri.shards --preview $(DEMO)/augmented.png --augment nnunet >/dev/null
	@$(BIN)/shardloader bench $(DEMO)/mri.shards --seconds 1

test: $(READY)
	@$(BIN)/python -m compileall -q src  # Many tests start processes, which may not write bytecode.
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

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
