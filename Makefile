# Every target sets up what it needs, in .venv. `make bench SCAN=kitti.bin` uses a scan of your own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SCAN ?=

.PHONY: demo test lint bench test-gpu bench-gpu check-install

demo: $(VENV)/.core
	$(BIN)/oddconv demo $(SCAN)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(if $(SCAN),--scan $(SCAN)) $(ARGS)

test-gpu: $(VENV)/.dev
	ODDCONV_REQUIRE_GPU=1 $(BIN)/python -m pytest tests/gpu

bench-gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks --gpu $(if $(SCAN),--scan $(SCAN)) $(ARGS)

check-install: $(VENV)/.dev
	PYTHON=$(BIN)/python tools/check_install.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

# mmcv-lite and mmengine ask for an OpenCV that needs a display's libraries; `dev` has the headless one.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps mmcv-lite==2.2.0 mmengine==0.10.7
	touch $@
