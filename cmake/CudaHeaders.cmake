# Defines forebay_cuda_headers: the driver's declarations. Nothing of CUDA is linked.
# NVIDIA's wheel comes first (a Python build has its site-packages in the prefix path), then a
# local toolkit.
find_program(FOREBAY_NVCC nvcc)
if(FOREBAY_NVCC)
  file(REAL_PATH ${FOREBAY_NVCC} nvcc)
  cmake_path(SET toolkit NORMALIZE ${nvcc}/../..)
endif()

if(FOREBAY_CUDA_INCLUDE_DIR AND NOT EXISTS ${FOREBAY_CUDA_INCLUDE_DIR}/cudaTypedefs.h)
  unset(FOREBAY_CUDA_INCLUDE_DIR CACHE)  # pip's build environment is new each time
endif()
find_path(FOREBAY_CUDA_INCLUDE_DIR cudaTypedefs.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ${toolkit}
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES nvidia/cuda_runtime/include nvidia/cu13/include include
  DOC "The folder with cuda.h and cudaTypedefs.h, from CUDA 12.0 or later")
if(NOT FOREBAY_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR
    "cuda.h was not found. Run `pip install nvidia-cuda-runtime-cu12` and add its site-packages "
    "to CMAKE_PREFIX_PATH, or set CUDA_HOME to a toolkit. No GPU is needed.")
endif()

add_library(forebay_cuda_headers INTERFACE)
target_include_directories(forebay_cuda_headers SYSTEM INTERFACE ${FOREBAY_CUDA_INCLUDE_DIR})
