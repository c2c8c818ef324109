set(formats distributed gguf index npy pytorch safetensors schemes)
set(fuzzers distributed_fuzzer.cpp index_fuzzer.cpp npy_fuzzer.cpp other_formats_fuzzer.cpp safetensors_fuzzer.cpp)

function(tonnage_fuzz_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE .. $<TARGET_PROPERTY:tonnage_common,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${name} PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
endfunction()

if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  tonnage_fuzz_objects(fuzz_checks checks.cpp ${fuzzers})
  # The library's coverage guides the search, and that of the checks would only slow it.
  target_compile_options(fuzz_checks PRIVATE -fno-sanitize=fuzzer-no-link)
  foreach(format IN LISTS formats)
    add_executable(fuzz_${format})
    target_link_libraries(fuzz_${format} PRIVATE fuzz_checks tonnage_internal)
    target_link_options(fuzz_${format} PRIVATE -fsanitize=fuzzer
                        LINKER:--defsym=LLVMFuzzerTestOneInput=fuzz_${format})
  endforeach()
  add_executable(make_seeds make_seeds.cpp)
  target_include_directories(make_seeds PRIVATE ..)
  target_link_libraries(make_seeds PRIVATE tonnage_internal)
elseif(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  # For the compiler's warnings and the linter.
  tonnage_fuzz_objects(fuzz_sources checks.cpp make_seeds.cpp ${fuzzers})
  target_compile_options(fuzz_sources PRIVATE -O0)
endif()
