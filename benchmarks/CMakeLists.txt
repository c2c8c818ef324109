add_library(bench_figure STATIC figure.cpp)
target_link_libraries(bench_figure PUBLIC tonnage_tools)

set(names conditions files)
if(TONNAGE_HAS_CUDA)
  list(APPEND names allocators copies decode lossless thrust_and_cub)
endif()

# `make bench` builds this target, and runs bench.py.
add_custom_target(benchmarks)
add_dependencies(benchmarks tonnage_command)
foreach(name IN LISTS names)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE bench_figure)
  add_dependencies(benchmarks bench_${name})
endforeach()
set_target_properties(bench_files PROPERTIES EXCLUDE_FROM_ALL OFF) # The tests run it.
if(TONNAGE_HAS_CUDA)
  target_sources(bench_thrust_and_cub PRIVATE rivals/cccl.cu)
endif()
