# Finds a package, or stops with the line that installs it.
macro(tonnage_require name debian_packages)
  find_package(${name} QUIET)
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "Tonnage needs ${name}. On Debian or Ubuntu, run `make deps`, or:\n"
                        "  sudo apt-get install ${debian_packages}\n")
  endif()
endmacro()

find_package(Threads REQUIRED)
tonnage_require(hwy libhwy-dev)
tonnage_require(fmt libfmt-dev)
tonnage_require(nlohmann_json nlohmann-json3-dev)
tonnage_require(ZLIB zlib1g-dev)
tonnage_require(PkgConfig pkgconf)
# Debian 12's has no file for find_package.
pkg_check_modules(libdeflate QUIET IMPORTED_TARGET GLOBAL libdeflate)
if(NOT libdeflate_FOUND)
  tonnage_require(libdeflate libdeflate-dev)
endif()
if(TONNAGE_BUILD_TESTS)
  tonnage_require(GTest "libgtest-dev libgmock-dev")
endif()
