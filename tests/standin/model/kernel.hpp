// Runs Forebay's gather kernel, compiled for the host from the source of its PTX.
#pragma once

#include "device/gather.hpp"
#include "standin/model/call.hpp"

namespace standin {

// Races are checked now, over the whole of each range that the job names. Bounds and alignment are
// checked for each load and store when the kernel runs, and a bad one is a sticky fault.
void enqueue_gather(Call& call, Stream& stream, const forebay::detail::DeviceGather& job,
                    std::size_t blocks, std::size_t block_threads);

}  // namespace standin
