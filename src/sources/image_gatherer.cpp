#include "sources/image_gatherer.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <system_error>
#include <utility>

#include "core/system.hpp"
#include "forebay/error.hpp"

namespace forebay::detail {
namespace {

constexpr std::size_t kImageReaders = 16;  // storage needs as many reads in flight
constexpr std::size_t kFilesReadAhead = 2 * kImageReaders;
constexpr std::size_t kBytesReadAhead = std::size_t{16} << 20U;  // or a file for each decoder

// A read that waits adds to the coldness, and any other takes one off. A stray wait, as for a page
// fault, is not enough.
constexpr int kColdnessOfAWait = 16;
constexpr int kCold = 3 * kColdnessOfAWait;

long times_asleep() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// What is wrong with the image, if anything.
template <class Work>
std::optional<BadImage> try_on_image(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const BadImage& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return image_needs_memory();
  }
}

}  // namespace

struct ImageGatherer::OpenBatch {
  Ticket ticket = 0;
  KeyedSampler::Step step{};
  std::vector<std::int64_t> ids;
  Layout layout;
  std::size_t begun = 0;
  std::size_t ended = 0;
  std::map<std::size_t, BadImage> errors;  // by place
};

// One image of a batch.
struct ImageGatherer::Job {
  std::shared_ptr<OpenBatch> batch;
  std::size_t place = 0;
  std::uint64_t key = 0;
  std::byte* to = nullptr;
  ByteBuffer file;
  std::optional<BadImage> error;
  std::optional<Stopwatch::Interval> making;   // while it is a fallback decode that somebody has,
  std::optional<Stopwatch::Interval> waiting;  // and if that is the consumer
};

ImageGatherer::ImageGatherer(std::shared_ptr<Lane> lane, ImageSet images,
                             std::shared_ptr<const KeyedSampler> sampler, Options options)
    : lane_(std::move(lane)),
      images_(std::move(images)),
      sampler_(std::move(sampler)),
      options_(options),
      helpers_decoder_(images_.image_options) {
  if (options_.threads == 0) return;
  try {
    const Lock lock(mutex_);
    threads_.reserve(1 + options_.threads + kImageReaders);
    threads_.push_back(start_thread("forebay-images", [this] { open_batches(); }));
    while (threads_.size() <= options_.threads) {
      threads_.push_back(start_thread("forebay-decode", [this] { decode_images(); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ImageGatherer::stop() {
  lane_->close();
  const Lock joining(join_mutex_);
  Lock lock(mutex_);
  stopping_ = true;
  for (auto* changed : {&opener_wanted_, &decoder_wanted_, &reader_wanted_, &fallback_arrived_}) {
    changed->notify_all();
  }
  for (std::thread& thread : std::exchange(threads_, {})) {
    const Unlocked unlocked(lock);
    thread.join();
  }
  open_.clear();
  read_.clear();
  fallbacks_.clear();
  spare_files_.clear();
}

// A thread of its own waits for the lane, so that no image waits for that thread.
void ImageGatherer::open_batches() {
  try {
    for (;;) {
      open(lane_->claim());
      Lock lock(mutex_);
      opener_wanted_.wait(lock, [&] { return stopping_ || unbegun_ <= options_.threads; });
    }
  } catch (const Closed&) {  // NOLINT(bugprone-empty-catch): nobody wants more
  }
}

void ImageGatherer::decode_images() {
  const sched_param priority{};  // waking one of these never takes the trainer's core
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
  ImageDecoder decoder(images_.image_options);
  Lock lock(mutex_);
  for (;;) {
    decoder_wanted_.wait(lock, [&] { return stopping_ || !read_.empty() || can_begin(); });
    if (stopping_) return;
    const bool is_read = !read_.empty();
    JobPtr job = is_read ? std::move(read_.front()) : begin_job();
    if (is_read) read_.pop_front();
    if (wants_reading()) reader_wanted_.notify_one();
    bool waited = false;
    {
      const Unlocked unlocked(lock);
      if (!is_read) waited = read(*job);
      decode(std::move(job), decoder);
    }
    if (!is_read) record_read(waited);
  }
}

void ImageGatherer::read_images() {
  Lock lock(mutex_);
  for (;;) {
    reader_wanted_.wait(lock, [&] { return stopping_ || wants_reading(); });
    if (stopping_) return;
    JobPtr job = begin_job();
    ++reading_;
    if (wants_reading()) reader_wanted_.notify_one();
    bool waited = false;
    {
      const Unlocked unlocked(lock);
      waited = read(*job);
    }
    --reading_;
    record_read(waited);
    read_.push_back(std::move(job));
    decoder_wanted_.notify_one();
  }
}

// Files that wait for the owner take memory, so only a few do.
bool ImageGatherer::can_begin() const {
  return !open_.empty() && fallbacks_made_ - fallbacks_taken_ < 2 * options_.threads;
}

bool ImageGatherer::wants_reading() const {
  const std::size_t fitting = std::max(kBytesReadAhead / (file_bytes_ + 1), options_.threads);
  return coldness_ >= kCold && read_.size() + reading_ < std::min(kFilesReadAhead, fitting) &&
         can_begin();
}

void ImageGatherer::record_read(bool waited) {
  coldness_ = std::clamp(coldness_ + (waited ? kColdnessOfAWait : -1), 0, 2 * kCold);
  if (coldness_ < kCold || stopping_ || std::exchange(has_readers_, true)) return;
  try {
    for (std::size_t i = 0; i < kImageReaders; ++i) {
      threads_.push_back(start_thread("forebay-read", [this] { read_images(); }));
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the decoders read too
  }
}

ImageGatherer::JobPtr ImageGatherer::begin_job() {
  auto job = std::make_shared<Job>();
  job->batch = open_.front();
  OpenBatch& batch = *job->batch;
  job->place = batch.begun++;
  job->key = sampler_->key(batch.step, job->place);
  job->to = batch.layout.places[0] + job->place * images_.image_options.image_bytes();
  if (!spare_files_.empty()) {
    job->file = std::move(spare_files_.back());
    spare_files_.pop_back();
  }
  if (batch.begun == batch.ids.size()) open_.pop_front();
  if (--unbegun_ == options_.threads) opener_wanted_.notify_one();
  return job;
}

void ImageGatherer::open(Ticket ticket) {
  try {
    auto batch = std::make_shared<OpenBatch>();
    batch->ticket = ticket;
    batch->step = sampler_->step(ticket);
    sampler_->pick(batch->step, batch->ids);
    batch->layout = lay_out_for(batch->ids.size());
    const Lock lock(mutex_);
    if (stopping_) return;
    open_.push_back(batch);
    unbegun_ += batch->ids.size();
    for (std::size_t i = 0; i < std::min(batch->ids.size(), options_.threads); ++i) {
      decoder_wanted_.notify_one();
    }
  } catch (...) {
    lane_->fail(ticket, std::current_exception());
  }
}

Layout ImageGatherer::lay_out_for(std::size_t count) {
  const CropOptions& crop_options = images_.image_options.crop_options;
  std::array<Input, 2> inputs{
      Input{
          {nullptr, images_.image_options.dtype(), {0, 3, crop_options.height, crop_options.width}},
          options_.images_to_device},
      Input{{nullptr, images_.labels->dtype(), images_.labels->shape()},
            options_.labels_to_device}};
  for (Input& input : inputs) input.view.shape[0] = static_cast<std::int64_t>(count);
  LaneBlocks blocks(*lane_);
  return lay_out(blocks, inputs);
}

// Says whether it waited for storage.
bool ImageGatherer::read(Job& job) {
  const Stopwatch::Interval making(lane_->counters().source, trace::Kind::kRead);
  const long before = times_asleep();
  job.error = try_on_image([&] { images_.files.read(job.batch->ids[job.place], job.file); });
  return times_asleep() != before;
}

void ImageGatherer::decode(JobPtr job, ImageDecoder& decoder) {
  bool decoded = false;
  if (!job->error) {
    const Stopwatch::Interval making(lane_->counters().source, trace::Kind::kDecode);
    job->error =
        try_on_image([&] { decoded = decoder.from_file(job->file.bytes(), job->key, job->to); });
  }
  if (decoded || job->error) {
    end(*job);
    const Lock lock(mutex_);
    file_bytes_ = job->file.bytes().size();
    spare_files_.push_back(std::move(job->file));
    return;
  }
  const Lock lock(mutex_);
  if (stopping_) return;
  file_bytes_ = job->file.bytes().size();
  fallbacks_.emplace(fallbacks_made_++, std::move(job));
  fallback_arrived_.notify_one();
}

void ImageGatherer::end(Job& job) {
  const std::shared_ptr<OpenBatch> batch = std::move(job.batch);
  {
    const Lock lock(mutex_);
    if (job.error) batch->errors.emplace(job.place, *job.error);
    if (++batch->ended < batch->ids.size()) return;
  }
  try {
    deliver(*batch);
  } catch (...) {
    lane_->fail(batch->ticket, std::current_exception());
  }
}

void ImageGatherer::deliver(OpenBatch& batch) {
  const std::size_t image_bytes = images_.image_options.image_bytes();
  if (!batch.errors.empty()) {
    std::vector<Failure> failed;
    failed.reserve(batch.errors.size());
    for (const auto& [place, error] : batch.errors) failed.push_back({batch.ids[place], error});
    const std::size_t left = options_.skips ? batch.ids.size() - failed.size() : 0;
    if (const Lock lock(mutex_); !stopping_) failures_.emplace(batch.ticket, std::move(failed));
    if (left == 0) return lane_->commit(batch.ticket, std::make_shared<StagedBatch>());

    Layout shorter = lay_out_for(left);
    for (std::size_t place = 0, kept = 0; kept < left; ++place) {
      if (batch.errors.contains(place)) continue;
      std::memcpy(shorter.places[0] + kept * image_bytes,
                  batch.layout.places[0] + place * image_bytes, image_bytes);
      batch.ids[kept++] = batch.ids[place];
    }
    lane_->counters().copied_bytes += left * image_bytes;
    batch.ids.resize(left);
    batch.layout = std::move(shorter);
  }
  const std::size_t label_bytes = batch.ids.size() * images_.labels->row_bytes();
  if (label_bytes > 0) images_.labels->read(batch.ids, batch.layout.places[1], label_bytes);
  lane_->counters().copied_bytes += batch.ids.size() * image_bytes + label_bytes;
  lane_->commit(batch.ticket, std::move(batch.layout.staged));
}

std::vector<ImageGatherer::Failure> ImageGatherer::failures(Ticket ticket) {
  const Lock lock(mutex_);
  failures_.erase(failures_.begin(), failures_.lower_bound(ticket));
  const auto found = failures_.find(ticket);
  return found == failures_.end() ? std::vector<Failure>() : found->second;
}

bool ImageGatherer::help() {
  const Stopwatch::Interval waiting(lane_->counters().consumer_wait);
  const Lock helping(helper_mutex_);
  for (const auto until = Clock::now() + Wait::kCheckPeriod; Clock::now() < until;) {
    Lock lock(mutex_);
    if (!fallbacks_.empty()) break;
    const JobPtr job = open_.empty() ? nullptr : begin_job();
    lock.unlock();
    if (job) {
      std::ignore = read(*job);
      decode(job, helpers_decoder_);
      continue;
    }
    const auto ticket = lane_->has_front() ? std::nullopt : lane_->try_claim();
    if (!ticket) return false;
    open(*ticket);
  }
  return true;
}

ImageGatherer::FallbackDecode ImageGatherer::hand_out(std::uint64_t number) {
  const JobPtr& job = fallbacks_.at(number);
  job->making.emplace(lane_->counters().source, trace::Kind::kDecode);
  if (options_.threads == 0) job->waiting.emplace(lane_->counters().consumer_wait);
  return {number, job->key, {job, &job->file}};
}

std::optional<ImageGatherer::FallbackDecode> ImageGatherer::take_fallback() {
  Lock lock(mutex_);
  fallback_arrived_.wait(lock, [&] { return stopping_ || fallbacks_taken_ < fallbacks_made_; });
  if (stopping_) return std::nullopt;
  decoder_wanted_.notify_one();
  return hand_out(fallbacks_taken_++);
}

std::optional<ImageGatherer::FallbackDecode> ImageGatherer::open_fallback() {
  const Lock lock(mutex_);
  if (fallbacks_.empty()) return std::nullopt;
  return hand_out(fallbacks_.begin()->first);
}

ImageGatherer::JobPtr ImageGatherer::withdraw(std::uint64_t number) {
  const Lock lock(mutex_);
  auto found = fallbacks_.extract(number);
  return found ? std::move(found.mapped()) : nullptr;
}

void ImageGatherer::finish_fallback(std::uint64_t number, const DecodedImage& image) {
  const JobPtr job = withdraw(number);
  if (!job) return;
  job->error = try_on_image(
      [&] { ImageDecoder(images_.image_options).from_pixels(image, job->key, job->to); });
  end(*job);
}

void ImageGatherer::fail_fallback(std::uint64_t number, const BadImage& error) {
  const JobPtr job = withdraw(number);
  if (!job) return;
  job->error = error;
  end(*job);
}

}  // namespace forebay::detail
