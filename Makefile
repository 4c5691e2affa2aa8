PYTHON ?= python3
BIN := .venv/bin
# A folder of CIFAR-10 (train/ and test/, with class folders), or its name to download it.
CIFAR ?= cifar10

.PHONY: train test quick install lint reference bench gpu-check published

train: .venv/.base
	$(BIN)/layerwise fit --config quickstart $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 $(ARGS)

quick: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 -m 'not slow' $(ARGS)

install: .venv/.bench

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.base
	$(BIN)/python docs/make_reference.py

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

# Installs nothing, so it runs offline: with .venv if there is one, or else with $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# solo-learn's 1,000-epoch schedules, one after another: days on one GPU.
published: .venv/.base
	for method in simclr byol mocov3 barlow vicreg dino; do \
		$(BIN)/layerwise fit --config cifar10/$${method}_resnet18 --data.root $(CIFAR) \
			--trainer.devices 1 $(ARGS) || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch .venv/.base $@

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev,bench]'
	touch .venv/.base .venv/.dev $@
