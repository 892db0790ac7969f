#include "forebay/prefetcher.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

#include "forebay/error.hpp"
#include "pipeline/lane.hpp"
#include "pipeline/stage.hpp"

namespace forebay {

struct Prefetcher::State {
  State(Source from, const PrefetchOptions& options)
      : source(std::move(from)),
        to_device(options.device.is_cuda()),
        lane(detail::Lane::open(detail::Runtime::get(),
                                {.operation = "Prefetcher",
                                 .device = options.device,
                                 .depth = std::max<std::size_t>(options.depth, 1),
                                 .settle = options.depth == 0})) {
    if (options.depth == 0) return;
    // Not start_thread: a process that the source starts would inherit its blocked signals.
    reader = std::thread([this] {
      pthread_setname_np(pthread_self(), "forebay-source");
      try {
        while (produce(lane->claim())) {
        }
      } catch (const Closed&) {  // NOLINT(bugprone-empty-catch): nobody wants more
      }
    });
  }

  ~State() {
    lane->close();
    if (reader.joinable()) reader.join();
  }

  // False at the end of the source.
  bool produce(detail::Ticket ticket) {
    try {
      auto views = [&] {
        const detail::Stopwatch::Interval making(lane->counters().source);
        return source();
      }();
      if (!views) {
        lane->finish(ticket);
        return false;
      }
      std::vector<detail::Input> inputs;
      inputs.reserve(views->size());
      for (ArrayView& view : *views) inputs.push_back({std::move(view), to_device});
      detail::stage(*lane, ticket, inputs);
    } catch (...) {
      lane->fail(ticket, std::current_exception());
    }
    return true;
  }

  Source source;
  bool to_device;
  std::shared_ptr<detail::Lane> lane;
  std::thread reader;
};

Prefetcher::Prefetcher(Source source, PrefetchOptions options) {
  if (!source) throw InvalidArgument("Prefetcher", "the source is an empty function.");
  state_ = std::make_unique<State>(std::move(source), options);
}

Prefetcher::Prefetcher(Prefetcher&&) noexcept = default;

Prefetcher& Prefetcher::operator=(Prefetcher&& other) noexcept {
  Prefetcher(std::move(other)).state_.swap(state_);
  return *this;
}

Prefetcher::~Prefetcher() {
  if (state_ && state_->lane->inherited()) std::ignore = state_.release();
}

std::optional<Batch> Prefetcher::next(NextOptions options) {
  detail::Lane& lane = *state_->lane;
  const detail::Wait wait(options.timeout);
  if (!state_->reader.joinable() && lane.can_claim()) {
    const detail::Stopwatch::Interval waiting(lane.counters().consumer_wait);
    state_->produce(lane.claim());
  }
  auto front = lane.front(wait);
  if (!front) return std::nullopt;
  Batch batch = detail::lend(lane.operation(), std::move(front->staged), options.stream);
  lane.pop(front->ticket);
  return batch;
}

void Prefetcher::close() {
  if (!state_->lane->inherited()) state_->lane->close();
}

Stats Prefetcher::stats() const { return state_->lane->stats(); }

}  // namespace forebay
