cmake_minimum_required(VERSION 3.25)
project(tonnage VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Loads models onto NVIDIA GPUs at the speed of the link, runs those that don't fit, \
and saves them while training goes on")

set(TONNAGE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for where nvcc is found")
option(TONNAGE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TONNAGE_BUILD_PYTHON "Build the Python package" OFF)
option(TONNAGE_WERROR "Treat warnings as errors" $ENV{TONNAGE_WERROR})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TONNAGE_WERROR})

add_subdirectory(src)
if(PROJECT_IS_TOP_LEVEL OR TONNAGE_BUILD_TESTS)
  add_subdirectory(cli)
endif()
include(cmake/install.cmake)
if(TONNAGE_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(TONNAGE_BUILD_TESTS)
  enable_language(C)
  set(CMAKE_C_STANDARD 99)
  set(CMAKE_C_EXTENSIONS OFF)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(tests/fuzz)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
endif()
