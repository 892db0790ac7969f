# Defines forebay_nvtx: NVTX 3, which is only headers. They are looked for where cuda.h is.
if(FOREBAY_NVTX_INCLUDE_DIR AND NOT EXISTS ${FOREBAY_NVTX_INCLUDE_DIR}/nvtx3/nvToolsExt.h)
  unset(FOREBAY_NVTX_INCLUDE_DIR CACHE)  # pip's build environment is new each time
endif()
find_path(FOREBAY_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ${toolkit} ${FOREBAY_CUDA_INCLUDE_DIR}
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES nvidia/nvtx/include nvidia/cu13/include include
  DOC "The folder with nvtx3/nvToolsExt.h")
if(NOT FOREBAY_NVTX_INCLUDE_DIR)
  message(FATAL_ERROR
    "NVTX's headers were not found. Run `pip install nvidia-nvtx-cu12` and add its site-packages "
    "to CMAKE_PREFIX_PATH, or set CUDA_HOME to a toolkit. No GPU is needed.")
endif()

# After cuda.h's folder, since this one may hold another release's.
add_library(forebay_nvtx INTERFACE)
target_include_directories(forebay_nvtx SYSTEM INTERFACE ${FOREBAY_CUDA_INCLUDE_DIR}
                                                         ${FOREBAY_NVTX_INCLUDE_DIR})
