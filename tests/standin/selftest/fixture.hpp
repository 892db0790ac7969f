// A context on device 0, two streams and some memory, with shorthand for using them.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstring>
#include <future>
#include <string>
#include <string_view>

#include "standin/control.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace standin {

// Fails any test that leaves a violation unclaimed.
class Fixture : public testing::Test {
 protected:
  static constexpr std::size_t kBytes = 4096;

  void SetUp() override {
    standin_reset();
    EXPECT_OK(cuInit(0));
    EXPECT_OK(cuDevicePrimaryCtxRetain(&context, 0));
    EXPECT_OK(cuCtxSetCurrent(context));
    EXPECT_OK(cuMemAlloc(&device, kBytes));
    EXPECT_OK(cuMemHostAlloc(reinterpret_cast<void**>(&pinned), kBytes, 0));
    a = new_stream();
    b = new_stream();
  }

  void TearDown() override {
    standin_drain();
    EXPECT_EQ(take_violations(), "");
    standin_reset();
    EXPECT_OK(cuCtxSetCurrent(nullptr));
    EXPECT_OK(cuDevicePrimaryCtxRelease(0));
  }

  static std::string take_violations() {
    std::string text(1U << 16U, '\0');
    standin_take_violations(text.data(), text.size());
    text.resize(std::strlen(text.c_str()));
    return text;
  }

  static testing::AssertionResult caught(std::string_view phrase) {
    const std::string text = take_violations();
    if (text.find(phrase) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the violations were: \"" << text << '"';
  }

  static CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream = nullptr;
    EXPECT_OK(cuStreamCreate(&stream, flags));
    return stream;
  }

  static CUevent new_event(unsigned flags = CU_EVENT_BLOCKING_SYNC) {
    CUevent event = nullptr;
    EXPECT_OK(cuEventCreate(&event, flags));
    return event;
  }

  static CUevent recorded_on(CUstream stream) {
    CUevent event = new_event();
    EXPECT_OK(cuEventRecord(event, stream));
    return event;
  }

  // Queries often enough for any work that can complete to do so.
  static CUresult poll(CUevent event) {
    CUresult result = CUDA_ERROR_NOT_READY;
    for (int i = 0; i < 5 && result == CUDA_ERROR_NOT_READY; ++i) result = cuEventQuery(event);
    return result;
  }

  template <typename Body>
  auto on_another_thread(Body body) const {
    return std::async(std::launch::async, [this, body] {
      EXPECT_OK(cuCtxSetCurrent(context));
      return body();
    });
  }

  static bool is_blocked(const std::future<CUresult>& call) {
    return call.wait_for(std::chrono::milliseconds(30)) == std::future_status::timeout;
  }

  void upload(CUstream stream) const {
    EXPECT_OK(cuMemcpyHtoDAsync(device, pinned, kBytes, stream));
  }

  void read(CUstream stream) const { standin_step(stream, device, kBytes); }

  CUcontext context = nullptr;
  CUstream a = nullptr;
  CUstream b = nullptr;
  CUdeviceptr device = 0;
  char* pinned = nullptr;
};

}  // namespace standin
