add_executable(forebay_tests support.cpp)
forebay_sources(forebay_tests *_test.cpp)
# Optimising the tests would take longer than running them. Their data is made in support.cpp.
target_compile_options(forebay_tests PRIVATE -O0)
set_source_files_properties(support.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(forebay_tests
  PRIVATE forebay_internals forebay_cuda_headers forebay_nvtx standin GTest::gtest_main Threads::Threads)
gtest_discover_tests(forebay_tests DISCOVERY_TIMEOUT 60)

# A process has one libcuda.so.1, so meeting a driver other than the stand-in takes a second program.
add_library(old_driver SHARED old_driver/libcuda.cpp)
set_target_properties(old_driver PROPERTIES
  OUTPUT_NAME cuda
  SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/old)
add_executable(old_driver_probe old_driver/probe.cpp)
target_link_libraries(old_driver_probe PRIVATE forebay forebay_warnings)
add_dependencies(old_driver_probe old_driver)
add_test(NAME DriverLoading.ADriverOlderThanCuda12IsRefused COMMAND old_driver_probe)
set_tests_properties(DriverLoading.ADriverOlderThanCuda12IsRefused PROPERTIES
  ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/old
  PASS_REGULAR_EXPRESSION "older than CUDA 12.0")
