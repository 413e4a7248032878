# Every target sets up .venv and builds what it needs. docs/contributing.md describes them.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test build lint format sanitize bench install-test clean

demo: build
	$(BIN)/python examples/demo.py $(LOGITS)

test: build lint
	$(BIN)/python -m pytest -q

build: build/native.stamp

lint: .venv/stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/stamp
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

bench: build
	$(BIN)/python -m benchmarks

install-test: .venv/stamp
	$(BIN)/python -m pytest -q tests/install/check_install.py

# $(call variant,NAME,OPTIONS) builds another copy of the native module in build/NAME.
variant = $(BIN)/cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
	-DOC_WERROR=ON $(2) && $(BIN)/cmake --build build/$(1)

# Python is not instrumented, so the runtime is preloaded, with libstdc++ for exceptions.
ASAN = ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

sanitize: build
	$(call variant,sanitize,-DOC_SANITIZE=ON)
	$(ASAN) $(BIN)/python -m pytest -q --capture=sys tests/ops --kernels build/sanitize

clean:
	rm -rf build dist *.egg-info order_calib/*.so

.venv/stamp: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

build/native.stamp: .venv/stamp $(filter csrc/%,$(NATIVE_SOURCES)) CMakeLists.txt setup.py pyproject.toml
	ORDER_CALIB_BUILD_DIR=build/native \
		$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	mkdir -p build && touch $@
