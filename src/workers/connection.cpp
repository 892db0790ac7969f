#include "workers/connection.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace forebay::detail {
namespace {

constexpr std::size_t kMinRead = std::size_t{16} << 10U;

struct Header {
  Message::Kind kind;
  std::uint32_t has_file;
  std::uint64_t words;
  std::uint64_t text;

  [[nodiscard]] std::size_t total() const { return sizeof(Header) + 8 * words + text; }

  // Stray bytes would pass for the start of a message so long that it is awaited for ever.
  [[nodiscard]] bool is_valid() const {
    return kind <= Message::Kind::kDone && has_file <= 1 && (words | text) >> 48U == 0;
  }
};

// A msghdr for some bytes and one descriptor.
struct Envelope {
  Envelope(char* data, std::size_t size) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Envelope(const Envelope&) = delete;

  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

void Connection::post(const Message& message) {
  // One that is partly sent takes no more, or behind a slow reader it might never be freed.
  if (outbox_.empty() || message.file || outbox_.back().sent > 0) {
    outbox_.push_back({{}, message.file});
  }
  const Header header{message.kind, message.file ? 1U : 0U, message.words.size(),
                      message.text.size()};
  std::string& bytes = outbox_.back().bytes;
  bytes.reserve(bytes.size() + header.total());
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header);
  bytes.append(reinterpret_cast<const char*>(message.words.data()), 8 * message.words.size());
  bytes.append(message.text);
}

bool Connection::flush(bool block) {
  while (!outbox_.empty()) {
    Outgoing& first = outbox_.front();
    Envelope envelope(first.bytes.data() + first.sent, first.bytes.size() - first.sent);
    if (first.file) {
      cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      const int number = first.file->get();
      std::memcpy(CMSG_DATA(rights), &number, sizeof number);
    } else {
      envelope.header.msg_controllen = 0;
    }
    const ssize_t sent =
        sendmsg(socket(), &envelope.header, block ? MSG_NOSIGNAL : MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return errno == EAGAIN;
    first.file.reset();
    first.sent += static_cast<std::size_t>(sent);
    if (first.sent == first.bytes.size()) outbox_.pop_front();
  }
  return true;
}

bool Connection::receive(bool block) {
  if (read_ > 0) {
    std::memmove(inbox_.data(), inbox_.data() + read_, filled_ - read_);
    filled_ -= std::exchange(read_, 0);
  }
  if (inbox_.size() < filled_ + kMinRead) inbox_.resize(2 * filled_ + kMinRead);

  Envelope envelope(inbox_.data() + filled_, inbox_.size() - filled_);
  const ssize_t got = recvmsg(socket(), &envelope.header,
                              block ? MSG_CMSG_CLOEXEC : MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (got <= 0) return got < 0 && (errno == EINTR || errno == EAGAIN);
  filled_ += static_cast<std::size_t>(got);
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    files_.emplace_back(number);
  } else if ((static_cast<unsigned>(envelope.header.msg_flags) & MSG_CTRUNC) != 0) {
    files_.emplace_back();  // this process has too many open
  }
  return true;
}

std::optional<Message> Connection::next() {
  Header header{};
  if (filled_ - read_ < sizeof header) return std::nullopt;
  const char* at = inbox_.data() + read_;
  std::memcpy(&header, at, sizeof header);
  if (!header.is_valid()) throw std::runtime_error("stray bytes on a worker's socket");
  if (filled_ - read_ < header.total()) return std::nullopt;
  read_ += header.total();

  Message message{header.kind, std::vector<std::uint64_t>(header.words)};
  at += sizeof header;
  std::copy_n(at, 8 * header.words, reinterpret_cast<char*>(message.words.data()));
  message.text.assign(at + 8 * header.words, header.text);
  if (header.has_file != 0 && !files_.empty()) {
    message.file = std::make_shared<Descriptor>(std::move(files_.front()));
    files_.pop_front();
  }
  return message;
}

void Connection::hang_up() const { shutdown(socket(), SHUT_RDWR); }

}  // namespace forebay::detail
