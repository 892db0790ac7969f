// A batch that goes to several GPUs, each of which gets some of every leaf's rows.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "pipeline/staged_batch.hpp"

namespace forebay::detail {

// Turns the staged batch's transfers into `count` shards that share its blocks. Rows are dealt as
// torch.tensor_split deals them; a small transfer is cheaper sent whole to every GPU.
void split(StagedBatch& staged, std::size_t count);

// Bytes [begin, begin + bytes) of one leaf of the joined parts, and where they are wanted.
struct Share {
  DeviceAddress to = 0;
  std::size_t begin = 0;
  std::size_t bytes = 0;
};

// As hand_over, for the device leaves of split staged batches, and the GPU that has shard number
// `shard`. Rows that went to another GPU, as a queue's do when a get is not a whole chunk, come
// from there.
void hand_over_shares(std::string_view operation, std::span<const Part> parts,
                      std::span<const Share> shares, std::size_t shard, Gpu& gpu, Stream stream);

}  // namespace forebay::detail
