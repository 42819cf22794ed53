# Every target sets up what it needs, in .venv. `make bench SCAN=kitti.bin` uses a scan of your own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SCAN ?=
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench test-variants test-native test-arm environments test-oldest test-triton test-gpu sanitize-gpu bench-gpu check-install

demo: $(VENV)/.core
	$(BIN)/oddconv demo $(SCAN)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile --ignore tests/native --ignore tests/arm \
		-m "not triton_check and not variants"

test-variants: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m variants

# The library of `oddconv build`. These tests need gcc and g++, and run one library in the oldest onnxruntime too.
test-native: $(VENV)/.dev .venv-onnxruntime/.made .venv-oldest/.made
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile tests/native -m "not variants" $(ARGS)

# On any other processor than 64-bit Arm, these tests start a Python under qemu.
test-arm: $(VENV)/.dev .venv-arm/.made
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/arm $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without micromamba there are no headers, and the tables of the built library are left out.
bench: $(VENV)/.bench $(if $(shell command -v micromamba),.venv-onnxruntime/.made)
	$(BIN)/python -m benchmarks $(if $(SCAN),--scan $(SCAN)) $(ARGS)

test-triton: $(VENV)/.dev
	$(BIN)/python tools/check_triton.py $(ARGS)

# The tests that versions can affect. Each Python compiles the kernels for itself.
OLDEST_TESTS := tests/by_name tests/cli tests/compat/test_served.py tests/dense/test_boxes.py tests/dispatch \
	tests/io tests/kernels/test_interleaving.py tests/kernels/test_numba.py \
	$(patsubst %,tests/minkowski/test_%.py,inference tensors utils) \
	tests/models tests/paddle tests/pytorch tests/released tests/sparse tests/views \
	--ignore tests/pytorch/test_distributed.py -m "not variants" -k "not opcheck and not every_op_counts"
NEWEST_TESTS := tests/cli tests/io tests/kernels/test_numba.py tests/models/test_runner.py
pytest_in = ODDCONV_CACHE_DIR=$(CURDIR)/$(1)/kernels $(1)/bin/python -m pytest -n auto --maxprocesses 8 --dist loadfile

test-oldest: environments
	$(call pytest_in,.venv-oldest) $(OLDEST_TESTS)
	$(call pytest_in,.venv-newest) $(NEWEST_TESTS)

# One after the other, since they share micromamba's downloads.
environments: .venv-oldest/.made .venv-newest/.made
.venv-newest/.made: | .venv-oldest/.made

.venv-onnxruntime/.made: tools/fetch_onnxruntime.sh $(VENV)/.dev
	rm -rf $(@D)
	tools/fetch_onnxruntime.sh $(BIN)/python $(@D)
	touch $@

.venv-arm/.made: tools/make_arm_python.sh $(VENV)/.dev
	rm -rf $(@D)
	tools/make_arm_python.sh $(BIN)/python $(@D)
	touch $@

.venv-%/.made: pyproject.toml tools/make_environment.sh tools/oldest.txt
	rm -rf $(@D)
	tools/make_environment.sh $* $(@D)
	touch $@

# A GPU machine often has its own PyTorch and no network. There these three install nothing, and run from the source.
ifneq ($(filter %-gpu,$(MAKECMDGOALS)),)
READY := $(shell $(PYTHON) -c "import numba, torch, torchvision, xdist" 2>/dev/null && echo yes)
endif
GPU_SETUP := $(if $(READY),,$(VENV)/.dev)
GPU_PYTHON := $(if $(READY),$(PYTHON),$(BIN)/python)
test-gpu sanitize-gpu bench-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu sanitize-gpu: export ODDCONV_REQUIRE_GPU := 1

test-gpu: $(GPU_SETUP)
	ODDCONV_TEST_SCAN=$(SCAN) OMP_NUM_THREADS=2 $(GPU_PYTHON) -m pytest tests/gpu -v -n auto --maxprocesses 16 --dist worksteal $(ARGS)

# Without PyTorch's caching allocator each tensor is an allocation of its own, so memcheck sees a step past its end.
sanitize-gpu: $(GPU_SETUP)
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 $(GPU_PYTHON) -m pytest -v \
			tests/gpu/test_against_reference.py -k "triton and (test_float32 or float16) and not bfloat16" $(ARGS) || exit; \
	done

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m benchmarks --gpu $(if $(SCAN),--scan $(SCAN)) $(ARGS)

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

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet -e '.[bench]'
	touch $@
