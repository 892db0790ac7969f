// A lane that splits each batch among several GPUs.
#include "pipeline/split.hpp"

#include <array>
#include <thread>

#include "support.hpp"

namespace forebay::detail {
namespace {

class Splits : public WithRuntime {
 protected:
  static constexpr std::size_t kHalf = kBig / 2 + 256;

  std::shared_ptr<Lane> open_both(bool settle = false) {
    return Lane::open(*runtime, {.operation = "test",
                                 .device = Device::cuda(0),
                                 .more_gpus = {1},
                                 .depth = 2,
                                 .settle = settle});
  }

  // Copies one half of the front batch's only leaf to a GPU, and has a step read it there.
  static std::uint64_t read_half(Lane& lane, std::size_t half, std::size_t gpu, void* to) {
    const Part whole{front_of(lane).staged};
    const Share share{reinterpret_cast<DeviceAddress>(to), half * kHalf, kHalf};
    hand_over_shares("test", {&whole, 1}, {&share, 1}, gpu, lane.uploader(gpu).gpu(), nullptr);
    return standin_step(nullptr, share.to, kHalf);
  }

  static std::uint32_t checksum_of_half(Ticket ticket, std::size_t half) {
    const Bytes all = noise(ticket, 2 * kHalf);
    const auto begin = all.begin() + static_cast<std::ptrdiff_t>(half * kHalf);
    return checksum(Bytes(begin, begin + kHalf));
  }
};

TEST_F(Splits, EitherGpuCanTakeEitherHalfUnderEverySchedule) {
  const std::array<void*, 2> to{device_memory(kHalf, 0), device_memory(kHalf, 1)};
  for (std::size_t seed = 0; seed < 10; ++seed) {
    standin_schedule_random(seed);
    const auto lane = open_both();
    std::vector<std::pair<std::uint64_t, std::uint32_t>> reads;
    for (Ticket ticket = 0; ticket < 6; ++ticket) {
      put(*lane, {noise(ticket, 2 * kHalf)});
      for (std::size_t gpu = 0; gpu < 2; ++gpu) {
        const std::size_t half = (gpu + ticket / 3) % 2;
        reads.emplace_back(read_half(*lane, half, gpu, to[gpu]), checksum_of_half(ticket, half));
      }
      lane->pop(ticket);
    }
    for (const auto& [read, crc] : reads) EXPECT_EQ(standin_step_result(read), crc);
  }
  EXPECT_EQ(standin_count("h2d_bytes"), kHalf * 2 * 6 * 10);
}

TEST_F(Splits, AFaultAtAnyDriverCallNeverHangsOrDeliversWrongBytes) {
  for (const CUresult fault : {CUDA_ERROR_UNKNOWN, CUDA_ERROR_ILLEGAL_ADDRESS}) {
    for (int skip = 0; !HasFailure(); ++skip) {
      SCOPED_TRACE(skip);
      restart();
      standin_reset();
      const std::array<void*, 2> to{device_memory(kHalf, 0), device_memory(kHalf, 1)};
      const std::uint64_t before = standin_count("calls");
      standin_fail("*", fault, skip, 1);
      const auto run = [&] {
        const auto lane = open_both(skip % 3 == 0);
        for (Ticket ticket = 0; ticket < 2; ++ticket) {
          put(*lane, {noise(ticket, 2 * kHalf)});
          for (std::size_t gpu = 0; gpu < 2; ++gpu) {
            const std::size_t half = (gpu + ticket) % 2;
            const std::uint32_t found = standin_step_result(read_half(*lane, half, gpu, to[gpu]));
            EXPECT_TRUE(found == checksum_of_half(ticket, half) ||
                        (found == 0 && fault == CUDA_ERROR_ILLEGAL_ADDRESS));
          }
          lane->pop(ticket);
        }
      };
      // A thread of its own, since the call that restores a context may be the one to fail.
      std::thread([&] {
        EXPECT_NO_THROW(message_of<DeviceError>(run));
        runtime.reset();
      }).join();
      EXPECT_EQ(take_violations(), "");
      if (standin_count("calls") - before <= static_cast<std::uint64_t>(skip)) break;
    }
  }
  standin_reset();
}

}  // namespace
}  // namespace forebay::detail
