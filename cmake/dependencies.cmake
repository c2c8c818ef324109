function(tonnage_lacks name debian_packages)
  message(FATAL_ERROR "Tonnage needs ${name}. On Debian or Ubuntu, run `make deps`, or:\n"
                      "  sudo apt-get install ${debian_packages}\n")
endfunction()

# Finds a package, or stops with the line that installs it.
macro(tonnage_require name debian_packages)
  find_package(${name} QUIET)
  if(NOT ${name}_FOUND)
    tonnage_lacks(${name} "${debian_packages}")
  endif()
endmacro()

find_package(Threads REQUIRED)
tonnage_require(hwy libhwy-dev)
tonnage_require(fmt libfmt-dev)
tonnage_require(nlohmann_json nlohmann-json3-dev)
tonnage_require(ZLIB zlib1g-dev)
tonnage_require(CURL libcurl4-openssl-dev)
tonnage_require(pugixml libpugixml-dev)

# Debian 12's libdeflate has no file for find_package.
find_path(LIBDEFLATE_INCLUDE_DIR libdeflate.h)
find_library(LIBDEFLATE_LIBRARY libdeflate.so.0)
if(LIBDEFLATE_INCLUDE_DIR AND LIBDEFLATE_LIBRARY)
  add_library(tonnage_deflate SHARED IMPORTED GLOBAL)
  file(REAL_PATH ${LIBDEFLATE_LIBRARY} deflate_file)
  set_target_properties(
    tonnage_deflate PROPERTIES IMPORTED_LOCATION ${deflate_file} IMPORTED_SONAME libdeflate.so.0
                               INTERFACE_INCLUDE_DIRECTORIES ${LIBDEFLATE_INCLUDE_DIR})
else()
  tonnage_lacks(libdeflate libdeflate-dev)
endif()

if(TONNAGE_BUILD_TESTS)
  tonnage_require(GTest "libgtest-dev libgmock-dev")
endif()
