#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/descriptor.hpp"

namespace forebay::detail {

// What a parent and a worker process say to each other. Arrays never travel this way.
struct Message {
  enum class Kind : std::uint32_t {
    // To the worker
    kBroadcast,  // text: for all later tasks. Earlier ones are no longer wanted
    kTask,       // ticket, then id and bound of each block that it may use; text: for this task
    kBlock,      // id, size, fresh?, then the ids of destroyed blocks; a file, if it is not mapped
    kRefusal,    // text: why there is no block
    // To the parent
    kNeed,      // bytes, bound
    kUnmapped,  // the id of a block that it could not map
    kDone,      // for the oldest task: a Report's numbers, then the batch's; text: the batch's spec
  };

  Kind kind;
  std::vector<std::uint64_t> words = {};
  std::string text = {};
  std::shared_ptr<const Descriptor> file = nullptr;
};

// One end of a Unix stream socket that carries messages of any size. One thread may send while
// another receives.
class Connection {
 public:
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int socket() const { return socket_.get(); }

  void post(const Message& message);  // only queues it
  [[nodiscard]] bool has_unsent() const { return !outbox_.empty(); }

  // These return false once the other end has gone. Without `block`, they do what they can at once.
  [[nodiscard]] bool flush(bool block);
  [[nodiscard]] bool receive(bool block);

  // Of those received whole. Throws if something else has written to the socket.
  [[nodiscard]] std::optional<Message> next();

  void hang_up() const;  // even if a forked child holds this end too

 private:
  struct Outgoing {
    std::string bytes;
    std::shared_ptr<const Descriptor> file;  // goes with the first of them
    std::size_t sent = 0;
  };

  Descriptor socket_;
  std::deque<Outgoing> outbox_;
  std::vector<char> inbox_;
  std::size_t read_ = 0;    // of inbox_, this much has been taken,
  std::size_t filled_ = 0;  // and this much received
  std::deque<Descriptor> files_;
};

}  // namespace forebay::detail
