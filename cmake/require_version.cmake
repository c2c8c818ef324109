# An older CMake would fail on the presets, without saying why.
if(CMAKE_VERSION VERSION_LESS 3.25)
  message(FATAL_ERROR "Tonnage needs CMake 3.25, as in Debian 12 and Ubuntu 24.04, and this is "
                      "${CMAKE_VERSION}.")
endif()
