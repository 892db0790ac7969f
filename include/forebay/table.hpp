#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "forebay/array.hpp"
#include "forebay/batch.hpp"
#include "forebay/device.hpp"

namespace forebay {

// How rows reach a GPU. On the CPU there is only one way.
enum class GatherMethod {
  kAuto,
  kStaged,  // threads gather into pinned blocks, which are uploaded meanwhile
  kDirect,  // the table is pinned, and a kernel reads it across the bus
};

struct TableOptions {
  Device device = Device::cpu();
  GatherMethod method = GatherMethod::kAuto;
  std::size_t device_cache = 0;  // bytes of the GPU for the hot rows
  // Hottest first; by default the first rows. Read only while the table is being made.
  std::optional<std::span<const std::int64_t>> hot = std::nullopt;
};

// Totals for one table. Filling the cache is not counted.
struct TableStats {
  std::uint64_t batches = 0;      // gathers
  std::uint64_t rows = 0;         // that they asked for
  std::uint64_t bytes = 0;        // of those rows
  std::uint64_t hits = 0;         // rows that came from the device cache
  std::uint64_t bus_bytes = 0;    // sent to the GPU: the other rows, and any ids
  std::uint64_t cached_rows = 0;  // in the device cache
  double gather_s = 0;            // on the host: checking ids, and copying rows
  double upload_s = 0;            // by the GPU's clock: copies and kernels that have finished
};

// Read-only rows of a host array that is too big for the device. Any number of threads may gather.
class FeatureTable {
 public:
  // The array is not copied. It must outlive the table, and stay as it is. Fills the cache before
  // it returns. Throws OutOfRange for a hot id, OutOfMemory for the cache, or DeviceError.
  explicit FeatureTable(const ArrayView& array, const TableOptions& options = {});
  FeatureTable(FeatureTable&&) noexcept;
  FeatureTable& operator=(FeatureTable&&) noexcept;
  ~FeatureTable();  // batches outlive it

  // A batch of one array, with a row for each id, for use on `stream`. The ids are on the host.
  // Returns once the rows are on the device. Throws OutOfRange for an id that has no row.
  [[nodiscard]] Batch gather(std::span<const std::int64_t> ids, Stream stream = nullptr) const;
  [[nodiscard]] Batch gather(std::span<const std::int32_t> ids, Stream stream = nullptr) const;

  // Why the table stages, or has no cache, against its options. Empty if it follows them.
  [[nodiscard]] std::string fallback_reason() const;

  [[nodiscard]] TableStats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace forebay
