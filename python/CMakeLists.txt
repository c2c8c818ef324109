find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3.1 CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "Tonnage's Python package needs nanobind:\n"
                      "  ${Python_EXECUTABLE} -m pip install 'nanobind>=3.1'\n")
endif()

# A domain of its own keeps our types and exceptions from other extensions' sight.
nanobind_add_module(
  tonnage_python NB_DOMAIN tonnage NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP PROTECT_STACK
  src/archives.cpp
  src/arguments.cpp
  src/array.cpp
  src/borrowing.cpp
  src/c_interface.cpp
  src/callbacks.cpp
  src/copies.cpp
  src/daemon_threads.cpp
  src/elements.cpp
  src/errors.cpp
  src/exports.cpp
  src/file_objects.cpp
  src/file_options.cpp
  src/files.cpp
  src/imports.cpp
  src/interpreter.cpp
  src/jobs.cpp
  src/loads.cpp
  src/memory.cpp
  src/module.cpp
  src/objects.cpp
  src/packed.cpp
  src/remote.cpp
  src/residency.cpp
  src/shared_methods.cpp
  src/sharing.cpp
  src/sources.cpp
  src/storage.cpp
  src/streams.cpp
  src/torch_hooks.cpp
  src/values.cpp)
set_target_properties(nanobind-static-ps PROPERTIES COMPILE_WARNING_AS_ERROR OFF)
# Every file reads nanobind's headers, and bindings gain nothing from -O3.
set_target_properties(tonnage_python PROPERTIES OUTPUT_NAME _core UNITY_BUILD_BATCH_SIZE 12)
target_compile_options(tonnage_python PRIVATE $<$<CONFIG:Release>:-O2>)
target_include_directories(tonnage_python PRIVATE tonnage/torch) # For _hooks.hpp.
# Extensions link the same shared library, so that there is one pool in a process.
target_link_libraries(tonnage_python PRIVATE tonnage::tonnage)
# A RUNPATH would hide the interpreter's own RPATH. Under conda, the module would then load the
# system's older libstdc++, and a later import of PyTorch would fail.
target_link_options(tonnage_python PRIVATE LINKER:--disable-new-dtags)
# src/daemon_threads.cpp explains it.
target_link_options(tonnage_python PRIVATE LINKER:--wrap=__gxx_personality_v0)

if(SKBUILD)
  set_target_properties(tonnage_python PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
  install(TARGETS tonnage_python DESTINATION .)
  return()
endif()

# Outside a wheel, links give the build folder a package with the same layout.
set(package ${CMAKE_CURRENT_BINARY_DIR}/tonnage)
set_target_properties(tonnage_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS tonnage/*.py tonnage/*.pyi tonnage/py.typed tonnage/torch
     tonnage/diffusers tonnage/transformers tonnage/vllm)
foreach(source ${sources} ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/lib ${PROJECT_BINARY_DIR}/bin)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_tonnage_vllm ${CMAKE_CURRENT_BINARY_DIR}/_tonnage_vllm SYMBOLIC)
