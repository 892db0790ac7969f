# Defines forebay_cuda_headers, the driver's declarations, and forebay_nvtx, which is only headers
# too. Nothing of CUDA is linked.
find_program(FOREBAY_NVCC nvcc)
if(FOREBAY_NVCC)
  file(REAL_PATH ${FOREBAY_NVCC} nvcc)
  cmake_path(SET toolkit NORMALIZE ${nvcc}/../..)
endif()

# Caches the folder that holds `header`. NVIDIA's wheel comes first (a Python build has its
# site-packages in the prefix path), then a local toolkit.
function(forebay_find_cuda_header variable header wheel_folder wheel)
  if(${variable} AND NOT EXISTS ${${variable}}/${header})
    unset(${variable} CACHE)  # pip's build environment is new each time
  endif()
  find_path(${variable} ${header}
    HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ${toolkit} ${FOREBAY_CUDA_INCLUDE_DIR}
    PATHS /usr/local/cuda /opt/cuda
    PATH_SUFFIXES nvidia/${wheel_folder}/include nvidia/cu13/include include
    DOC "The folder with ${header}, from CUDA 12.0 or later")
  if(NOT ${variable})
    message(FATAL_ERROR
      "CUDA's header ${header} was not found. Run `pip install ${wheel}` and add its site-packages "
      "to CMAKE_PREFIX_PATH, or set CUDA_HOME to a toolkit. No GPU is needed.")
  endif()
endfunction()

forebay_find_cuda_header(FOREBAY_CUDA_INCLUDE_DIR cudaTypedefs.h cuda_runtime nvidia-cuda-runtime-cu12)
add_library(forebay_cuda_headers INTERFACE)
target_include_directories(forebay_cuda_headers SYSTEM INTERFACE ${FOREBAY_CUDA_INCLUDE_DIR})

# After cuda.h's folder, since this one may hold another release's.
forebay_find_cuda_header(FOREBAY_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h nvtx nvidia-nvtx-cu12)
add_library(forebay_nvtx INTERFACE)
target_include_directories(forebay_nvtx SYSTEM INTERFACE ${FOREBAY_CUDA_INCLUDE_DIR}
                                                         ${FOREBAY_NVTX_INCLUDE_DIR})
