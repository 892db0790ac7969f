#include "device/driver.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include "core/text.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

constexpr std::string_view kAfterFork =
    "CUDA cannot be used in a process that was forked after its parent started CUDA. Start the "
    "process with \"spawn\"";

constinit std::atomic<pid_t> started_in{0};

std::string_view advice_for(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NOT_INITIALIZED:
      return kAfterFork;
    case CUDA_ERROR_STUB_LIBRARY:
      return "The libcuda.so.1 that was found is the toolkit's link stub. Take its folder off "
             "LD_LIBRARY_PATH";
    case CUDA_ERROR_NO_DEVICE:
      return "Check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "libcuda.so.1 does not match the kernel module. Reboot or reinstall the driver";
    default:
      return "Check nvidia-smi";
  }
}

}  // namespace

Driver::Driver(std::string_view operation) {
  const auto refuse = [&](const auto&... reason) {
    return DeviceError(operation,
                       concat("no CUDA GPU is available: ", reason..., ", or use the CPU."));
  };
  if (const pid_t pid = started_in; pid != 0 && pid != getpid()) throw refuse(kAfterFork);

  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);  // stays open for good
  if (library == nullptr) throw refuse(dlerror(), ". Install NVIDIA's driver");
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  if (find == nullptr) throw refuse("the driver is older than CUDA 12.0. Update it");

  const auto load = [&]<class Call>(const char* name, int abi, Call& call) {
    void* address = nullptr;
    const CUresult result = find(name, &address, abi, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (result != CUDA_SUCCESS) throw refuse(describe(result), ". ", advice_for(result));
    if (address == nullptr) throw refuse("the driver lacks ", name, ". Update it");
    call = reinterpret_cast<Call>(address);
  };
#define FOREBAY_LOAD(name, abi, member) load(#name, abi, member);
  FOREBAY_DRIVER_CALLS(FOREBAY_LOAD)
#undef FOREBAY_LOAD

  CUresult result = init(0);
  if (result == CUDA_SUCCESS) result = driver_version(&version);
  if (result == CUDA_SUCCESS) result = device_count(&gpus);
  if (result != CUDA_SUCCESS) throw refuse(describe(result), ". ", advice_for(result));
  started_in = getpid();
}

std::string Driver::describe(CUresult result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (error_name != nullptr) error_name(result, &name);
  if (error_string != nullptr) error_string(result, &meaning);
  return concat(name != nullptr ? name : "CUDA error", " (", static_cast<int>(result), ")",
                meaning != nullptr ? concat(": ", meaning) : "");
}

GpuFacts Driver::facts(std::string_view operation, int gpu) const {
  const auto check = [&](CUresult result) {
    if (result == CUDA_SUCCESS) return;
    throw DeviceError(operation, concat("the driver cannot describe cuda:", gpu, ": ",
                                        describe(result), ". ", advice_for(result), "."));
  };
  CUdevice handle = 0;
  check(device(&handle, gpu));

  GpuFacts found;
  std::array<char, 256> text{};
  check(device_name(text.data(), text.size() - 1, handle));
  found.name = text.data();
  check(device_bus_id(text.data(), text.size() - 1, handle));
  found.pci_bus_id = text.data();
  check(device_memory(&found.total_memory, handle));
  check(device_attribute(&found.capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                         handle));
  check(device_attribute(&found.capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                         handle));
  return found;
}

std::optional<int> Driver::attribute(int gpu, int number) const noexcept {
  CUdevice handle = 0;
  int value = 0;
  if (device(&handle, gpu) != CUDA_SUCCESS ||
      device_attribute(&value, static_cast<CUdevice_attribute>(number), handle) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return value;
}

bool Driver::has_context(int gpu) const noexcept {
  CUdevice handle = 0;
  unsigned flags = 0;
  int active = 0;
  return device(&handle, gpu) == CUDA_SUCCESS &&
         context_state(handle, &flags, &active) == CUDA_SUCCESS && active != 0;
}

}  // namespace forebay::detail
