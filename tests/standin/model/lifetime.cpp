#include "standin/model/lifetime.hpp"

#include "standin/model/capture.hpp"
#include "standin/model/ordering.hpp"

namespace standin {
namespace {

std::shared_ptr<Allocation> allocation_at(Call& call, Address base, Allocation::Kind kind) {
  const auto allocation = call.machine.memory.locate(base).allocation;
  if (!allocation && kind == Allocation::Kind::kHostRegistered) {
    call.refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, reinterpret_cast<void*>(base),
                " is not registered");
  }
  if (!allocation || allocation->base != base || allocation->kind != kind) {
    call.refuse(CUDA_ERROR_INVALID_VALUE, reinterpret_cast<void*>(base),
                " is not the start of memory that this call can release");
  }
  return allocation;
}

void release(Call& call, Allocation& allocation) {
  if (const auto access = allocation.history.unobserved()) {
    call.violation("releases ", allocation.name(), " before the host has seen ", access->call,
                   " on ", access->step.timeline->name, " complete");
  }
  call.machine.memory.release(allocation);
}

}  // namespace

Address allocate_device(Call& call, std::size_t bytes) {
  check_unsafe_call(call);
  return call.machine.memory.allocate_device(call.device(), bytes);
}

void* allocate_host(Call& call, std::size_t bytes) {
  check_unsafe_call(call);
  return reinterpret_cast<void*>(call.machine.memory.allocate_host(call.device(), bytes));
}

void register_host(Call& call, void* base, std::size_t bytes, unsigned flags) {
  check_unsafe_call(call);
  call.machine.memory.register_host(call.device(), reinterpret_cast<Address>(base), bytes,
                                    (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0);
}

void release_memory(Call& call, Address base, Allocation::Kind kind) {
  check_unsafe_call(call);
  if (call.api == Api::kRuntime) {
    const int owner = allocation_at(call, base, kind)->device;
    for (int device = 0; device < call.machine.config.devices; ++device) {
      if (device == owner || kind != Allocation::Kind::kDevice) synchronize_device(call, device);
    }
  } else if (call.machine.frees_wait) {  // which is no fence: the host has still seen nothing
    call.wait(call.machine.scheduler.device_horizon(allocation_at(call, base, kind)->device));
  }
  release(call, *allocation_at(call, base, kind));
}

int checked_device(const Call& call, int device) {
  require(device >= 0 && device < call.machine.config.devices, CUDA_ERROR_INVALID_DEVICE);
  return device;
}

void release_context(Call& call, int device) {
  Machine& machine = call.machine;
  Context& context = machine.contexts[checked_device(call, device)];
  if (context.retains == (context.retained_by_runtime ? 1 : 0)) {
    call.refuse(CUDA_ERROR_INVALID_CONTEXT, "device ", device, " has no retain left to release");
  }
  if (--context.retains > 0) return;
  for (const auto& allocation : machine.memory.owned_by(device)) release(call, *allocation);
  machine.scheduler.destroy_all_on(device);
  std::erase_if(machine.events, [&](const auto& entry) { return entry.second.device == device; });
  std::erase_if(machine.modules, [&](const auto& entry) { return entry.second.device == device; });
}

}  // namespace standin
