add_executable(forebay_tests
  support.cpp
  core_test.cpp
  memory_test.cpp
  copy_test.cpp
  lane_test.cpp
  uploader_test.cpp
  uploader_failure_test.cpp
  device_test.cpp
  prefetcher_test.cpp
  queue_test.cpp
  queue_failure_test.cpp
  queue_stress_test.cpp
  shuffle_test.cpp
  schedule_test.cpp
  rows_test.cpp
  file_rows_test.cpp
  shared_blocks_test.cpp
  stack_test.cpp
  wire_test.cpp
  crew_test.cpp
  crew_failure_test.cpp
  gatherer_test.cpp)
target_link_libraries(forebay_tests
  PRIVATE forebay_internals forebay_cuda_headers standin GTest::gtest_main Threads::Threads)
gtest_discover_tests(forebay_tests DISCOVERY_TIMEOUT 60)
if(FOREBAY_SANITIZE)  # not in the build that clang-tidy reads, which cannot use GCC's
  target_precompile_headers(forebay_tests PRIVATE <gtest/gtest.h> <chrono> <filesystem> <future>
    <random> <thread>)
endif()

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
