// Messages between a parent and a worker.
#include "workers/connection.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "memory/pages.hpp"
#include "support.hpp"

namespace forebay::detail {
namespace {

using Kind = Message::Kind;

class Connections : public testing::Test {
 protected:
  // Turns the handle on both ends, on one thread, until a message has come.
  Message pass_one() {
    for (int turn = 0; turn < 100'000; ++turn) {
      if (auto message = far.next()) return std::move(*message);
      if (!near.flush(false) || !far.receive(false)) break;
    }
    throw std::runtime_error("no message came");
  }

  std::pair<Descriptor, Descriptor> ends = socket_pair();
  Connection near{std::move(ends.first)};
  Connection far{std::move(ends.second)};
};

// Its file, if it has one, is as many pages long as its seed.
Message random_message(std::uint64_t seed, bool with_file) {
  std::mt19937_64 random(seed);
  Message message{static_cast<Kind>(seed % 7), std::vector<std::uint64_t>(random() % 9)};
  for (auto& word : message.words) word = random();
  const Bytes text = noise(seed, random() % (seed % 16 == 0 ? 300'000 : 50));
  for (const std::byte each : text) message.text += static_cast<char>(each);
  if (with_file) message.file = std::make_shared<Descriptor>(create_shared_pages(seed * 4096));
  return message;
}

void expect_message(const Message& message, std::uint64_t seed, bool with_file) {
  const Message expected = random_message(seed, false);
  EXPECT_TRUE(message.kind == expected.kind && message.words == expected.words &&
              message.text == expected.text)
      << seed;
  ASSERT_EQ(message.file != nullptr, with_file) << seed;
  if (!with_file) return;
  EXPECT_EQ(lseek(message.file->get(), 0, SEEK_END), seed * 4096);
  EXPECT_EQ(fcntl(message.file->get(), F_GETFD), FD_CLOEXEC);
}

TEST_F(Connections, MessagesKeepTheirOrderAndTheirFilesThroughPartialWrites) {
  const int smallest = 1;
  setsockopt(near.socket(), SOL_SOCKET, SO_SNDBUF, &smallest, sizeof smallest);
  const std::size_t before = open_descriptors();
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable
  for (std::uint64_t posted = 0, taken = 0; taken < 300;) {
    if (posted < 300 && (posted == taken || random() % 2 == 0)) {
      near.post(random_message(posted, posted % 3 == 0));
      ++posted;
      ASSERT_TRUE(near.flush(false));
    } else {
      expect_message(pass_one(), taken, taken % 3 == 0);
      ++taken;
    }
  }
  EXPECT_FALSE(near.has_unsent());
  EXPECT_EQ(open_descriptors(), before);
}

TEST_F(Connections, AHugeMessageArrivesWhole) {
  Message huge{Kind::kDone, std::vector<std::uint64_t>(kMiB, 7), std::string(24 * kMiB, 'x')};
  huge.text.back() = 'y';
  near.post(huge);
  ASSERT_TRUE(near.flush(false));
  EXPECT_TRUE(near.has_unsent());
  const std::jthread sender([&] { EXPECT_TRUE(near.flush(true)); });
  std::optional<Message> message;
  while (!message && far.receive(true)) message = far.next();
  EXPECT_TRUE(message && message->words == huge.words && message->text == huge.text);
}

TEST_F(Connections, OneThreadMaySendWhileAnotherReceives) {
  const auto send = [](Connection& connection) {
    for (std::uint64_t seed = 0; seed < 100; ++seed) {
      connection.post(random_message(seed, seed % 5 == 0));
      ASSERT_TRUE(connection.flush(true));
    }
  };
  const auto receive = [](Connection& connection) {
    for (std::uint64_t seed = 0; seed < 100 && connection.receive(true);) {
      for (; const auto message = connection.next(); ++seed)
        expect_message(*message, seed, seed % 5 == 0);
    }
  };
  const std::jthread threads[] = {std::jthread(send, std::ref(near)),
                                  std::jthread(send, std::ref(far)),
                                  std::jthread(receive, std::ref(near))};
  receive(far);
}

TEST_F(Connections, WhatIsSentIsFreedThoughTheReaderNeverCatchesUp) {
  const auto allocated = [] {
    const auto usage = mallinfo2();
    return usage.uordblks + usage.hblkhd;
  };
  const Message message{Kind::kTask, {}, std::string(kMiB / 2, 'x')};
  const std::size_t before = allocated();
  for (int i = 0; i < 100; ++i) {
    near.post(message);
    if (i >= 3) pass_one();
  }
  EXPECT_LT(allocated(), before + 16 * kMiB);
}

TEST_F(Connections, AFileThatTheReceiverHasNoRoomForIsNotTakenForAnother) {
  near.post(random_message(1, true));
  ASSERT_TRUE(near.flush(false));
  {
    const LoweredLimit limit(RLIMIT_NOFILE, 0);
    ASSERT_TRUE(far.receive(false));
  }
  near.post(random_message(2, true));
  ASSERT_TRUE(near.flush(false) && far.receive(false));
  EXPECT_FALSE(*pass_one().file);
  expect_message(pass_one(), 2, true);
}

TEST_F(Connections, AHangUpComesAfterWhatWasSentThoughAChildHoldsTheSocket) {
  const Descriptor inherited(dup(near.socket()));
  near.post(random_message(1, false));
  ASSERT_TRUE(near.flush(false));
  near.hang_up();
  expect_message(pass_one(), 1, false);
  EXPECT_FALSE(far.receive(true));
  far.post({Kind::kDone});
  EXPECT_FALSE(far.flush(true));  // and no SIGPIPE
}

TEST_F(Connections, StrayBytesAreAnErrorAndNotAWait) {
  const std::string_view text = "a line that was meant for a log file\n";
  ASSERT_EQ(write(near.socket(), text.data(), text.size()), text.size());
  ASSERT_TRUE(far.receive(true));
  EXPECT_THROW(std::ignore = far.next(), std::runtime_error);
}

}  // namespace
}  // namespace forebay::detail
