#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "ops/image/decoder.hpp"
#include "ops/image/image_files.hpp"
#include "ops/rows.hpp"
#include "pipeline/lane.hpp"
#include "pipeline/stage.hpp"
#include "sources/keyed_sampler.hpp"

namespace forebay::detail {

struct ImageSet {
  ImageFiles files;
  std::shared_ptr<const Rows> labels;
  ImageOptions image_options;
};

// Fills a lane with batches of images and their labels. Its threads take one image at a time, from
// the oldest batch first, and write it at its place. While reads wait for storage, further threads
// do only the reading.
//
// A file that it cannot decode becomes an *fallback decode* for its owner, whose threads have other
// decoders. Callable from any thread.
class ImageGatherer {
 public:
  struct Options {
    std::size_t threads = 0;  // with none, the consumer must help()
    bool skips = false;
    bool images_to_device = false;
    bool labels_to_device = false;
  };

  struct Failure {
    std::int64_t index;
    BadImage error;
  };

  struct FallbackDecode {
    std::uint64_t number;
    std::uint64_t key;
    std::shared_ptr<const ByteBuffer> file;  // must not outlive the gatherer
  };

  ImageGatherer(std::shared_ptr<Lane> lane, ImageSet images,
                std::shared_ptr<const KeyedSampler> sampler, Options options);
  ImageGatherer(const ImageGatherer&) = delete;
  ~ImageGatherer() { stop(); }

  // With threads: waits for a fallback decode that nobody has. Nothing once it is stopped.
  [[nodiscard]] std::optional<FallbackDecode> take_fallback();

  // Without: works on the front batch until a fallback decode comes up, or for kCheckPeriod. False
  // when nothing is left to do. The fallback decode stays there until it is ended, so an interrupt
  // loses nothing.
  [[nodiscard]] bool help();
  [[nodiscard]] std::optional<FallbackDecode> open_fallback();

  // Either ends a fallback decode. Once it is stopped, they do nothing.
  void finish_fallback(std::uint64_t number, const DecodedImage& image);
  void fail_fallback(std::uint64_t number, const BadImage& error);

  // What the batch of this ticket lacks, in its order. Forgets those of earlier tickets. If that is
  // every image, or any without `skips`, the batch has no leaves.
  [[nodiscard]] std::vector<Failure> failures(Ticket ticket);

  void stop();  // closes the lane, and returns once no thread of its own reads the images

 private:
  struct OpenBatch;
  struct Job;
  using JobPtr = std::shared_ptr<Job>;

  // The threads
  void open_batches();
  void decode_images();
  void read_images();

  // These are called with the lock held.
  [[nodiscard]] bool can_begin() const;
  [[nodiscard]] bool wants_reading() const;
  [[nodiscard]] JobPtr begin_job();
  [[nodiscard]] FallbackDecode hand_out(std::uint64_t number);
  void record_read(bool waited);

  void open(Ticket ticket);
  [[nodiscard]] bool read(Job& job);
  void decode(JobPtr job, ImageDecoder& decoder);
  [[nodiscard]] JobPtr withdraw(std::uint64_t number);
  void end(Job& job);
  void deliver(OpenBatch& batch);
  [[nodiscard]] Layout lay_out_for(std::size_t count);

  const std::shared_ptr<Lane> lane_;
  const ImageSet images_;
  const std::shared_ptr<const KeyedSampler> sampler_;
  const Options options_;
  std::mutex helper_mutex_;  // taken before the other
  ImageDecoder helpers_decoder_;

  std::mutex mutex_;
  std::condition_variable opener_wanted_;
  std::condition_variable decoder_wanted_;
  std::condition_variable reader_wanted_;
  std::condition_variable fallback_arrived_;
  std::deque<std::shared_ptr<OpenBatch>> open_;  // those with images that nobody has begun
  std::size_t unbegun_ = 0;
  std::deque<JobPtr> read_;     // by the readers, for the decoders
  std::size_t reading_ = 0;     // readers at work
  int coldness_ = 0;            // how much reads have waited of late
  std::size_t file_bytes_ = 0;  // of the last one
  bool has_readers_ = false;
  std::map<std::uint64_t, JobPtr> fallbacks_;
  std::uint64_t fallbacks_made_ = 0;
  std::uint64_t fallbacks_taken_ = 0;
  std::vector<ByteBuffer> spare_files_;
  std::map<Ticket, std::vector<Failure>> failures_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
  std::mutex join_mutex_;
};

}  // namespace forebay::detail
