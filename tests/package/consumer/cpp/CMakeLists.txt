enable_language(CXX)
set(CMAKE_CXX_STANDARD 11)

add_executable(in_cpp main.cpp)
target_link_libraries(in_cpp PRIVATE tonnage::tonnage)
add_executable(in_old_cpp old.cpp)
target_link_libraries(in_old_cpp PRIVATE tonnage::thc)
target_compile_definitions(in_old_cpp PRIVATE WANTED_STANDARD=201103L)
