include(GoogleTest)

add_library(test_support OBJECT support/cases.cpp support/files.cpp support/oracle.cpp support/storages.cpp)
target_include_directories(
  test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} $<TARGET_PROPERTY:tonnage_common,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(test_support PRIVATE TONNAGE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(test_support PUBLIC GTest::gmock GTest::gtest_main fmt::fmt nlohmann_json::nlohmann_json)

function(tonnage_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_tests ${arg_SOURCES})
  target_link_libraries(${name}_tests PRIVATE test_support ${arg_LIBRARIES})
  # More threads than a small machine has cores, so that the threaded paths always run.
  gtest_discover_tests(
    ${name}_tests TEST_PREFIX ${name}. NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 900 ENVIRONMENT TONNAGE_NUM_THREADS=4)
endfunction()

tonnage_add_tests(
  host
  SOURCES cli/command_test.cpp
          cli/replay_test.cpp
          core/names_test.cpp
          core/scalar_test.cpp
          cpu/convert_test.cpp
          cpu/workers_test.cpp
          io/checkpoint_test.cpp
          memory/free_ranges_test.cpp
          memory/host_pool_test.cpp
          memory/wrappers_test.cpp
          storage/storage_test.cpp
          transfer/plan_test.cpp
  LIBRARIES tonnage_internal)
target_compile_definitions(host_tests PRIVATE TONNAGE_COMMAND="$<TARGET_FILE:tonnage_command>")
add_dependencies(host_tests tonnage_command)

# One suite, linked once with the simulated device and once with CUDA.
add_library(
  contract OBJECT
  contract/allocator_test.cpp
  contract/capture_test.cpp
  contract/convert_test.cpp
  contract/model.cpp
  contract/order_test.cpp
  contract/pool_test.cpp
  contract/storage_test.cpp)
target_link_libraries(contract PUBLIC test_support)

tonnage_add_tests(
  simulated
  SOURCES simulated/device.cpp simulated/faults_test.cpp simulated/memory.cpp simulated/timeline.cpp
  LIBRARIES contract tonnage_common)

if(TONNAGE_HAS_CUDA)
  tonnage_add_tests(
    cuda
    SOURCES cuda/gpu.cu cuda/process_test.cpp cuda/thrust_test.cu
    LIBRARIES contract tonnage_internal)
else()
  add_test(NAME cuda.NeedsTheToolkit COMMAND ${CMAKE_COMMAND} -E echo "skipped: built without CUDA")
  set_tests_properties(cuda.NeedsTheToolkit PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

add_executable(dump_tensors peers/dump_tensors.cpp)
target_link_libraries(dump_tensors PRIVATE tonnage::tonnage)
