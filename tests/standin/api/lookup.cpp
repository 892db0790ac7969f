// cuGetProcAddress: from a base name and a CUDA version to one ABI of a function.
#include "standin/api/driver.hpp"
#include "standin/api/old_abi.hpp"
#include "standin/model/call.hpp"

namespace standin {

#define STANDIN_DEFINE_TRAP(name, old_version, new_version)                    \
  void old_##name() {                                                          \
    die(#name " was called through its old ABI; request version " #new_version \
              " or "                                                           \
              "later, or use " #name "_v2");                                   \
  }
STANDIN_FOR_EACH_OLD_ABI(STANDIN_DEFINE_TRAP)

namespace {

struct Entry {
  template <typename Function>
  Entry(std::string_view base_name, int first_version, Function* address)
      : name(base_name), since(first_version), function(reinterpret_cast<void*>(address)) {}

  std::string_view name;
  int since;
  void* function;
};

}  // namespace

#define STANDIN_ENTRY(name, version) {#name, version, name}
#define STANDIN_BOTH_ABIS(name, old_version, new_version) \
  {#name, old_version, old_##name}, {#name, new_version, name##_v2},

Lookup find_driver_function(std::string_view base_name, int version) {
  // The ABIs of one function are listed oldest first.
  static const Entry entries[] = {STANDIN_ENTRY(cuInit, 2000),
                                  STANDIN_ENTRY(cuDriverGetVersion, 2020),
                                  STANDIN_ENTRY(cuGetErrorName, 6000),
                                  STANDIN_ENTRY(cuGetErrorString, 6000),
                                  STANDIN_ENTRY(cuDeviceGetCount, 2000),
                                  STANDIN_ENTRY(cuDeviceGet, 2000),
                                  STANDIN_ENTRY(cuDeviceGetName, 2000),
                                  STANDIN_ENTRY(cuDeviceGetAttribute, 2000),
                                  STANDIN_ENTRY(cuDeviceGetPCIBusId, 4010),
                                  STANDIN_ENTRY(cuDevicePrimaryCtxRetain, 7000),
                                  STANDIN_ENTRY(cuDevicePrimaryCtxGetState, 7000),
                                  STANDIN_ENTRY(cuCtxSetCurrent, 4000),
                                  STANDIN_ENTRY(cuCtxGetCurrent, 4000),
                                  STANDIN_ENTRY(cuCtxGetDevice, 2000),
                                  {"cuCtxGetDevice", 13000, cuCtxGetDevice_v2},
                                  STANDIN_ENTRY(cuThreadExchangeStreamCaptureMode, 10010),
                                  STANDIN_ENTRY(cuStreamCreate, 2000),
                                  STANDIN_ENTRY(cuStreamSynchronize, 2000),
                                  STANDIN_ENTRY(cuStreamQuery, 2000),
                                  STANDIN_ENTRY(cuStreamWaitEvent, 3020),
                                  STANDIN_ENTRY(cuStreamIsCapturing, 10000),
                                  STANDIN_ENTRY(cuStreamEndCapture, 10000),
                                  STANDIN_ENTRY(cuEventCreate, 2000),
                                  STANDIN_ENTRY(cuEventRecord, 2000),
                                  STANDIN_ENTRY(cuEventQuery, 2000),
                                  STANDIN_ENTRY(cuEventSynchronize, 2000),
                                  STANDIN_ENTRY(cuEventElapsedTime, 2000),
                                  {"cuEventElapsedTime", 12080, cuEventElapsedTime_v2},
                                  STANDIN_ENTRY(cuMemHostAlloc, 2020),
                                  STANDIN_ENTRY(cuMemFreeHost, 2000),
                                  STANDIN_ENTRY(cuMemHostUnregister, 4000),
                                  STANDIN_ENTRY(cuPointerGetAttributes, 7000),
                                  STANDIN_ENTRY(cuMemcpyPeerAsync, 4000),
                                  STANDIN_ENTRY(cuModuleLoadData, 2000),
                                  STANDIN_ENTRY(cuModuleGetFunction, 2000),
                                  STANDIN_ENTRY(cuLaunchKernel, 4000),
                                  STANDIN_FOR_EACH_OLD_ABI(STANDIN_BOTH_ABIS)};

  Lookup found;
  for (const Entry& entry : entries) {
    if (entry.name != base_name) continue;
    if (entry.since <= version) {
      found = {entry.function, CU_GET_PROC_ADDRESS_SUCCESS};
    } else if (found.function == nullptr) {
      found.status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    }
  }
  return found;
}

}  // namespace standin

extern "C" CUresult cuGetProcAddress_v2(const char* symbol, void** function, int version,
                                        cuuint64_t flags, CUdriverProcAddressQueryResult* status) {
  using namespace standin;
  return dispatch(Api::kDriver, __func__, Needs::kNothing, [&](Call& call) {
    out(function) = nullptr;
    require(symbol != nullptr && version <= call.machine.config.driver_version);
    require(flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, CUDA_ERROR_NOT_SUPPORTED);
    require(flags == CU_GET_PROC_ADDRESS_DEFAULT || flags == CU_GET_PROC_ADDRESS_LEGACY_STREAM);
    const Lookup found = find_driver_function(symbol, version);
    *function = found.function;
    if (status != nullptr) *status = found.status;
  });
}
