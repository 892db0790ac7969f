// Graph capture, as far as it concerns a bystander: what it forbids, and what ruins it. Captured
// work is discarded, since no graph can be launched.
#pragma once

#include "standin/model/call.hpp"

namespace standin {

void begin_capture(Call& call, Stream& stream, CUstreamCaptureMode mode);
CUgraph end_capture(Call& call, Stream& stream);
CUstreamCaptureStatus capture_status(Call& call, const Stream& stream);
void exchange_capture_mode(CUstreamCaptureMode& mode);

// Whether work for this stream goes into a graph instead of running. Throws if it can do neither.
bool is_captured(Call& call, const Stream& stream);

// Makes a stream wait for a recording where either is part of a capture. Returns false, having done
// nothing, where neither is.
bool wait_within_capture(Call& call, Stream& stream, const Recording& recording);

// Each throws, ruining the capture, if one forbids the call. Allocating, freeing, querying and
// synchronising are all "unsafe".
void check_unsafe_call(Call& call);
void check_host_can_await(Call& call, const Stream& stream);
void check_host_can_await(Call& call, const Recording& recording);

}  // namespace standin
