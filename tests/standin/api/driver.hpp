// The driver's declarations, the same whichever CUDA 12 or 13 header is in use.
#pragma once

#include <cuda.h>

#include <string_view>

#undef cuEventElapsedTime

extern "C" {
CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context);
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end);
CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end);
}

namespace standin {

struct Lookup {
  void* function = nullptr;
  CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
};

// The newest ABI of a function that the given CUDA version had.
Lookup find_driver_function(std::string_view base_name, int version);

}  // namespace standin
