// Loading, contexts, the runtime's share in them, fork and exit.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "standin/selftest/fixture.hpp"

extern "C" {
int cudaGetDevice(int* device);
int cudaSetDevice(int device);
int cudaFree(void* pointer);
}

namespace standin {
namespace {

// Death tests here start the program afresh, so their driver is newly loaded.
class Loading : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static void* look_up(const char* name, int version) {
    void* function = nullptr;
    EXPECT_OK(
        cuGetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr));
    return function;
  }
};

TEST_F(Loading, TheVersionChoosesTheAbi) {
  EXPECT_EQ(look_up("cuMemAlloc", 3020), reinterpret_cast<void*>(cuMemAlloc_v2));
  EXPECT_EQ(look_up("cuMemAlloc", 12000), reinterpret_cast<void*>(cuMemAlloc_v2));
  EXPECT_NE(look_up("cuCtxGetDevice", 13000), look_up("cuCtxGetDevice", 12000));
  EXPECT_DEATH(reinterpret_cast<void (*)()>(look_up("cuMemAlloc", 2000))(), "old ABI");
}

TEST_F(Loading, AMissingFunctionIsSuccessAndNull) {
  EXPECT_EQ(look_up("cuMemAlloc_v2", 12000), nullptr);
  EXPECT_EQ(look_up("cuPointerGetAttributes", 6000), nullptr);
}

TEST_F(Loading, AVersionAboveTheDriversIsRefused) {
  int version = 0;
  void* function = nullptr;
  EXPECT_OK(cuDriverGetVersion(&version));
  EXPECT_EQ(cuGetProcAddress("cuInit", &function, version + 10, 0, nullptr),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Loading, CallsFailBeforeInit) {
  int count = 0;
  EXPECT_EXIT(_exit(cuDeviceGetCount(&count)), testing::ExitedWithCode(3), "");
}

TEST_F(Loading, TheEnvironmentCanMakeInitFail) {
  setenv("STANDIN_INIT_ERROR", "34", 1);
  EXPECT_EXIT(_exit(cuInit(0)), testing::ExitedWithCode(34), "");
  unsetenv("STANDIN_INIT_ERROR");
}

TEST_F(Loading, CallsFailOnceExitHasBegun) {
  const auto run = [] {
    std::atexit([] { _exit(cuCtxSetCurrent(nullptr)); });
    cuInit(0);
    std::exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(4), "");
}

// The runtime never releases a context, so this keeps to a process of its own.
TEST_F(Loading, TheRuntimeActivatesOnlyItsDeviceAndSynchronisesToFree) {
  const auto run = [] {
    int device = -1;
    bool kept = cudaGetDevice(&device) == 0 && cudaSetDevice(1) == 0;
    kept = kept && standin_context_active(0) == 0 && standin_context_active(1) == 1;
    CUdeviceptr address = 0;
    kept = kept && cuMemAlloc(&address, 1) == CUDA_SUCCESS;
    standin_fill(nullptr, address, 1, 0);
    kept = kept && cudaFree(reinterpret_cast<void*>(address)) == 0;
    _exit(kept && standin_take_violations(nullptr, 0) == 0 ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

using Contexts = Fixture;

TEST_F(Contexts, EachThreadNeedsItsOwnCurrentContext) {
  std::thread([&] {
    EXPECT_EQ(cuStreamQuery(a), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_OK(cuCtxPushCurrent(context));
    EXPECT_OK(cuStreamQuery(a));
    EXPECT_OK(cuCtxPopCurrent(nullptr));
    EXPECT_EQ(cuCtxPopCurrent(nullptr), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
}

TEST_F(Contexts, AnEventIsRecordedOnlyInItsOwnContextButAwaitedInAny) {
  CUevent event = recorded_on(a);
  CUcontext second = nullptr;
  EXPECT_OK(cuDevicePrimaryCtxRetain(&second, 1));
  EXPECT_OK(cuCtxPushCurrent(second));
  EXPECT_OK(cuStreamWaitEvent(CU_STREAM_LEGACY, event, 0));
  EXPECT_EQ(cuEventRecord(event, CU_STREAM_LEGACY), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_TRUE(caught("belongs to device 0"));
  EXPECT_OK(cuCtxPopCurrent(nullptr));
  EXPECT_OK(cuEventRecord(event, CU_STREAM_LEGACY));
  EXPECT_OK(cuDevicePrimaryCtxRelease(1));
}

TEST_F(Contexts, TheLastReleaseDestroysEverything) {
  upload(a);
  EXPECT_OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_TRUE(caught("before the host has seen"));
  EXPECT_EQ(standin_context_active(0), 0);
  EXPECT_EQ(standin_count("device_bytes") + standin_count("pinned_bytes"), 0U);
  EXPECT_EQ(cuStreamQuery(a), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  EXPECT_OK(cuDevicePrimaryCtxRetain(&context, 0));
  EXPECT_EQ(cuStreamQuery(a), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_TRUE(caught("is destroyed"));
}

using Fork = Fixture;

TEST_F(Fork, AChildIsRefusedEvenIfTheLockWasHeld) {
  std::atomic<bool> stop = false;
  auto busy = on_another_thread([&] {
    while (!stop) cuStreamQuery(a);
  });
  while (standin_count("cuStreamQuery") < 2) std::this_thread::yield();
  for (int i = 0; i < 20; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = standin_count("calls") == 0 && cuInit(0) == CUDA_ERROR_NOT_INITIALIZED &&
                           cuMemFree(device) == CUDA_ERROR_NOT_INITIALIZED &&
                           standin_count("calls") == 2;
      _exit(refused ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  stop = true;
  busy.get();
}

}  // namespace
}  // namespace standin
