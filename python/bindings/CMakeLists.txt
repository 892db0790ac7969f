find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/DLPack.cmake)

if(FOREBAY_TESTS)
  set(keep_symbols NOSTRIP)  # for profiles
endif()
nanobind_add_module(_native ${keep_symbols} NOMINSIZE NB_SUPPRESS_WARNINGS)
forebay_sources(_native *.cpp)
target_link_libraries(_native PRIVATE forebay_internals forebay_dlpack)
# Keeps the library's symbols apart from those of a program that links it too.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/python)
if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION forebay)
endif()
