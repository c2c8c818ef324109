tonnage_require(CLI11 libcli11-dev)

# What the command shares with the demo and the benchmarks.
add_library(tonnage_tools STATIC bench/cached_checkpoint.cpp bench/measure.cpp bench/verify.cpp
                                 replay/trace.cpp synthetic.cpp)
target_include_directories(tonnage_tools PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tonnage_tools PUBLIC tonnage_internal nlohmann_json::nlohmann_json)

add_executable(
  tonnage_command
  main.cpp
  convert.cpp
  info.cpp
  inspect.cpp
  load.cpp
  progress_bar.cpp
  signals.cpp
  tally.cpp
  bench/bench.cpp
  bench/gpu_rows.cpp
  bench/host_rows.cpp
  diff/compare.cpp
  diff/diff.cpp
  diff/difference.cpp
  diff/distances.cpp
  diff/pieces.cpp
  diff/report.cpp
  replay/plot.cpp
  replay/replay.cpp)
# Nearly all of its code is CLI11's, which is slow to compile and parses the flags once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS "-Og;-fno-sanitize=undefined")
# Highway includes this file once for each SIMD target, and all of them must round alike.
set_source_files_properties(diff/distances.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -ffp-contract=off)
set_target_properties(tonnage_command PROPERTIES OUTPUT_NAME tonnage)
target_compile_definitions(tonnage_command PRIVATE TONNAGE_VERSION="${PROJECT_VERSION}")
target_link_libraries(tonnage_command PRIVATE tonnage_tools CLI11::CLI11)

add_executable(make_demo_checkpoint make_demo_checkpoint.cpp)
target_link_libraries(make_demo_checkpoint PRIVATE tonnage_tools)
