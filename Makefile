PYTHON ?= python3
VENV ?= .venv
# Which torch to put in the environment. The package itself accepts 2.6 and later.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-huge test-arm test-windows lint

demo: $(VENV)/.demo
	$(BIN)/python examples/$(if $(SCAN),extract_brain.py $(SCAN),demo.py)

test: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-huge: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m huge

test-arm test-windows: test-%: $(BIN)/uv
	tests/platforms/$*.sh $(BIN)/uv .emulated/$* -m pytest -q -p no:cacheprovider tests/platforms

# Unlike pip, uv resolves dependencies for another platform.
$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torchvision arrives with nnU-Net's architectures. Nothing here needs it, and it fails to import
# beside a CPU-only torch. Of deepbet and pydeface, only a model and a scan are used.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	$(BIN)/python -m pip install --quiet --no-deps deepbet==1.0.2 pydeface==2.1.0
	$(BIN)/python -m pip uninstall --quiet --yes torchvision
	touch $@
