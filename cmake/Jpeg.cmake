# Sets FOREBAY_HAS_JPEG if JPEG::JPEG is libjpeg-turbo 2.0 or later. Other libjpegs cannot decode a
# part of an image, so with one of those, as with none, the Python package uses Pillow.
set(FOREBAY_HAS_JPEG OFF)
if(NOT FOREBAY_JPEG)
  return()
endif()

find_package(JPEG QUIET)
if(JPEG_FOUND)
  include(CheckCXXSourceCompiles)
  include(CMakePushCheckState)
  cmake_push_check_state(RESET)
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles([[
    #include <stdio.h>
    #include <jpeglib.h>
    static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2000000, "");
    int main() { jpeg_crop_scanline(nullptr, nullptr, nullptr); }
  ]] FOREBAY_JPEG_IS_TURBO)
  cmake_pop_check_state()
endif()

if(JPEG_FOUND AND FOREBAY_JPEG_IS_TURBO)
  set(FOREBAY_HAS_JPEG ON)
else()
  unset(FOREBAY_JPEG_IS_TURBO CACHE)  # it may be installed before the next run
  message(STATUS "libjpeg-turbo 2.0 or later was not found, so Pillow will decode JPEG files")
endif()
