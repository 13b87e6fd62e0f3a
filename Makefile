PYTHON ?= python3
VENV ?= .venv
# Which torch to put in the environment. The package itself accepts 2.6 and later.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-huge lint

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q

test-huge: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m huge

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torchvision arrives with nnU-Net's architectures. Nothing here needs it, and it fails to import
# beside a CPU-only torch.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	$(BIN)/python -m pip uninstall --quiet --yes torchvision
	touch $@
