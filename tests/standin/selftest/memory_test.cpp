// Bounds, poison, pinning and accounting.
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "standin/selftest/fixture.hpp"

namespace standin {
namespace {

using Memory = Fixture;

class Mapping {
 public:
  static constexpr std::size_t kSize = 1U << 17U;

  explicit Mapping(int protection = PROT_READ | PROT_WRITE, int file = -1)
      : data_(mmap(nullptr, kSize, protection, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED,
                   file, 0)) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(data_, kSize); }

  [[nodiscard]] char* data() const { return static_cast<char*>(data_); }
  [[nodiscard]] CUresult pin(unsigned flags = 0) const {
    return cuMemHostRegister(data_, kSize, flags);
  }

 private:
  void* data_;
};

TEST_F(Memory, TheCpuCannotReadADeviceAddress) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(write(ends[1], reinterpret_cast<void*>(device), 1), -1);
  EXPECT_EQ(errno, EFAULT);
  for (const int end : ends) close(end);
}

TEST_F(Memory, ReadingBytesNeverWrittenIsCaught) {
  standin_fill(a, device, 100, 0);
  standin_step(a, device, 100);
  EXPECT_EQ(take_violations(), "");
  standin_step(a, device, 101);
  EXPECT_TRUE(caught("reads byte 100"));
}

TEST_F(Memory, CopiesOutOfBoundsAreRefused) {
  EXPECT_EQ(cuMemcpyHtoDAsync(device + 1, pinned, kBytes, a), CUDA_ERROR_INVALID_VALUE);
  EXPECT_TRUE(caught("out of bounds for the 4096-byte device allocation"));
  EXPECT_EQ(cuMemcpyHtoDAsync(device, pinned + 1, kBytes, a), CUDA_ERROR_INVALID_VALUE);
  EXPECT_TRUE(caught("out of bounds for the 4096-byte pinned range"));
}

TEST_F(Memory, AnOverlappingCopyIsCaught) {
  upload(a);
  EXPECT_OK(cuMemcpyDtoDAsync(device + 8, device, 8, a));
  EXPECT_EQ(take_violations(), "");
  EXPECT_OK(cuMemcpyDtoDAsync(device + 8, device, 9, a));
  EXPECT_TRUE(caught("overlap"));
}

TEST_F(Memory, UseAfterFreeAndDoubleFreeAreCaught) {
  EXPECT_OK(cuMemFree(device));
  CUdeviceptr next = 0;
  EXPECT_OK(cuMemAlloc(&next, kBytes));
  read(a);
  EXPECT_TRUE(caught("not in any live device allocation"));
  EXPECT_EQ(cuMemFree(device), CUDA_ERROR_INVALID_VALUE);
  EXPECT_TRUE(caught("cuMemFree"));
}

TEST_F(Memory, PageableCopiesAreStagedAndCounted) {
  char value = 5;
  EXPECT_OK(cuMemcpyHtoDAsync(device, &value, 1, a));
  value = 6;
  EXPECT_OK(cuMemcpyDtoHAsync(&value, device, 1, a));
  EXPECT_EQ(value, 5);
  EXPECT_EQ(standin_count("pageable_copies"), 2U);
}

TEST_F(Memory, AFullDeviceRefusesUntilSomethingIsFreed) {
  standin_set_device_memory(kBytes + 100);
  CUdeviceptr more = 0;
  std::size_t available = 0;
  std::size_t total = 0;
  EXPECT_OK(cuMemGetInfo(&available, &total));
  EXPECT_EQ(available, 100U);
  EXPECT_EQ(cuMemAlloc(&more, 101), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_OK(cuMemFree(device));
  EXPECT_OK(cuMemAlloc(&more, 101));
  EXPECT_EQ(standin_count("device_bytes"), 101U);
}

TEST_F(Memory, AFreeCanBeMadeToWaitForTheWholeDevice) {
  standin_make_frees_wait();
  const auto gate = standin_gate(a);
  auto freed = on_another_thread([&] { return cuMemFree(device); });
  EXPECT_TRUE(is_blocked(freed));
  standin_open(gate);
  EXPECT_OK(freed.get());
}

TEST_F(Memory, ARegisteredRangeIsPinnedUnderASecondAddress) {
  const Mapping mapping;
  EXPECT_OK(mapping.pin());
  CUdeviceptr mapped = 0;
  EXPECT_OK(cuMemHostGetDevicePointer(&mapped, mapping.data() + 3, 0));
  EXPECT_NE(mapped, reinterpret_cast<CUdeviceptr>(mapping.data() + 3));
  standin_fill(a, mapped, 1, 42);
  EXPECT_OK(cuMemcpyHtoDAsync(device, mapping.data(), kBytes, a));
  EXPECT_OK(cuStreamSynchronize(a));
  EXPECT_EQ(mapping.data()[3], 42);
  EXPECT_OK(cuMemHostUnregister(mapping.data()));
  EXPECT_EQ(standin_count("pageable_copies"), 0U);
  EXPECT_EQ(standin_count("pinned_bytes"), kBytes);
  EXPECT_EQ(standin_count("peak_pinned_bytes"), kBytes + Mapping::kSize);
}

TEST_F(Memory, RegistrationsMayNotShareAPage) {
  const Mapping mapping;
  char* next_page = mapping.data() + sysconf(_SC_PAGESIZE);
  EXPECT_OK(cuMemHostRegister(mapping.data(), 8, 0));
  EXPECT_EQ(mapping.pin(), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_EQ(cuMemHostRegister(next_page - 8, 8, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_OK(cuMemHostRegister(next_page, 8, 0));
}

TEST_F(Memory, ReadOnlyMappingsNeedTheFlag) {
  const Mapping mapping(PROT_READ);
  EXPECT_EQ(mapping.pin(), CUDA_ERROR_INVALID_VALUE);
  EXPECT_OK(mapping.pin(CU_MEMHOSTREGISTER_READ_ONLY));
}

TEST_F(Memory, SharedMemoryCanBeRegisteredButNotAWritableFile) {
  const int memory = memfd_create("standin", 0);
  std::FILE* disk = std::tmpfile();
  ASSERT_EQ(ftruncate(memory, Mapping::kSize), 0);
  ASSERT_EQ(ftruncate(fileno(disk), Mapping::kSize), 0);
  const Mapping shared(PROT_READ | PROT_WRITE, memory);
  const Mapping file(PROT_READ | PROT_WRITE, fileno(disk));
  EXPECT_OK(shared.pin());
  EXPECT_EQ(file.pin(), CUDA_ERROR_INVALID_VALUE);
  close(memory);
  std::fclose(disk);
}

TEST_F(Memory, UnregisteringNeedsTheBaseAndFinishedWork) {
  const Mapping mapping;
  EXPECT_EQ(cuMemHostUnregister(mapping.data()), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  EXPECT_OK(mapping.pin());
  EXPECT_EQ(cuMemHostUnregister(mapping.data() + 1), CUDA_ERROR_INVALID_VALUE);
  EXPECT_TRUE(caught("not the start"));
  EXPECT_OK(cuMemcpyHtoDAsync(device, mapping.data(), kBytes, a));
  EXPECT_OK(cuMemHostUnregister(mapping.data()));
  EXPECT_TRUE(caught("cuMemHostUnregister: releases"));
}

TEST_F(Memory, PointerAttributesDescribeTheEnclosingRange) {
  unsigned type = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
  int ordinal = -1;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 4> values{&type, &start, &size, &ordinal};
  const auto type_of = [&](CUdeviceptr address) {
    EXPECT_OK(cuPointerGetAttributes(4, attributes.data(), values.data(), address));
    return type;
  };
  EXPECT_EQ(type_of(reinterpret_cast<CUdeviceptr>(&type)), 0U);
  EXPECT_EQ(type_of(reinterpret_cast<CUdeviceptr>(pinned)), CU_MEMORYTYPE_HOST);
  EXPECT_EQ(type_of(device + 5), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(start, device);
  EXPECT_EQ(size, kBytes);
  EXPECT_EQ(ordinal, 0);
}

}  // namespace
}  // namespace standin
