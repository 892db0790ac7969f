// Functions whose unsuffixed symbol keeps a superseded ABI.
#pragma once

// X(base name, version of the old ABI, version of the "_v2" ABI)
#define STANDIN_FOR_EACH_OLD_ABI(X)         \
  X(cuGetProcAddress, 11030, 12000)         \
  X(cuDevicePrimaryCtxRelease, 7000, 11000) \
  X(cuDeviceTotalMem, 2000, 3020)           \
  X(cuCtxPushCurrent, 2000, 4000)           \
  X(cuCtxPopCurrent, 2000, 4000)            \
  X(cuStreamDestroy, 2000, 4000)            \
  X(cuStreamBeginCapture, 10000, 10010)     \
  X(cuEventDestroy, 2000, 4000)             \
  X(cuMemAlloc, 2000, 3020)                 \
  X(cuMemFree, 2000, 3020)                  \
  X(cuMemGetInfo, 2000, 3020)               \
  X(cuMemHostRegister, 4000, 6050)          \
  X(cuMemHostGetDevicePointer, 2020, 3020)  \
  X(cuMemcpyHtoDAsync, 2000, 3020)          \
  X(cuMemcpyDtoHAsync, 2000, 3020)          \
  X(cuMemcpyDtoDAsync, 3000, 3020)

// Each aborts: a real driver would misread its arguments in silence. cuda.h renames these symbols
// by macro, hence the assembler labels.
#define STANDIN_DECLARE_TRAP(name, old_version, new_version) \
  [[noreturn]] void old_##name() __asm__(#name);

namespace standin {
STANDIN_FOR_EACH_OLD_ABI(STANDIN_DECLARE_TRAP)
}  // namespace standin
