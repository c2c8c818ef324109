# Runs the manual's C++ and C examples on the simulated device, as one test for each page and
# language. tests/python/test_manual.py runs those in Python.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize) # The other tests make the same calls there.
  return()
endif()

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(
  OUTPUT examples.cpp examples.c
  COMMAND awk -f ${CMAKE_CURRENT_SOURCE_DIR}/extract.awk ${pages}
  DEPENDS extract.awk ${pages}
  COMMENT "Extracting the manual's examples"
  VERBATIM)

tonnage_add_tests(
  docs
  SOURCES examples.cpp examples.c
  LIBRARIES simulated tonnage_common)
# An example checks itself with assert, and may leave a result unused.
target_compile_options(docs_tests PRIVATE -UNDEBUG -Wno-unused-variable -Wno-unused-but-set-variable)
# The linter reads every unity batch before the build, when these sources don't exist yet.
set_target_properties(docs_tests PROPERTIES UNITY_BUILD OFF)
