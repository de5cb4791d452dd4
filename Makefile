PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO := build/demo

.PHONY: demo test lint peers bench

demo: $(READY)
	rm -rf $(DEMO)
	$(BIN)/python examples/make_demo_data.py $(DEMO)/mri
	$(BIN)/convert-dataset $(DEMO)/mri --to arrow -o $(DEMO)/mri.shards
	$(BIN)/python examples/train_classifier.py $(DEMO)/mri.shards --augment
	$(BIN)/shardloader inspect $(DEMO)/mri.shards --preview $(DEMO)/augmented.png --augment nnunet
	$(BIN)/shardloader bench $(DEMO)/mri.shards --seconds 1

test: $(READY)
	$(BIN)/python -m pytest -q $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

peers: $(READY)
	$(BIN)/python -m pip install -q --no-deps -r requirements-peers.txt

bench: peers
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-build-isolation --no-deps -e .
	touch $@
