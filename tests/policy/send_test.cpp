// Sends between the ranks of one machine, which go through a queue in shared memory.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/posix/mapping.hpp"
#include "ddp/device/cpu/streaming.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/transport/shared_queue.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using ddp::detail::SharedQueue;
using test::check_all_throw;
using test::check_mentions;

/// Returns bytes whose period divides no piece's size.
std::vector<std::uint8_t> pattern(std::size_t seed, std::size_t size) {
  std::vector<std::uint8_t> bytes(std::min<std::size_t>(size, 251));
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(seed++ % 251);
  std::size_t done = bytes.size();
  for (bytes.resize(size); done < size; done *= 2)
    std::copy_n(bytes.data(), std::min(done, size - done), &bytes[done]);
  return bytes;
}

/// Both arrays start at odd addresses. Throws if the message is wrong, or has touched a neighbour.
void pass(ddp::Host& host, const ddp::World& world, int from, int to, std::size_t size) {
  std::vector<std::uint8_t> message = pattern(size, size + 4);
  if (world.rank() == from) host.send(std::span{message}.subspan(3, size), to);
  if (world.rank() != to) return;
  std::vector<std::uint8_t> arrived(size + 2);
  host.receive(std::span{arrived}.subspan(1, size), from);
  message[2] = message.back() = 0;
  if (!std::equal(arrived.begin(), arrived.end(), &message[2]))
    throw ddp::Error{"a wrong message of " + std::to_string(size) + " bytes"};
}

/// After this, rank 0 sends to rank 1 through the queue.
void open_queue(ddp::Host& host, ddp::World& world) {
  pass(host, world, 0, 1, 1);
  world.barrier();
}

int count_shared_mappings() {
  std::ifstream maps{"/proc/self/maps"};
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:ddp") != std::string::npos ? 1 : 0;
  return count;
}

TEST_CASE("messages of every boundary size go round three ranks") {
  constexpr std::size_t least = SharedQueue::min_piece_bytes;
  constexpr std::size_t most = SharedQueue::max_piece_bytes;
  test::on_threads(3, [&](ddp::World& world) {
    ddp::Host host{world};
    for (const std::size_t boundary : {std::size_t{1}, std::size_t{16}, std::size_t{1024}, least,
                                       least + 16, 4 * least, 4 * most, 9 * most}) {
      for (const std::size_t size : {boundary - 1, boundary, boundary + 1}) {
        for (const int from : {0, 1, 2}) pass(host, world, from, (from + 1) % 3, size);
      }
    }
  });
}

TEST_CASE("a message that is larger than the cache arrives whole") {
  test::on_threads(2, [](ddp::World& world) {
    ddp::Host host{world};
    pass(host, world, 0, 1, ddp::detail::cached_bytes + 77);
  });
}

TEST_CASE("sends that overflow the queue wait for nobody, and keep their order") {
  test::on_threads(2, [](ddp::World& world) {
    ddp::Host host{world};
    const auto send_before_receiving = [&](std::size_t messages, std::size_t least_bytes) {
      if (world.rank() == 1) world.barrier();
      for (std::size_t i = 0; i < messages; ++i) pass(host, world, 0, 1, least_bytes + i % 40);
      if (world.rank() == 0) world.barrier();
      world.barrier();
    };
    send_before_receiving(20, 0);
    for (std::size_t messages = 1; messages < SharedQueue::capacity + 3; ++messages)
      send_before_receiving(messages, 0);
    send_before_receiving(1000, 0);
    send_before_receiving(1, SharedQueue::capacity * SharedQueue::max_piece_bytes);
    send_before_receiving(3, 0);
  });
}

TEST_CASE("messages outlive their sender's communicator, and one more receive is an error") {
  for (const bool has_queue : {false, true}) {
    const auto body = [&](ddp::World& world) {
      std::optional<ddp::Host> host{std::in_place, world};
      if (has_queue) open_queue(*host, world);
      if (world.rank() == 0) {
        pass(*host, world, 0, 1, 100);
        host.reset();
      }
      world.barrier();
      if (world.rank() == 1) {
        pass(*host, world, 0, 1, 100);
        std::cerr << "the last message has arrived\n";
        pass(*host, world, 0, 1, 100);
      }
      world.barrier();
      return 0;
    };
    const test::JobResult job =
        test::on_processes({.ranks = 2, .timeout = std::chrono::seconds{1}}, body);
    check_mentions(job.errors,
                   {"the last message has arrived", "rank 1 lost its connection to rank 0"});
  }
}

TEST_CASE("a queue's address is not valid once its path leads to another file") {
  using ddp::detail::MemoryFile;
  ddp::detail::QueueAddress address;
  CHECK(!address.is_valid());
  std::optional<MemoryFile> file = MemoryFile::create(1);
  file->path().copy(address.path.data(), address.path.size() - 1);
  address.device_and_inode = address.look_up();
  CHECK(address.is_valid());
  file.reset();
  const MemoryFile other = MemoryFile::create(1);
  REQUIRE(other.path() == address.path.data());
  CHECK(!address.is_valid());
}

TEST_CASE("in the queue, another size or type is an error") {
  const auto receiving = [](auto array) {
    return [=](ddp::World& world) {
      ddp::Host host{world};
      open_queue(host, world);
      auto own = array;
      if (world.rank() == 0) host.send(std::vector<float>(100'000), 1);
      world.barrier();
      if (world.rank() == 1) host.receive(own, 0);
      world.barrier();
    };
  };
  check_all_throw(2, receiving(std::vector<float>(1)),
                  {"send(100000 x float32) to rank 1", "receive(1 x float32) from rank 0"});
  check_all_throw(2, receiving(std::vector<std::int32_t>(100'000)),
                  {"send(100000 x float32) to rank 1", "receive(100000 x int32) from rank 0"});
}

TEST_CASE("the death of either end of a queue is an error") {
  for (const int victim : {0, 1}) {
    const test::JobResult job = test::on_processes({.ranks = 2}, [&](ddp::World& world) {
      ddp::Host host{world};
      open_queue(host, world);
      if (world.rank() == victim) static_cast<void>(std::raise(SIGKILL));
      for (;;) pass(host, world, 0, 1, 1'000'000);
      return 0;
    });
    CHECK(job.status != 0);
    check_mentions(job.errors, {"rank " + std::to_string(victim), "killed"});
  }
}

TEST_CASE("only ranks that talk have a queue") {
  test::on_threads(4, [](ddp::World& world) {
    ddp::Host host{world};
    const int before = count_shared_mappings();
    world.barrier();
    open_queue(host, world);
    CHECK(count_shared_mappings() == before + 1);
    world.barrier();
  });
}

TEST_CASE("without memory for a queue, messages take the socket") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    ddp::Host host{world};
    const rlimit limit{.rlim_cur = 4096, .rlim_max = 4096};
    if (::setrlimit(RLIMIT_FSIZE, &limit) != 0) return 1;
    const int before = count_shared_mappings();
    for (const std::size_t size : {1U, 2'000'000U, 1U}) pass(host, world, 0, 1, size);
    return count_shared_mappings() - before;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

}  // namespace
