# Installs the library as the package that find_package(forebay) finds.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/forebay)

install(TARGETS forebay EXPORT forebayTargets)
install(DIRECTORY include/forebay TYPE INCLUDE)
install(EXPORT forebayTargets NAMESPACE forebay:: DESTINATION ${package_dir})
write_basic_package_version_file(forebayConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/forebayConfig.cmake forebayConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/forebayConfig.cmake
              ${PROJECT_BINARY_DIR}/forebayConfigVersion.cmake
        DESTINATION ${package_dir})
