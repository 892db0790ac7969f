// Reading a mapped file that may shrink, which the kernel answers with SIGBUS.
#pragma once

namespace forebay::detail {

// Installs a handler for SIGBUS, also over one that a library has put in its place since the last
// call. It passes on every signal that try_reading does not expect.
void catch_bus_errors();

// Runs `read`, and says whether it finished. After catch_bus_errors(), a bus error ends it without
// unwinding, so it must neither own nor lock anything.
[[nodiscard]] bool try_reading(void (*read)(const void*), const void* context);

template <class Function>
[[nodiscard]] bool try_reading(const Function& read) {
  return try_reading([](const void* context) { (*static_cast<const Function*>(context))(); },
                     &read);
}

}  // namespace forebay::detail
