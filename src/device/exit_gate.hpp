#pragma once

#include <chrono>

// Our threads outlast main(), but the driver takes itself apart in its exit handlers. It refuses
// calls that begin afterwards, and promises nothing to those under way. So exit closes this gate
// first, and waits for the threads inside.
namespace forebay::detail::exit_gate {

inline constexpr std::chrono::seconds kLongestWait{
    1};  // a GPU that is stuck must not stop the exit

// Call it once the driver has started, since exit handlers run in reverse order.
void close_at_exit();

// False once it is closed. After true, leave() must follow.
[[nodiscard]] bool enter() noexcept;
void leave() noexcept;

}  // namespace forebay::detail::exit_gate
