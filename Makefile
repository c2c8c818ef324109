# Short cuts that also install what they need. CMake works without them: see docs/building.md.
PRESET ?= release
BUILD := build/$(PRESET)

ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER ?= ccache
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
endif

# `make test PYTHON=...` takes your own interpreter, and with an empty one leaves Python out.
PYTHON_ENV := build/python-env
PYTHON := $(CURDIR)/$(PYTHON_ENV)/bin/python
PYTHON_FLAGS := -DTONNAGE_BUILD_PYTHON=$(if $(PYTHON),ON -DPython_EXECUTABLE=$(PYTHON),OFF)

.PHONY: all deps library-deps configure configure-python demo install wheel test test-all bench lint format stub

all: configure
	cmake --build $(BUILD)

deps: library-deps
	@scripts/install_packages.sh python3-dev python3-venv

library-deps:
	@scripts/install_packages.sh g++ cmake ninja-build libhwy-dev libfmt-dev nlohmann-json3-dev \
	  zlib1g-dev libdeflate-dev libcurl4-openssl-dev libpugixml-dev libcli11-dev libgtest-dev libgmock-dev pkgconf
	@cmake -P cmake/require_version.cmake

configure: library-deps
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

demo: configure
	cmake --build $(BUILD) --target tonnage_command make_demo_checkpoint
	@scripts/demo.sh $(BUILD) $(if $(MODEL),"$$MODEL")

install: configure
	cmake --build $(BUILD) --target tonnage_command tonnage_thc
	cmake --install $(BUILD) $(if $(PREFIX),--prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))")

wheel: deps
	scripts/build_wheel.sh $(if $(filter file,$(origin PYTHON)),python3,$(PYTHON)) dist $(PIP_FLAGS)

$(PYTHON_ENV)/requirements.txt: tests/python/requirements.txt scripts/python_env.sh
	@scripts/python_env.sh $(PYTHON_ENV)

$(PYTHON_ENV)/garage: | $(PYTHON_ENV)/requirements.txt
	@scripts/python_env.sh $(PYTHON_ENV) garage

configure-python: library-deps $(if $(findstring $(PYTHON_ENV),$(PYTHON)),$(PYTHON_ENV)/requirements.txt)
	cmake --preset $(PRESET) $(PYTHON_FLAGS) $(CMAKE_FLAGS)

test: configure-python
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(shell nproc) $(CTEST_FLAGS)
	$(if $(PYTHON),PYTHONPATH=$(BUILD)/python TONNAGE_NUM_THREADS=4 $(PYTHON) -m pytest -q -p no:cacheprovider)

# `make test` runs a sample of each long sweep, and this runs them whole. It also has the two checks
# that compile the library again: the wheel, and ThreadSanitizer. Garage joins MinIO as an S3 server.
test-all: export TONNAGE_TEST_ALL = 1
test-all: $(if $(findstring $(PYTHON_ENV),$(PYTHON)),$(PYTHON_ENV)/garage) test
	scripts/sanitize.sh tsan

bench: configure-python
	cmake --build $(BUILD) --target benchmarks tonnage_python
	PYTHONPATH=$(BUILD)/python $(PYTHON) benchmarks/bench.py $(BUILD)/bin $(BUILD)/bench $(BENCH_FLAGS)

stub: configure-python
	cmake --build $(BUILD) --target tonnage_python
	$(PYTHON) scripts/write_stub.py $(BUILD)/python >$(BUILD)/_core.pyi
	cp $(BUILD)/_core.pyi python/tonnage

lint: configure-python
	@scripts/lint.sh $(BUILD)

format:
	git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs clang-format -i
	@scripts/python_linters.sh
	build/lint-venv/bin/ruff format
