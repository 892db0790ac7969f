#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <deque>
#include <future>
#include <memory>
#include <utility>

#include "gil.hpp"

namespace forebay::python {

// Keeps Python arrays alive while native threads, which cannot hold references, read them. Every
// call needs the GIL.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() {
    for (Loan& loan : loans_) loan.arrays.release();  // better leaked than freed under a copy
  }

  // The arrays stay until the token is gone. Any thread may drop it.
  std::shared_ptr<const void> hold(nanobind::object arrays) {
    auto* promise = new std::promise<void>;
    std::shared_ptr<const void> token(promise, [](std::promise<void>* spent) {
      spent->set_value();
      delete spent;
    });
    loans_.push_back({promise->get_future(), std::move(arrays)});
    return token;
  }

  void drop_returned() {
    constexpr std::chrono::seconds kNow{0};
    while (!loans_.empty() && loans_.front().returned.wait_for(kNow) == std::future_status::ready) {
      const nanobind::object arrays = std::move(loans_.front().arrays);  // may run Python code
      loans_.pop_front();
    }
  }

  void await_all(std::chrono::seconds patience) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    for (const Loan& loan : std::deque(loans_)) {
      const WithoutGil released;
      loan.returned.wait_until(deadline);
    }
    drop_returned();
  }

 private:
  struct Loan {
    std::shared_future<void> returned;
    nanobind::object arrays;
  };

  std::deque<Loan> loans_;
};

}  // namespace forebay::python
