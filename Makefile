PYTHON ?= python3
VENV ?= .venv
# Which torch to put in the environment. The package itself accepts 2.6 and later.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# Packages are compiled as they are first imported. Doing that again in every process would double its start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-huge test-slow test-arm test-windows lint

demo: $(VENV)/.demo
	$(BIN)/python examples/$(if $(SCAN),extract_brain.py $(SCAN),demo.py)

test: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-huge test-slow: test-%: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m $*

test-arm test-windows: test-%: $(BIN)/uv
	tests/platforms/$*.sh $(BIN)/uv .emulated/$* -m pytest -q -p no:cacheprovider tests/platforms

# It installs in a fraction of pip's time, and can resolve dependencies for another platform.
$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch comes from wherever pip is set to find it. nnU-Net's architectures ask for torchvision, which nothing here needs
# and which fails to import beside a CPU-only torch. Of deepbet and pydeface, only a model and a scan are used.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)'
	echo torchvision | $(INSTALL) --excludes /dev/stdin '$(TORCH)' --editable '.[$*]'
	$(INSTALL) --no-deps deepbet==1.0.2 pydeface==2.1.0
	touch $@
