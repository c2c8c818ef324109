include(GoogleTest)

# Reading GoogleMock's headers takes half of the time that a test's file needs to compile.
set(CMAKE_UNITY_BUILD ON)

add_library(test_support OBJECT support/cases.cpp support/files.cpp support/large_file.cpp support/layouts.cpp
                                support/losses.cpp support/oracle.cpp support/pitched.cpp support/storages.cpp
                                support/weights.cpp)
target_include_directories(
  test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} $<TARGET_PROPERTY:tonnage_common,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(test_support PUBLIC TONNAGE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC GTest::gmock GTest::gtest_main fmt::fmt nlohmann_json::nlohmann_json
                                          ZLIB::ZLIB)

# Test bodies take longer to compile than to run. Optimisation and UndefinedBehaviorSanitizer's
# pointer checks each double that time.
set(quick_to_compile -Og -fno-sanitize=null,alignment,vptr,pointer-overflow,object-size)
target_compile_options(test_support PRIVATE ${quick_to_compile})
# These only make and compare data, and must be fast in every build.
set_source_files_properties(support/cases.cpp support/large_file.cpp support/layouts.cpp support/oracle.cpp
                            support/weights.cpp
                            PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")

function(tonnage_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_tests ${arg_SOURCES})
  target_link_libraries(${name}_tests PRIVATE test_support ${arg_LIBRARIES})
  target_compile_options(${name}_tests PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${quick_to_compile}>")
  # More threads than a small machine has cores, so that the threaded paths always run.
  gtest_discover_tests(
    ${name}_tests TEST_PREFIX ${name}. NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 900 ENVIRONMENT TONNAGE_NUM_THREADS=4)
endfunction()

tonnage_add_tests(
  host
  SOURCES checkpoint/conversion_test.cpp
          checkpoint/replacement_test.cpp
          checkpoint/save_test.cpp
          checkpoint/shards_test.cpp
          checkpoint/snapshot_test.cpp
          cli/command_test.cpp
          cli/convert_test.cpp
          cli/pipeline_test.cpp
          cli/replay_test.cpp
          core/names_test.cpp
          core/scalar_test.cpp
          core/span_test.cpp
          core/urls_test.cpp
          cpu/convert_test.cpp
          cpu/decode_test.cpp
          cuda/crc_lanes_test.cpp
          cuda/permute_plan_test.cpp
          encodings/table_test.cpp
          formats/distributed_test.cpp
          formats/gguf_test.cpp
          formats/model_config_test.cpp
          formats/npy_test.cpp
          formats/pickle_test.cpp
          formats/safetensors_test.cpp
          formats/zip_test.cpp
          io/fetcher_test.cpp
          memory/free_ranges_test.cpp
          memory/host_budget_test.cpp
          memory/host_pool_test.cpp
          memory/wrappers_test.cpp
          os/cgroup_test.cpp
          os/pages_test.cpp
          os/pinnable_pages_test.cpp
          os/workers_test.cpp
          residency/order_test.cpp
          residency/planner_test.cpp
          residency/residents_test.cpp
          residency/schedule_test.cpp
          storage/foreign_test.cpp
          storage/local_memory_test.cpp
          storage/storage_test.cpp
          storage/view_test.cpp
          transfer/congestion_test.cpp
          transfer/plan_test.cpp
          transfer/window_plan_test.cpp
  LIBRARIES tonnage_internal)
target_compile_definitions(host_tests PRIVATE TONNAGE_COMMAND="$<TARGET_FILE:tonnage_command>")
add_dependencies(host_tests tonnage_command)
# It undefines NDEBUG before the headers are read.
set_source_files_properties(storage/local_memory_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# One suite, linked once with the simulated device and once with CUDA.
add_library(
  contract OBJECT
  contract/allocation_test.cpp
  contract/archives_test.cpp
  contract/allocator_test.cpp
  contract/batch_test.cpp
  contract/capture_test.cpp
  contract/checkpoint_test.cpp
  contract/convert_test.cpp
  contract/decode_test.cpp
  contract/exchange_test.cpp
  contract/exit_test.cpp
  contract/file_sources_test.cpp
  contract/job_test.cpp
  contract/losses_test.cpp
  contract/lossless_test.cpp
  contract/mixed_load_test.cpp
  contract/model.cpp
  contract/order_test.cpp
  contract/packed_test.cpp
  contract/pitched_test.cpp
  contract/pool_test.cpp
  contract/region_test.cpp
  contract/residency_test.cpp
  contract/sink_test.cpp
  contract/storage_test.cpp
  contract/view_test.cpp)
target_link_libraries(contract PUBLIC test_support)
target_compile_options(contract PRIVATE ${quick_to_compile})

add_library(simulated OBJECT simulated/device.cpp simulated/memory.cpp simulated/timeline.cpp)
target_link_libraries(simulated PUBLIC test_support)
tonnage_add_tests(
  simulated
  SOURCES simulated/memory_test.cpp simulated/pinned_files_test.cpp simulated/residency_test.cpp
          simulated/routes_test.cpp simulated/tenant_test.cpp
  LIBRARIES contract simulated tonnage_common)

# The number of threads decides a load's way: one pins alone, and many read its first parts in jobs.
function(tonnage_test_loads name)
  foreach(threads 1 8)
    add_test(NAME ${name}.FileSources.With${threads}Threads COMMAND ${name}_tests --gtest_filter=FileSources.*)
    set_tests_properties(${name}.FileSources.With${threads}Threads PROPERTIES
                         ENVIRONMENT TONNAGE_NUM_THREADS=${threads} SKIP_REGULAR_EXPRESSION SKIPPED)
  endforeach()
endfunction()
tonnage_test_loads(simulated)

# A program of its own, because it replaces operator new and functions of the C library.
# ThreadSanitizer calls those while it starts, and would crash.
if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  tonnage_add_tests(
    faults
    SOURCES faults/allocators_test.cpp faults/c_test.cpp faults/copies_test.cpp faults/files_test.cpp
            faults/heap.cpp faults/jobs_test.cpp faults/residency_test.cpp faults/storage_test.cpp
            faults/sweep.cpp faults/system.cpp
    LIBRARIES simulated tonnage_common tonnage_thc_objects)
  set_source_files_properties(faults/heap.cpp faults/system.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

if(TONNAGE_HAS_CUDA)
  tonnage_add_tests(
    cuda
    SOURCES cuda/gpu.cu cuda/local_memory_test.cu cuda/process_test.cpp cuda/thrust_test.cu
    LIBRARIES contract tonnage_internal)
  tonnage_test_loads(cuda)
  add_test(NAME cuda.LocalMemoryCostsNoMoreThanAnArray
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cuda/compare_twins.sh ${CMAKE_CUDA_COMPILER})
else()
  add_test(NAME cuda.NeedsTheToolkit COMMAND ${CMAKE_COMMAND} -E echo "skipped: built without CUDA")
  set_tests_properties(cuda.NeedsTheToolkit PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

# A C program, linked once with the shared libraries and once with the simulated device.
function(tonnage_add_c_test name source)
  add_library(${name}_program OBJECT ${source})
  target_compile_definitions(${name}_program PRIVATE _POSIX_C_SOURCE=200809L)
  target_include_directories(${name}_program PRIVATE . $<TARGET_PROPERTY:tonnage_thc,INTERFACE_INCLUDE_DIRECTORIES>)
  add_executable(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${name}_program tonnage::thc)
  add_executable(${name}_simulated_test)
  target_link_libraries(${name}_simulated_test PRIVATE ${name}_program simulated tonnage_common tonnage_thc_objects)
  add_test(NAME host.${name} COMMAND ${name}_test cpu)
  add_test(NAME cuda.${name} COMMAND ${name}_test cuda)
  add_test(NAME simulated.${name} COMMAND ${name}_simulated_test cuda)
  set_tests_properties(cuda.${name} PROPERTIES SKIP_RETURN_CODE 77)
  # That is how the simulated device reports a broken rule.
  set_tests_properties(simulated.${name} PROPERTIES FAIL_REGULAR_EXPRESSION Failure)
endfunction()

tonnage_add_c_test(c c/interface_test.c)
tonnage_add_c_test(thc thc/thc_test.c)

# A plain program can't link a library that was built with a sanitizer.
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  add_test(NAME package.Installed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/installed.sh ${PROJECT_BINARY_DIR})
  add_test(NAME package.AsASubdirectory COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/subdirectory.sh
                                                ${CMAKE_CURRENT_BINARY_DIR}/consumer)
endif()

if(TONNAGE_BUILD_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  # Preloaded, this library takes the real one's place, and gives Python the simulated device.
  add_library(tonnage_simulated SHARED)
  target_link_libraries(tonnage_simulated PRIVATE simulated tonnage_common)
  target_link_options(tonnage_simulated PRIVATE LINKER:-soname,$<TARGET_SONAME_FILE_NAME:tonnage>)
  set_target_properties(tonnage_simulated PROPERTIES NO_SONAME ON OUTPUT_NAME simulated)
  add_test(NAME simulated.python WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND ${CMAKE_COMMAND} -E env LD_PRELOAD=$<TARGET_FILE:tonnage_simulated>
                   PYTHONPATH=${PROJECT_BINARY_DIR}/python ${Python_EXECUTABLE} -m pytest -q -s
                   -p no:cacheprovider -m gpu -k "not forked and not exits" --ignore-glob=*/test_gpu_*
                   --ignore-glob=*/test_torch*.py)
  set_tests_properties(simulated.python PROPERTIES FAIL_REGULAR_EXPRESSION Failure)
  # Without optimisation, CUDA or most SIMD targets, because the layout is what is tested.
  add_test(NAME package.Wheel
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/wheel.sh ${Python_EXECUTABLE} -Ccmake.build-type=None
                   -Ccmake.define.TONNAGE_CUDA=OFF -Ccmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE=24
                   -Ccmake.define.CMAKE_CXX_FLAGS=-DHWY_COMPILE_ONLY_STATIC)
  set_tests_properties(package.Wheel PROPERTIES SKIP_RETURN_CODE 77)
  # pytest builds it for itself. This is for the compiler's warnings and the linter.
  add_library(python_extension OBJECT python/extension.c)
  target_include_directories(python_extension PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(python_extension PRIVATE Python::Module)
endif()

add_executable(dump_tensors peers/dump_tensors.cpp)
target_link_libraries(dump_tensors PRIVATE tonnage::tonnage)

add_subdirectory(docs)
