// The public Queue, over the process's own runtime.
#include <algorithm>
#include <array>
#include <deque>
#include <stdexcept>

#include "queue_support.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kSmall = 24;

class Queueing : public OnStandin {
 protected:
  Queue make(std::int64_t capacity, std::size_t payload_bytes = kSmall, QueueOptions options = {}) {
    width = payload_bytes;
    options.example = Samples::fields(width);
    return Queue(capacity, options);
  }

  [[nodiscard]] Samples samples(std::uint64_t first, std::size_t count = 1) const {
    return {ids_from(first, count), width};
  }

  void expect(const Batch& batch, std::uint64_t first, std::size_t count) const {
    EXPECT_EQ(ids_in(batch), ids_from(first, count));
    EXPECT_TRUE(holds(batch[1], samples(first, count).payloads));
  }

  void expect_on(Stream stream, const Batch& batch, std::uint64_t first, std::size_t count) {
    EXPECT_EQ(ids_in(batch), ids_from(first, count));
    step(stream, batch[1].data, samples(first, count).payloads);
  }

  static bool a_put_waits(const Queue& queue) {
    return eventually([&] { return queue.stats().producer_wait_s > 0; });
  }

  static bool a_get_waits(const Queue& queue) {
    return eventually([&] { return queue.stats().consumer_wait_s > 0; });
  }

  std::size_t width = kSmall;
};

TEST_F(Queueing, SamplesLeaveInOrderWithTheirShapesAndAreCounted) {
  Queue queue = make(8);
  queue.put(samples(0).one());
  queue.put_many(samples(1, 4).all());
  EXPECT_EQ(queue.size(), 5U);
  const Batch one = queue.get();
  expect(one, 0, 1);
  EXPECT_EQ(one[1].shape, Shape{kSmall});
  const Batch many = queue.get_many(4);
  expect(many, 1, 4);
  EXPECT_EQ(many[1].shape, (Shape{4, kSmall}));
  EXPECT_EQ(many[0].dtype, dtype_of<std::uint64_t>());
  EXPECT_EQ(queue.size(), 0U);
  EXPECT_EQ(queue.stats().batches, 2U);
  EXPECT_EQ(queue.stats().bytes, 5 * (8 + kSmall));
}

TEST_F(Queueing, TheFirstGoodPutFixesTheFieldsAndMayBeStrided) {
  Queue queue(Queue::kUnbounded);
  EXPECT_THROW(std::ignore = queue.reserve(1), InvalidArgument);
  EXPECT_THROW(std::ignore = queue.get_many(0), InvalidArgument);
  const Numbers ids = ids_from(0, 5);
  EXPECT_THROW(queue.put({}), InvalidArgument);
  EXPECT_THROW(queue.put_many({{ids.data(), dtype_of<float>()}}), InvalidArgument);
  queue.put_many({{&ids.back(), dtype_of<std::uint64_t>(), {3}, {-16}}});
  EXPECT_THROW(queue.put({{ids.data(), dtype_of<float>()}}), InvalidArgument);
  EXPECT_EQ(ids_in(queue.get_many(3)), (Numbers{4, 2, 0}));
}

TEST_F(Queueing, APutThatDoesNotFitNamesTheFieldAndStoresNothing) {
  Queue queue = make(8);
  const Samples two = samples(0, 2);
  const auto refusal = [&](const std::function<void(std::vector<ArrayView>&)>& spoil) {
    auto views = two.all();
    spoil(views);
    return message_of<InvalidArgument>([&] { queue.put_many(views); });
  };
  EXPECT_TRUE(mentions(refusal([](auto& views) { views.pop_back(); }), "got 1 arrays"));
  EXPECT_TRUE(mentions(refusal([](auto& views) { views[0].dtype = dtype_of<double>(); }),
                       "\"id\" has dtype float64"));
  EXPECT_TRUE(mentions(refusal([](auto& views) { --views[1].shape[1]; }), "\"payload\" has shape"));
  EXPECT_TRUE(mentions(refusal([](auto& views) { --views[1].shape[0]; }), "the same number"));
  EXPECT_TRUE(mentions(refusal([](auto& views) { views[1].data = nullptr; }), "null"));
  EXPECT_EQ(queue.size(), 0U);
}

TEST_F(Queueing, ArgumentsThatCanNeverWorkAreRefused) {
  EXPECT_THROW(Queue(0), InvalidArgument);
  EXPECT_THROW(Queue(1, {.device = Device::cuda(99)}), DeviceError);
  EXPECT_THROW(Queue(1, {.example = {{.shape = {-1}}}}), InvalidArgument);
  Queue queue = make(4);
  EXPECT_THROW(std::ignore = queue.get_many(2, {.at_least = 3}), InvalidArgument);
  EXPECT_THROW(std::ignore = queue.batches(), InvalidArgument);
  EXPECT_THROW(std::ignore = queue.batches(0), InvalidArgument);
}

TEST_F(Queueing, EmptyCallsSucceedEvenAfterClose) {
  Queue queue = make(1);
  queue.close();
  queue.put_many(samples(0, 0).all());
  queue.reserve(0).commit();
  EXPECT_EQ(queue.get_many(0)[1].shape, (Shape{0, kSmall}));
}

TEST_F(Queueing, BulkCallsMayExceedTheCapacity) {
  Queue queue = make(2);
  const Background producer([&] { queue.put_many(samples(0, 11).all(), kTimeout); });
  expect(queue.get_many(7, {.timeout = kTimeout}), 0, 7);
  expect(queue.get_many(4, {.timeout = kTimeout}), 7, 4);
}

TEST_F(Queueing, ATimeoutTakesNothingAndSaysWhatItStored) {
  Queue queue = make(3);
  EXPECT_THROW(std::ignore = queue.get({.timeout = kAtOnce}), Timeout);
  EXPECT_EQ(stored_before<Timeout>([&] { queue.put_many(samples(0, 5).all(), kAtOnce); }), 3U);
  EXPECT_THROW(queue.put(samples(3).one(), kAtOnce), Timeout);
  EXPECT_THROW(std::ignore = queue.reserve(1, kAtOnce), Timeout);
  EXPECT_THROW(std::ignore = queue.get_many(SIZE_MAX, {.timeout = Seconds(0.001)}), Timeout);
  expect(queue.get_many(SIZE_MAX, {.at_least = 2}), 0, 3);
  expect(queue.get_many(2, {.at_least = 0}), 0, 0);
}

TEST_F(Queueing, ASmallGetDoesNotOvertakeAWaitingLargeOne) {
  Queue queue = make(8);
  const Background large([&] { expect(queue.get_many(3), 0, 3); });
  EXPECT_TRUE(a_get_waits(queue));
  queue.put_many(samples(0, 2).all());
  EXPECT_EQ(queue.size(), 0U);
  EXPECT_THROW(std::ignore = queue.get({.timeout = kAtOnce}), Timeout);
  queue.put(samples(2).one());
}

TEST_F(Queueing, AReservationKeepsItsPlaceAndAnAbandonedOneLeavesNoTrace) {
  Queue queue = make(5);
  auto first = queue.reserve(2);
  ASSERT_EQ(first.size(), 2U);
  EXPECT_EQ(first[1].shape, (Shape{2, kSmall}));
  auto second = queue.reserve(1);
  second = queue.reserve(1);
  samples(2).write_to(second);
  second.commit();
  samples(0, 2).write_to(first);
  first.commit();
  queue.put_many(samples(3, 2).all(), kAtOnce);
  expect(queue.get_many(5, {.timeout = kAtOnce}), 0, 5);
}

TEST_F(Queueing, ACallThatCouldOnlyWaitForItsOwnReservationThrows) {
  Queue queue = make(2);
  const auto reservation = queue.reserve(2);
  EXPECT_TRUE(mentions(message_of<Error>([&] { std::ignore = queue.get({.timeout = kTimeout}); }),
                       "own reservation"));
  EXPECT_TRUE(mentions(message_of<Error>([&] { queue.put(samples(0).one(), kTimeout); }),
                       "own reservation"));
}

TEST_F(Queueing, APlainCloseLetsWaitingPutsFinishAndKeepsAShortRest) {
  Queue queue = make(2);
  Background producer([&] { queue.put_many(samples(0, 5).all()); });
  EXPECT_TRUE(a_put_waits(queue));
  queue.close();
  queue.close();
  EXPECT_THROW(queue.put(samples(9).one()), Closed);
  EXPECT_THROW(std::ignore = queue.reserve(1), Closed);
  EXPECT_THROW(std::ignore = queue.get_many(6), Closed);
  producer.join();
  expect(queue.get_many(5), 0, 5);
  EXPECT_THROW(std::ignore = queue.get(), Closed);
}

TEST_F(Queueing, ACancelFailsPutsAndReservationsAndKeepsWhatWasStored) {
  Queue queue = make(3);
  auto reservation = queue.reserve(1);
  Background producer(
      [&] { EXPECT_EQ(stored_before<Closed>([&] { queue.put_many(samples(0, 5).all()); }), 2U); });
  EXPECT_TRUE(a_put_waits(queue));
  queue.close({.cancel = true});
  producer.join();
  EXPECT_THROW(reservation.commit(), Closed);
  expect(queue.get_many(2), 0, 2);
}

TEST_F(Queueing, AClosingErrorComesAfterTheLastSample) {
  Queue queue = make(4);
  queue.put(samples(0).one());
  queue.close({.error = std::make_exception_ptr(std::domain_error("bad file"))});
  expect(queue.get(), 0, 1);
  EXPECT_THROW(std::ignore = queue.get(), std::domain_error);
  EXPECT_THROW(std::ignore = queue.batches(2).begin(), std::domain_error);
}

TEST_F(Queueing, BatchesEndWithTheRestOrLeaveIt) {
  for (const bool drop_last : {false, true}) {
    Queue queue = make(8, kSmall, {.batch_size = 3});
    queue.put_many(samples(0, 7).all());
    queue.close();
    std::size_t seen = 0;
    for (const Batch& batch : queue.batches({}, {.drop_last = drop_last})) {
      expect(batch, seen, seen < 6 ? 3 : 1);
      seen += ids_in(batch).size();
    }
    EXPECT_EQ(seen, drop_last ? 6U : 7U);
    EXPECT_EQ(queue.size(), 7 - seen);
  }
}

TEST_F(Queueing, SeveralLoopsShareTheBatchesAndLoseNone) {
  Queue queue = make(4);
  std::array<Numbers, 4> seen;
  std::deque<Background> loops;
  for (Numbers& own : seen) {
    loops.emplace_back([&] {
      for (const Batch& batch : queue.batches(3)) {
        for (const std::uint64_t id : ids_in(batch)) own.push_back(id);
      }
    });
  }
  queue.put_many(samples(0, 200).all());
  queue.close();
  Numbers all;
  for (Background& loop : loops) loop.join();
  for (const Numbers& own : seen) all.insert(all.end(), own.begin(), own.end());
  std::ranges::sort(all);
  EXPECT_EQ(all, ids_from(0, 200));
}

TEST_F(Queueing, DestroyingOrReplacingAQueueWakesItsCallers) {
  auto empty = std::make_unique<Queue>(make(1));
  const Background consumer([&queue = *empty] { EXPECT_THROW(std::ignore = queue.get(), Closed); });
  EXPECT_TRUE(a_get_waits(*empty));
  std::ignore = empty->size();  // its lock orders the call's start before the destruction
  empty.reset();

  Queue full = make(1);
  const Background producer([&] { EXPECT_THROW(full.put_many(samples(0, 2).all()), Closed); });
  EXPECT_TRUE(a_put_waits(full));
  EXPECT_EQ(full.size(), 1U);
  full = Queue(1);
}

TEST_F(Queueing, BatchesLoopsAndReservationsOutliveTheQueue) {
  auto queue = std::make_unique<Queue>(make(4, kBig));
  queue->put_many(samples(0, 2).all());
  const Batch kept = queue->get();
  auto loop = queue->batches(2);
  auto reservation = queue->reserve(1);
  queue.reset();
  samples(7).write_to(reservation);
  EXPECT_THROW(reservation.commit(), Closed);
  expect(*loop.begin(), 1, 1);
  expect(kept, 0, 1);
}

TEST_F(Queueing, AGetOfAWholeBlockCopiesNothing) {
  Queue queue = make(4, kBig, {.batch_size = 4});
  auto reservation = queue.reserve(1);
  samples(0).write_to(reservation);
  reservation.commit();
  queue.put_many(samples(1, 3).all());
  const Batch batch = queue.get_many(4);
  EXPECT_EQ(batch[1].data, reservation[1].data);
  expect(batch, 0, 4);
}

class QueueingToAGpu : public Queueing, public testing::WithParamInterface<bool> {
 protected:
  Queue make_on_gpu(std::size_t batch_size) {
    return make(32, kBig / 2,
                {.device = Device::cuda(0), .batch_size = batch_size, .resident = GetParam()});
  }
};

TEST_P(QueueingToAGpu, BatchesAreJoinedFromSeveralPartsOnTheConsumersStream) {
  Stream stream = new_stream();
  Queue queue = make_on_gpu(2);
  for (std::size_t first = 0; first < 60; first += 15) {
    queue.put_many(samples(first, 15).all(), kTimeout);
    expect_on(stream, queue.get({stream, kTimeout}), first, 1);
    expect_on(stream, queue.get_many(7, {stream, kTimeout}), first + 1, 7);
    expect_on(stream, queue.get_many(7, {stream, kTimeout}), first + 8, 7);
  }
  EXPECT_GT(standin_count("d2d_bytes"), 0U);
  EXPECT_EQ(standin_count("h2d_bytes"), 60 * width) << "the ids are kept on the host";
}

TEST_P(QueueingToAGpu, KeptBatchesBlockNothingAndAreNeverReused) {
  Stream stream = new_stream();
  std::vector<Batch> kept;
  {
    Queue queue = make_on_gpu(2);
    for (std::size_t i = 0; i < 20; ++i) {
      queue.put_many(samples(2 * i, 2).all(), kTimeout);
      Batch batch = queue.get_many(2, {stream, kTimeout});
      expect_on(stream, batch, 2 * i, 2);
      if (i % 2 == 0) kept.push_back(std::move(batch));
    }
  }
  EXPECT_EQ(standin_count("d2d_bytes"), 0U);
  for (std::size_t i = 0; i < kept.size(); ++i) expect_on(stream, kept[i], 4 * i, 2);
}

TEST_P(QueueingToAGpu, AGetOnACapturingStreamTakesNothing) {
  auto* stream = static_cast<CUstream>(new_stream());
  Queue queue = make_on_gpu(2);
  queue.put_many(samples(0, 4).all());
  queue.close();
  ASSERT_EQ(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  EXPECT_TRUE(
      mentions(message_of<Error>([&] { std::ignore = queue.get_many(3, {stream}); }), "capturing"));
  CUgraph graph = nullptr;
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
  expect_on(stream, *queue.batches(4, {stream}).begin(), 0, 4);
}

INSTANTIATE_TEST_SUITE_P(Both, QueueingToAGpu, testing::Bool(),
                         [](const auto& test) { return test.param ? "Resident" : "Streaming"; });

}  // namespace
}  // namespace forebay::detail
