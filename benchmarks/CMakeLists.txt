if(TONNAGE_HAS_CUDA)
  add_executable(bench_allocators allocators.cpp)
  target_link_libraries(bench_allocators PRIVATE tonnage_tools)
endif()
