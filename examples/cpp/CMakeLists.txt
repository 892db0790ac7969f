# Builds each example against an installed Forebay:
#   cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH=<where Forebay is installed>
#   cmake --build build/examples
cmake_minimum_required(VERSION 3.21)
project(forebay_examples LANGUAGES CXX)

find_package(forebay REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE forebay::forebay)
endforeach()
