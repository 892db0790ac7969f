#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "forebay/array.hpp"
#include "forebay/batch.hpp"
#include "forebay/device.hpp"
#include "forebay/stats.hpp"

namespace forebay {

namespace detail {
class RowQueue;
class Filling;
}  // namespace detail

// One array of a sample.
struct Field {
  DType dtype = {};  // an opaque one accepts any dtype of its size
  Shape shape = {};
  std::string name = {};  // for error messages; by default, its position
  bool keep_on_host = false;
};

struct QueueOptions {
  Device device = Device::cpu();
  std::size_t batch_size = 0;  // how gets will be sized, so that puts land in place; 0: unknown
  std::vector<Field> example = {};  // if empty, the first put fixes the fields
  bool resident = false;            // keep all samples on the device, not just the next batches
};

struct GetOptions {
  Stream stream = nullptr;  // where the batch will be used; ignored on the CPU
  TimeLimit timeout = {};
  std::optional<std::size_t> at_least = {};  // return once this many are there
};

struct BatchesOptions {
  Stream stream = nullptr;
  bool drop_last = false;  // leave a short last batch in the queue
};

struct CloseOptions {
  bool cancel = false;                 // also fail the puts that are waiting, and open reservations
  std::exception_ptr error = nullptr;  // what gets throw once the queue has run out
};

// A first-in, first-out queue of samples, for any number of producer and consumer threads.
//
// Callers on each side are served in the order of their calls, and samples of one call stay
// together. A get that fails takes nothing. A put that fails keeps what it had stored, and says how
// much in Error::stored. A call that could only wait for its own thread's reservation throws.
class Queue {
 public:
  static constexpr std::int64_t kUnbounded = -1;

  // Room in the queue, to fill in place. Destroying it before commit() abandons it.
  class Reservation {
   public:
    Reservation(Reservation&&) noexcept;
    Reservation& operator=(Reservation&&) noexcept;
    ~Reservation();

    // A field's host memory, with any contents. Write to it only before commit().
    const Array& operator[](std::size_t field) const { return arrays_.at(field); }
    [[nodiscard]] std::size_t size() const { return arrays_.size(); }

    void commit();  // throws Closed if the queue was cancelled meanwhile

   private:
    friend class Queue;
    explicit Reservation(std::unique_ptr<detail::Filling> filling);

    std::unique_ptr<detail::Filling> filling_;
    std::vector<Array> arrays_;
  };

  // What batches() returns, for a range-based for loop.
  class Batches {
   public:
    class Iterator {
     public:
      using value_type = Batch;
      using difference_type = std::ptrdiff_t;

      explicit Iterator(Batches& range) : range_(&range) {}
      Batch& operator*() const;
      Iterator& operator++();
      void operator++(int) { ++*this; }
      bool operator==(std::default_sentinel_t /*end*/) const { return !range_->current_; }

     private:
      Batches* range_;
    };

    [[nodiscard]] Iterator begin() { return ++Iterator(*this); }
    [[nodiscard]] static std::default_sentinel_t end() { return {}; }

   private:
    friend class Queue;
    Batches(std::shared_ptr<detail::RowQueue> rows, std::size_t count, BatchesOptions options);

    std::shared_ptr<detail::RowQueue> rows_;
    std::size_t count_;
    BatchesOptions options_;
    std::optional<Batch> current_;
  };

  // `capacity` counts samples; a negative one is unbounded. Throws DeviceError if the device cannot
  // be had.
  explicit Queue(std::int64_t capacity, const QueueOptions& options = {});
  Queue(Queue&&) noexcept = default;
  Queue& operator=(Queue&&) noexcept;
  ~Queue();  // cancels

  // Each copies once, and throws InvalidArgument, Closed or Timeout. put_many splits the first
  // axis, which may exceed the capacity.
  void put(const std::vector<ArrayView>& sample, TimeLimit timeout = {});
  void put_many(const std::vector<ArrayView>& batch, TimeLimit timeout = {});
  [[nodiscard]] Reservation reserve(std::size_t count, TimeLimit timeout = {});

  // Each throws Timeout, or Closed once a closed queue has too few samples left. `count` may exceed
  // the capacity.
  [[nodiscard]] Batch get(NextOptions options = {});
  [[nodiscard]] Batch get_many(std::size_t count, GetOptions options = {});

  // Batches of `count`, by default the batch size, until the queue is closed and has run out.
  [[nodiscard]] Batches batches(std::optional<std::size_t> count = {}, BatchesOptions options = {});

  // Refuses new puts. What is stored stays readable. Never waits, and may be repeated.
  void close(const CloseOptions& options = {});

  [[nodiscard]] std::size_t size() const;  // samples stored, less those that a get has claimed
  [[nodiscard]] Stats stats() const;

 private:
  std::shared_ptr<detail::RowQueue> rows_;
};

}  // namespace forebay
