// Making and releasing memory and contexts, with the checks that go with it.
#pragma once

#include "standin/model/call.hpp"

namespace standin {

Address allocate_device(Call& call, std::size_t bytes);
void* allocate_host(Call& call, std::size_t bytes);
void register_host(Call& call, void* base, std::size_t bytes, unsigned flags);

// Frees or unregisters. The runtime synchronises first. The driver promises no such thing, so work
// on the memory that the host has not seen complete is a violation, and will not touch it.
void release_memory(Call& call, Address base, Allocation::Kind kind);

// Throws unless the ordinal names a device.
int checked_device(const Call& call, int device);

// The last release destroys the context's memory, streams, events and modules.
void release_context(Call& call, int device);

}  // namespace standin
