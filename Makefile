# Every target but `gpu` and `wheel` sets up .venv and builds what it needs. docs/contributing.md
# describes them.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/python -m pytest -q
# The tests that every backend takes.
KERNEL_TESTS := tests/ops tests/nn
QUICK_EMULATOR_CHECKS := $(patsubst %,tests/emulator/check_%.py,faults instructions launches)
NATIVE_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := $(filter csrc/%,$(NATIVE_SOURCES)) CMakeLists.txt $(wildcard cmake/*) setup.py pyproject.toml

OWN_TARGETS := demo test test-all build lint format sanitize emulator emulate cost registers harden \
	arm install-test wheel-test torch-versions bench publish
.PHONY: $(OWN_TARGETS) gpu wheel clean
$(OWN_TARGETS): export PATH := $(BIN):$(PATH)

# A full build serves the demo too, and is never replaced by the demo's smaller one.
demo: $(if $(wildcard build/native.stamp),build,build/demo.stamp)
	$(BIN)/python examples/demo.py $(LOGITS)

test: build lint emulator
	$(PYTEST) $(QUICK_EMULATOR_CHECKS) --kernels build/emulator
	$(PYTEST) $(KERNEL_TESTS) --kernels build/emulator --quick --cases 30
	$(BIN)/python -m tools.cost
	$(PYTEST) --quick --cases 50

test-all: build
	$(PYTEST)

build: build/native.stamp

lint: .venv/stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/stamp
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# $(call cmake_build,NAME,OPTIONS,TARGET) builds in build/NAME, without installing.
cmake_build = $(BIN)/cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(BIN)/python $(2) \
	-DOC_PYBIND11="$$($(BIN)/python -c 'import pybind11; print(pybind11.get_include())')" \
	&& $(BIN)/cmake --build build/$(1) --target $(3)

# Python is not instrumented, so the runtime is preloaded, with libstdc++ for exceptions.
sanitize: build
	$(call cmake_build,sanitize,-DOC_SANITIZE=ON -DOC_CUDA=OFF -DOC_WERROR=ON,all)
	ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys $(KERNEL_TESTS) --kernels build/sanitize --cases 3000

emulator: .venv/stamp
	$(call cmake_build,native,-DOC_DEVELOP=ON -DOC_HOST_ONLY=OFF -DOC_CUDA=ON $(CMAKE_ARGS),emulator)

emulate: build emulator
	$(PYTEST) $(KERNEL_TESTS) tests/emulator/check_*.py --kernels build/emulator --cases 1000

cost: emulator
	$(BIN)/python -m tools.cost $(CASES)

registers:
	$(PYTHON) -m tools.registers

gpu:
	$(PYTHON) tools/gpu.py $(STAGES) $(if $(OUT),--output $(OUT))

harden: build
	$(PYTEST) tests/ops/check_huge.py tests/ops/check_no_avx.py

# It needs aarch64-linux-gnu-g++ and qemu-aarch64, as Debian has them. CMake asks Python about
# itself only through an emulator, and this Python starts its own, so `env` stands in.
ARM_PYTHON := $(CURDIR)/build/arm-python/bin/python-emulated
ARM_OPTIONS := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE=$(ARM_PYTHON) \
	-DCMAKE_POLICY_DEFAULT_CMP0190=NEW -DCMAKE_CROSSCOMPILING_EMULATOR=env
arm: .venv/stamp build/arm-python/stamp
	$(call cmake_build,arm,$(ARM_OPTIONS) -DOC_CUDA=OFF -DOC_WERROR=ON,all)
	$(ARM_PYTHON) -m pytest -q $(KERNEL_TESTS) --kernels build/arm --quick --cases 30

wheel: build/wheel-tools/bin/python
	$< tools/wheel.py

wheel-test: .venv/stamp build/wheel-tools/bin/python
	$(PYTEST) tests/install/check_wheels.py

install-test: .venv/stamp
	$(PYTEST) tests/install/check_install.py

torch-versions: .venv/stamp
	$(PYTEST) tests/install/check_torch_versions.py

bench: build
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(SECTIONS)

publish: build
	$(BIN)/python -m benchmarks.publish

clean:
	rm -rf build dist *.egg-info order_calib/*.so

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/stamp: requirements-dev.txt | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

FROM_CONDA_FORGE := micromamba create --quiet --yes --override-channels --channel conda-forge

# The sysroot is the glibc of manylinux_2_28.
build/wheel-tools/bin/python:
	$(FROM_CONDA_FORGE) --prefix $(CURDIR)/build/wheel-tools gxx_impl_linux-64=12 sysroot_linux-64=2.28 \
		python=3.12 pip python-build auditwheel patchelf cuda-cuobjdump

# ARM_PYTHON is a script that runs it under qemu. Later releases of torch bring CUDA along there.
build/arm-python/stamp:
	$(FROM_CONDA_FORGE) --prefix $(CURDIR)/$(@D) --platform linux-aarch64 python=3.11 pip
	echo '#!/bin/sh' > $(ARM_PYTHON)
	echo 'exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$$0" "$${0%-emulated}" "$$@"' >> $(ARM_PYTHON)
	chmod +x $(ARM_PYTHON)
	$(ARM_PYTHON) -m pip install --quiet --no-compile 'torch==2.9.*' numpy safetensors tqdm pytest
	touch $@

# $(call install,HOST_ONLY,OPTIONS) builds in build/native, so a full build reuses the demo's objects.
install = ORDER_CALIB_BUILD_DIR=build/native CMAKE_ARGS="-DOC_DEVELOP=ON -DOC_HOST_ONLY=$(1) $(CMAKE_ARGS)" \
	$(BIN)/pip install --quiet --no-build-isolation $(2) && mkdir -p build && touch $@

build/native.stamp: .venv/stamp $(BUILD_INPUTS)
	$(call install,OFF,--no-deps --editable .)

# Only the packages that the demo needs, at the pinned versions. Python compiles what it imports.
FOR_DEMO := --no-compile --constraint requirements-dev.txt
build/demo.stamp: requirements-dev.txt .venv/pyvenv.cfg $(BUILD_INPUTS)
	$(BIN)/pip install --quiet $(FOR_DEMO) setuptools pybind11 cmake ninja
	$(call install,ON,$(FOR_DEMO) --editable ".[sklearn]")
