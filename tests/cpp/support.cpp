#include "support.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>
#include <thread>

#include "standin/model/crc32.hpp"

namespace forebay::detail {
namespace {

void require(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

bool comes_true(const std::function<bool()>& condition, Seconds within) {
  const auto deadline = Clock::now() + within;
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

}  // namespace

// Repeats after a prime number of bytes: quick to make, and no likely misplacement matches it.
Bytes noise(std::uint64_t seed, std::size_t size) {
  constexpr std::size_t kPeriod = 8191;
  Bytes bytes(size);
  std::mt19937_64 random(seed);
  for (std::size_t i = 0; i < std::min(size, kPeriod); ++i) {
    bytes[i] = static_cast<std::byte>(random());
  }
  for (std::size_t at = kPeriod; at < size; at += kPeriod) {
    std::memcpy(&bytes[at], bytes.data(), std::min(kPeriod, size - at));
  }
  return bytes;
}

ArrayView view_of(const Bytes& bytes) {
  return {bytes.data(), dtype_of<std::uint8_t>(), {static_cast<std::int64_t>(bytes.size())}};
}

bool holds(const Array& on_host, const Bytes& expected) {
  return on_host.bytes == expected.size() &&
         (expected.empty() || std::memcmp(on_host.data, expected.data(), expected.size()) == 0);
}

bool eventually(const std::function<bool()>& condition) { return comes_true(condition, kTimeout); }

bool stays(const std::function<bool()>& condition) {
  return !comes_true([&] { return !condition(); }, Seconds(0.04));
}

testing::AssertionResult mentions(std::string_view text, std::string_view phrase) {
  if (text.find(phrase) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the text was: \"" << text << '"';
}

void keep_current_exception() {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::exception_ptr>;
  const Lock lock(mutex);
  kept->push_back(std::current_exception());
}

bool in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(static_cast<unsigned>(kTimeout.count()));
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) throw std::runtime_error("no sockets");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

std::size_t shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += mentions(line, "memfd:forebay") ? 1 : 0;
  return count;
}

LoweredLimit::LoweredLimit(int resource, rlim_t value) : resource_(resource) {
  getrlimit(resource_, &before_);
  const rlimit lower{value, before_.rlim_max};
  setrlimit(resource_, &lower);
}

Lane::Front front_of(Lane& lane) {
  auto front = lane.front(Wait(kTimeout));
  if (!front) throw std::logic_error("the lane has ended");
  return std::move(*front);
}

void put(Lane& lane, const std::vector<Bytes>& leaves) {
  std::vector<Input> inputs;
  inputs.reserve(leaves.size());
  for (const Bytes& leaf : leaves) inputs.push_back({view_of(leaf), true});
  stage(lane, lane.claim(Wait(kTimeout)), inputs);
}

Batch take(Lane& lane, Stream stream) {
  auto front = front_of(lane);
  Batch batch = lend("test", std::move(front.staged), stream);
  lane.pop(front.ticket);
  return batch;
}

void OnStandin::SetUp() {
  standin_reset();
  require(cuInit(0));
  require(cuCtxSetCurrent(context(0)));
}

void OnStandin::TearDown() {
  check_steps();
  standin_drain();
  EXPECT_EQ(take_violations(), "");
  standin_reset();
  for (const auto& release : clean_up_) release();
}

CUcontext OnStandin::context(int device) {
  static std::array<CUcontext, 2> contexts{};
  if (contexts.at(device) == nullptr) require(cuDevicePrimaryCtxRetain(&contexts[device], device));
  return contexts[device];
}

Stream OnStandin::new_stream(int device, unsigned flags) {
  CUstream stream = nullptr;
  require(cuCtxPushCurrent(context(device)));
  require(cuStreamCreate(&stream, flags));
  require(cuCtxPopCurrent(nullptr));
  clean_up_.emplace_back([stream] { cuStreamDestroy(stream); });
  return stream;
}

void* OnStandin::device_memory(std::size_t bytes, int device) {
  CUdeviceptr address = 0;
  require(cuCtxPushCurrent(context(device)));
  require(cuMemAlloc(&address, bytes));
  require(cuCtxPopCurrent(nullptr));
  clean_up_.emplace_back([address] { cuMemFree(address); });
  return reinterpret_cast<void*>(address);
}

std::byte* OnStandin::pinned_copy_of(const Bytes& bytes) {
  void* data = nullptr;
  require(cuMemHostAlloc(&data, bytes.size(), 0));
  clean_up_.emplace_back([data] { cuMemFreeHost(data); });
  return static_cast<std::byte*>(std::memcpy(data, bytes.data(), bytes.size()));
}

std::uint32_t OnStandin::checksum(const Bytes& bytes) {
  return standin::crc32(bytes.data(), bytes.size());
}

void OnStandin::step(Stream stream, const void* address, const Bytes& expected) {
  const auto where = reinterpret_cast<std::uintptr_t>(address);
  steps_.emplace_back(standin_step(stream, where, expected.size()), checksum(expected));
}

void OnStandin::step(Stream stream, const Batch& batch, const std::vector<Bytes>& expected) {
  ASSERT_EQ(batch.size(), expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(batch[i].bytes, expected[i].size());
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(batch[i].data) % kLeafAlignment, 0U);
    step(stream, batch[i].data, expected[i]);
  }
}

void OnStandin::check_steps() {
  std::size_t wrong = 0;
  for (const auto& [ticket, crc] : std::exchange(steps_, {})) {
    if (standin_step_result(ticket) != crc) ++wrong;
  }
  EXPECT_EQ(wrong, 0U) << "steps read the wrong bytes";
}

std::string OnStandin::take_violations() {
  std::array<char, 2048> text{};
  standin_take_violations(text.data(), text.size());
  return text.data();
}

void WithRuntime::SetUp() {
  // Earlier tests in this process may have left the process's own runtime memory to give back.
  ASSERT_TRUE(eventually([] {
    const MemoryStats stats = memory_stats();
    return stats.device_bytes + stats.pinned_bytes == 0;
  }));
  OnStandin::SetUp();
  restart();
}

void WithRuntime::TearDown() {
  standin_hold_uploads(0);
  runtime.reset();
  OnStandin::TearDown();
}

void WithRuntime::restart(std::size_t pinned_limit) {
  runtime.reset();
  runtime = std::make_unique<Runtime>(ResourceLimits{.cpus = 3, .memory = 4 * kGiB}, pinned_limit);
}

std::shared_ptr<Lane> WithRuntime::open(std::size_t depth, int device, bool settle) {
  return Lane::open(
      *runtime,
      {.operation = "test", .device = Device::cuda(device), .depth = depth, .settle = settle});
}

}  // namespace forebay::detail
