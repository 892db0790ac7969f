#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

// Each call with the version of the ABI that we use. Asking for a fixed version keeps a newer
// driver from answering with another signature.
#define FOREBAY_DRIVER_CALLS(CALL)                          \
  CALL(cuGetErrorName, 6000, error_name)                    \
  CALL(cuGetErrorString, 6000, error_string)                \
  CALL(cuInit, 2000, init)                                  \
  CALL(cuDriverGetVersion, 2020, driver_version)            \
  CALL(cuDeviceGetCount, 2000, device_count)                \
  CALL(cuDeviceGet, 2000, device)                           \
  CALL(cuDeviceGetName, 2000, device_name)                  \
  CALL(cuDeviceGetAttribute, 2000, device_attribute)        \
  CALL(cuDeviceGetPCIBusId, 4010, device_bus_id)            \
  CALL(cuDeviceTotalMem, 3020, device_memory)               \
  CALL(cuDevicePrimaryCtxRetain, 7000, retain_context)      \
  CALL(cuDevicePrimaryCtxGetState, 7000, context_state)     \
  CALL(cuCtxPushCurrent, 4000, push_context)                \
  CALL(cuCtxPopCurrent, 4000, pop_context)                  \
  CALL(cuThreadExchangeStreamCaptureMode, 10010, swap_mode) \
  CALL(cuStreamCreate, 2000, create_stream)                 \
  CALL(cuStreamSynchronize, 2000, synchronize_stream)       \
  CALL(cuStreamWaitEvent, 3020, wait_event)                 \
  CALL(cuStreamIsCapturing, 10000, is_capturing)            \
  CALL(cuEventCreate, 2000, create_event)                   \
  CALL(cuEventRecord, 2000, record_event)                   \
  CALL(cuEventQuery, 2000, query_event)                     \
  CALL(cuEventSynchronize, 2000, synchronize_event)         \
  CALL(cuEventElapsedTime, 2000, elapsed_time)              \
  CALL(cuMemGetInfo, 3020, memory_info)                     \
  CALL(cuMemAlloc, 3020, allocate)                          \
  CALL(cuMemFree, 3020, free)                               \
  CALL(cuMemHostAlloc, 2020, allocate_host)                 \
  CALL(cuMemFreeHost, 2000, free_host)                      \
  CALL(cuMemHostRegister, 6050, register_host)              \
  CALL(cuMemHostUnregister, 4000, unregister_host)          \
  CALL(cuMemHostGetDevicePointer, 3020, mapped_address)     \
  CALL(cuModuleLoadData, 2000, load_module)                 \
  CALL(cuModuleGetFunction, 2000, find_function)            \
  CALL(cuLaunchKernel, 4000, launch)                        \
  CALL(cuPointerGetAttributes, 7000, pointer_attributes)    \
  CALL(cuMemcpyHtoDAsync, 3020, copy_to_device)             \
  CALL(cuMemcpyDtoHAsync, 3020, copy_to_host)               \
  CALL(cuMemcpyDtoDAsync, 3020, copy_on_device)             \
  CALL(cuMemcpyPeerAsync, 4000, copy_from_peer)

namespace forebay::detail {

struct GpuFacts {
  std::string name;
  std::string pci_bus_id;  // "0000:3B:00.0". Linux writes it in lower case.
  std::size_t total_memory = 0;
  int capability_major = 0;
  int capability_minor = 0;
};

// The CUDA driver's entry points, found at run time so that one build serves machines without it.
struct Driver {
  // Opens and initialises the driver, which creates no context. Throws DeviceError with the
  // reason, in the name of `operation`.
  explicit Driver(std::string_view operation);

  // "CUDA_ERROR_NO_DEVICE (100): no CUDA-capable device is detected"
  [[nodiscard]] std::string describe(CUresult result) const;

  // Neither creates a context. The first throws DeviceError in the name of `operation`. The second
  // takes a CUdevice_attribute, and gives nothing if the driver is too old to know it, or fails.
  [[nodiscard]] GpuFacts facts(std::string_view operation, int gpu) const;
  [[nodiscard]] std::optional<int> attribute(int gpu, int number) const noexcept;

  // Whether anything in this process has taken up the GPU's primary context.
  [[nodiscard]] bool has_context(int gpu) const noexcept;

  int version = 0;  // 12040 is CUDA 12.4
  int gpus = 0;

#define FOREBAY_DECLARE(name, abi, member) PFN_##name##_v##abi member = nullptr;
  FOREBAY_DRIVER_CALLS(FOREBAY_DECLARE)
#undef FOREBAY_DECLARE
};

}  // namespace forebay::detail
