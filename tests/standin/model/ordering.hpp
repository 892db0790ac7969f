// Streams and events, as the driver and the runtime both offer them: the only sources of order.
#pragma once

#include "standin/model/call.hpp"

namespace standin {

// Handles 0 and 1 are the legacy stream and 2 the per-thread stream, of the current context.
Stream& stream_of(Call& call, CUstream handle);

CUstream create_stream(Call& call, unsigned flags);
void destroy_stream(Call& call, CUstream handle);
CUresult query_stream(Call& call, CUstream handle);
void synchronize_stream(Call& call, CUstream handle);
void synchronize_device(Call& call, int device);
void wait_for_event(Call& call, CUstream stream_handle, CUevent event_handle);

CUevent create_event(Call& call, unsigned flags);
void destroy_event(Call& call, CUevent handle);
void record_event(Call& call, CUevent event_handle, CUstream stream_handle);
CUresult query_event(Call& call, CUevent handle);
void synchronize_event(Call& call, CUevent handle);
float elapsed_milliseconds(Call& call, CUevent start, CUevent end);

}  // namespace standin
