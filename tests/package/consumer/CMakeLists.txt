# A user's project. It takes Tonnage from TONNAGE_SOURCE if that is set, and otherwise finds it.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C)

if(TONNAGE_SOURCE)
  add_subdirectory(${TONNAGE_SOURCE} tonnage)
else()
  find_package(tonnage 0.1 REQUIRED)
endif()

add_executable(in_c main.c)
target_link_libraries(in_c PRIVATE tonnage::thc tonnage::tonnage)
add_subdirectory(cpp)
