# Defines forebay_dlpack. Apache TVM's wheel supplies the header; on a machine without a network,
# the copy that PyTorch or the system has will do.
execute_process(OUTPUT_VARIABLE site OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND ${Python_EXECUTABLE} -c "import site; print(*site.getsitepackages(), sep=';')")
find_file(dlpack_header NAMES dlpack/dlpack.h ATen/dlpack.h NO_CACHE
  HINTS ${CMAKE_PREFIX_PATH} ${site}
  PATH_SUFFIXES tvm_ffi/include torch/include include)
if(NOT dlpack_header)
  message(FATAL_ERROR "dlpack.h was not found. Run `pip install apache-tvm-ffi`.")
endif()

# By its own folder alone: the packages' other headers could hide ours or nanobind's.
cmake_path(GET dlpack_header PARENT_PATH dlpack_folder)
add_library(forebay_dlpack INTERFACE)
target_compile_options(forebay_dlpack INTERFACE "SHELL:-idirafter \"${dlpack_folder}\"")
