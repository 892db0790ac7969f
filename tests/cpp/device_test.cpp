// Loading the driver, and what a call leaves on the caller's thread.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "support.hpp"

namespace forebay::detail {
namespace {

// Asks for a GPU in a fresh process, whose driver reads this variable as it loads.
void expect_refusal(const char* variable, const char* value, const char* pattern) {
  const auto ask = [] {
    Runtime runtime({}, 0);
    std::fputs(message_of<DeviceError>([&] { runtime.require_gpu("test", 0); }).c_str(), stderr);
    _exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  setenv(variable, value, 1);
  EXPECT_EXIT(ask(), testing::ExitedWithCode(0), pattern);
  unsetenv(variable);
}

TEST(DriverLoading, TheLinkStubIsNamed) {
  expect_refusal("STANDIN_INIT_ERROR", "34", "test: no CUDA GPU.*34.*link stub");
}

TEST(DriverLoading, AMachineWithoutAGpuSaysWhereToLook) {
  expect_refusal("STANDIN_DEVICES", "0", "100.*CUDA_VISIBLE_DEVICES");
}

TEST(DriverLoading, AMismatchedKernelModuleIsNamed) {
  expect_refusal("STANDIN_INIT_ERROR", "803", "803.*kernel module");
}

using Gpus = WithRuntime;

TEST_F(Gpus, OneThatDoesNotExistIsAnError) {
  EXPECT_TRUE(mentions(message_of<DeviceError>([&] { open(2, 2); }), "sees 2 GPUs"));
  EXPECT_THROW(open(2, -1), DeviceError);
}

TEST_F(Gpus, NoContextIsTakenUntilABatchNeedsIt) {
  const auto before = standin_count("cuDevicePrimaryCtxRetain");
  const auto lane = open(2, 1);
  put(*lane, {Bytes()});
  EXPECT_EQ(take(*lane)[0].data, nullptr);
  EXPECT_EQ(standin_count("cuDevicePrimaryCtxRetain"), before);
}

TEST_F(Gpus, TheCallersContextAndCaptureModeAreRestored) {
  const auto lane = open(2, 1);
  for (CUcontext before : {CUcontext{}, context(0)}) {
    cuCtxSetCurrent(before);
    put(*lane, {noise(1, 100)});
    take(*lane);
    put(*lane, {noise(1, 100)});
    standin_fail("cuStreamWaitEvent", CUDA_ERROR_UNKNOWN, 0, 1);
    EXPECT_THROW(take(*lane), DeviceError);
    take(*lane);

    CUcontext after = nullptr;
    cuCtxGetCurrent(&after);
    EXPECT_EQ(after, before);
    auto mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    cuThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  }
}

TEST_F(Gpus, AnEventIsRecordedAgainOnlyOnceNobodyHoldsIt) {
  const Event held = gpu().record(nullptr);
  for (int i = 0; i < 10; ++i) EXPECT_NE(gpu().record(nullptr), held);
  EXPECT_EQ(standin_count("cuEventCreate"), 2U);
}

}  // namespace
}  // namespace forebay::detail
