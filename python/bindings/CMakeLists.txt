find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/DLPack.cmake)

if(FOREBAY_TESTS)
  set(keep_symbols NOSTRIP)  # for profiles
endif()
nanobind_add_module(_native ${keep_symbols} NOMINSIZE NB_SUPPRESS_WARNINGS)
forebay_sources(_native *.cpp)
target_link_libraries(_native PRIVATE forebay_internals forebay_dlpack)
# Keeps our symbols apart from those of a program that links the library too, or another libstdc++.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__native; local: *; };\n")
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/python)
if(SKBUILD)
  # So that the loader, and auditwheel, take the libjpeg whose headers were used.
  set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _native LIBRARY DESTINATION forebay)
  if(FOREBAY_RELEASE)
    include(${PROJECT_SOURCE_DIR}/cmake/Release.cmake)
  endif()
endif()
