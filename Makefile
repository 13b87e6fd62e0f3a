PYTHON ?= python3
VENV ?= .venv
# Which torch to put in the environment. The package itself accepts 2.6 and later.
TORCH ?= torch==2.13.0
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# Packages are compiled as they are first imported. Doing that again in every process would double its start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-huge test-slow test-arm test-windows test-torch lint

demo: $(VENV)/.demo
	$(BIN)/python examples/$(if $(SCAN),extract_brain.py $(SCAN),demo.py)

test: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal

test-huge test-slow: test-%: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m $*

test-arm test-windows: test-%: $(BIN)/uv
	tests/platforms/$*.sh $(BIN)/uv .emulated/$* -m pytest -q -p no:cacheprovider tests/platforms

# The tests that lean most on torch's private parts, on a plain install with the newest torch, or with RELEASE=2.6.0.
OTHER_VENV := .other-torch/$(or $(RELEASE),newest)
OTHER_INSTALL := $(BIN)/uv pip install --quiet --python $(OTHER_VENV)/bin/python
SHORT_SUITE := $(addprefix tests/,platforms core/test_unseen_torch.py launch/test_enable.py \
	eager/test_unwatched_code.py eager/test_stocks_layout.py eager/test_saved_tensors.py eager/test_backward_passes.py \
	eager/test_tape.py eager/test_random_replays.py \
	graph/test_entrances.py graph/test_torchscript.py modules/test_behaviour.py modules/test_training.py \
	integrations/test_nnunet_hooks.py exporting/test_capture.py)

# The second install is held to the torch that the first chose, which the tests' packages could otherwise replace.
test-torch: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OTHER_VENV)
	$(OTHER_INSTALL) --refresh-package torch --reinstall-package voxboost . $(if $(RELEASE),torch==$(RELEASE))
	$(BIN)/uv pip freeze --quiet --python $(OTHER_VENV)/bin/python | grep '^torch==' > $(OTHER_VENV)/torch.txt
	$(OTHER_INSTALL) --constraints $(OTHER_VENV)/torch.txt '.[segment]' monai nnunetv2 psutil pytest pytest-xdist
	$(OTHER_VENV)/bin/voxboost info
	OMP_WAIT_POLICY=passive $(OTHER_VENV)/bin/python -m pytest -q -n $(WORKERS) --dist worksteal \
		-k 'not (changed_in_turn or onnx or tissue or data_parallel)' $(SHORT_SUITE)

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
