# Short cuts that also install what they need. CMake works without them: see the README.
PRESET ?= release
BUILD := build/$(PRESET)

ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER ?= ccache
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
endif

.PHONY: all deps configure demo test lint format

all: configure
	cmake --build $(BUILD)

deps:
	@scripts/install_packages.sh g++ cmake ninja-build libhwy-dev libfmt-dev nlohmann-json3-dev \
	  libcli11-dev libgtest-dev libgmock-dev pkgconf
	@cmake -P cmake/require_version.cmake

configure: deps
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

demo: configure
	cmake --build $(BUILD) --target tonnage_command make_demo_checkpoint
	@scripts/demo.sh $(BUILD) $(if $(MODEL),"$$MODEL")

test: all
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(shell nproc) $(CTEST_FLAGS)

lint: configure
	@scripts/lint.sh $(BUILD)

format:
	git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs clang-format -i
