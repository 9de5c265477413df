#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/policy/communicator/host.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"
#include "tests/support/collectives.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::check_all_throw;
using test::check_collectives;
using test::same_bits;

TEST_CASE_TEMPLATE("all four collectives, at sizes that take every route", Communicator,
                   ddp::SharedMemory, ddp::TcpRing, ddp::Host) {
  for (const int ranks : {1, 2, 3, 8}) {
    test::on_threads(ranks, [](ddp::World& world) {
      Communicator communicator{world};
      const ddp::Memory shared = communicator.allocate(sizeof(float) * 140'100);
      CHECK(std::ranges::count(shared.as<float>(), 0) == 140'100);
      for (const std::size_t size : {0U, 1U, 3U, 37U, 5000U, 140'001U}) {
        std::vector<float> own(size);
        check_collectives(communicator, world, std::span{own});
        const std::span<float> unaligned = shared.as<float>().subspan(3, size);
        shared.as<float>()[3 + size] = 42;
        check_collectives(communicator, world, unaligned);
        CHECK(shared.as<float>()[3 + size] == 42);
      }
    });
  }
}

TEST_CASE_TEMPLATE("other element types", Communicator, ddp::SharedMemory, ddp::TcpRing) {
  test::on_threads(3, [](ddp::World& world) {
    Communicator communicator{world};
    std::vector<double> doubles(3001);
    std::vector<std::int32_t> integers(3001);
    std::vector<std::int64_t> longs(13);
    check_collectives(communicator, world, std::span{doubles});
    check_collectives(communicator, world, std::span{integers});
    check_collectives(communicator, world, std::span{longs});

    using Odd = std::array<char, 3>;  // Its size divides neither a piece nor a cache line.
    std::vector<Odd> odd(300'000);
    const auto mark = static_cast<char>(world.rank());
    std::ranges::fill(ddp::shard_of(std::span{odd}, world.rank(), 3), Odd{mark, 5, mark});
    communicator.all_gather(odd);
    CHECK(std::ranges::count(odd, Odd{2, 5, 2}) == 100'000);
  });
}

template <class Half>
void check_rounded_once(auto& communicator, ddp::World& world, std::size_t size) {
  const auto part_of = [&](int rank) { return test::noise<Half>(rank, size); };
  std::vector<float> total(size);  // Exact: the terms are multiples of 2^-15, and below 1.
  for (int rank = 0; rank < world.size(); ++rank) {
    for (std::size_t i = 0; const float term : part_of(rank)) total[i++] += term;
  }
  std::vector<Half> data = part_of(world.rank());
  communicator.all_reduce(data);
  CHECK(same_bits(data, std::vector<Half>(total.begin(), total.end())));
}

TEST_CASE_TEMPLATE("16-bit numbers are added as floats, and rounded once", Communicator,
                   ddp::SharedMemory, ddp::TcpRing) {
  for (const int ranks : {2, 3, 5}) {
    test::on_threads(ranks, [](ddp::World& world) {
      Communicator communicator{world};
      for (const std::size_t size : {1U, 100U, 200'001U}) {
        check_rounded_once<ddp::bfloat16>(communicator, world, size);
        check_rounded_once<ddp::float16>(communicator, world, size);
      }
    });
  }
}

TEST_CASE_TEMPLATE("sums that round leave the same bits on every rank", Communicator,
                   ddp::SharedMemory, ddp::TcpRing) {
  test::on_threads(5, [](ddp::World& world) {
    Communicator communicator{world};
    for (const std::size_t size : {100U, 50'000U}) {
      std::vector<float> data = test::noise(world.rank(), size);
      for (float& x : data) x = 1 / (x + 1.0001F);
      communicator.all_reduce(data);
      CHECK(same_bits(data, world.broadcast(data)));
    }
  });
}

TEST_CASE("shared memory copes with arrays that lie differently on each rank") {
  test::on_threads(3, [](ddp::World& world) {
    ddp::SharedMemory communicator{world};
    const ddp::Memory shared = communicator.allocate(1 << 16);
    std::vector<float> own(9000);
    const auto offset = static_cast<std::size_t>(world.rank());
    check_collectives(communicator, world, shared.as<float>().subspan(offset, 9000));
    check_collectives(communicator, world,
                      world.rank() == 1 ? std::span{own} : shared.as<float>().first(9000));
  });
}

TEST_CASE("shared memory takes ordinary arrays of several rounds, whose last pieces are short") {
  for (const int ranks : {2, 3}) {
    test::on_threads(ranks, [](ddp::World& world) {
      constexpr std::size_t round = (std::size_t{512} << 10U) / sizeof(float);
      ddp::SharedMemory communicator{world};
      for (const std::size_t size : {2 * round, 2 * round + 1, 3 * round + 77}) {
        std::vector<float> data(size + 1);
        check_collectives(communicator, world, std::span{data}.subspan(1));
      }
    });
  }
}

TEST_CASE("a ring takes shards of several slices, of which the last shard has fewer") {
  constexpr std::size_t slice = (std::size_t{512} << 10U) / sizeof(float);
  test::on_threads(3, [](ddp::World& world) {
    ddp::TcpRing ring{world};
    for (const std::size_t size : {6 * slice, 6 * slice + 1, 7 * slice + 5}) {
      std::vector<float> data(size);
      check_collectives(ring, world, std::span{data});
    }
  });
}

TEST_CASE("in a ring each rank sends 2(W-1)/W of the data") {
  constexpr std::int64_t bytes = 24 * 40'000;
  constexpr std::int64_t header = sizeof(ddp::detail::Call);
  for (const int ranks : {1, 2, 3, 8}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      ddp::TcpRing ring{world};
      std::vector<float> data(bytes / sizeof(float));
      const std::int64_t headers = ranks > 1 ? header : 0;
      ring.all_reduce(data);
      CHECK(ring.bytes_sent() == bytes * 2 * (ranks - 1) / ranks + headers);
      ring.reduce_scatter(data);
      CHECK(ring.bytes_sent() == bytes * 3 * (ranks - 1) / ranks + 2 * headers);
    });
  }
}

TEST_CASE_TEMPLATE("unlike calls fail on every rank, and name both", Communicator,
                   ddp::SharedMemory, ddp::TcpRing) {
  const auto check = [](auto odd_call, std::initializer_list<std::string_view> parts) {
    check_all_throw(
        3,
        [&](ddp::World& world) {
          Communicator communicator{world};
          Communicator another{world};
          std::vector<float> data(100);
          if (world.rank() == 1) return odd_call(world, communicator, another, std::span{data});
          communicator.all_reduce(data);
          world.barrier();
        },
        parts);
  };
  check([](auto&, auto& same, auto&, auto data) { same.all_reduce(data.first(98)); },
        {"rank 1 called all_reduce(98 x float32)", "called all_reduce(100 x float32)"});
  check([](auto&, auto& same, auto&, auto data) { same.broadcast(data); },
        {"rank 1 called broadcast(100 x float32) from rank 0", "called all_reduce"});
  check([](auto&, auto&, auto& another, auto data) { another.all_reduce(data); },
        {"rank 1 called all_reduce(100 x float32) on object 2", "on object 1"});
  check([](auto& world, auto&, auto&, auto) { world.barrier(); },
        {"rank 1 called barrier", "called all_reduce"});
}

TEST_CASE("ranks that build different communicators are told") {
  check_all_throw(2,
                  [](ddp::World& world) {
                    if (world.rank() == 0) static_cast<void>(ddp::TcpRing{world});
                    static_cast<void>(ddp::SharedMemory{world});
                  },
                  {"rank 0 called TcpRing, but rank 1 called SharedMemory"});
}

TEST_CASE("more shared memory than the machine has is refused, and the job goes on") {
  test::on_threads(2, [](ddp::World& world) {
    ddp::SharedMemory communicator{world};
    test::check_mentions(
        test::error_of([&] { static_cast<void>(communicator.allocate(std::int64_t{1} << 60U)); }),
        {"cannot reserve 1152921504606846976 bytes"});
    CHECK(world.sum(1) == 2);
  });
}

TEST_CASE("Host and the ring work across equal, unequal and interleaved machines") {
  for (const std::string_view hosts : {"ab", "aabb", "aaabcc", "abcab", "abcdefghijk"}) {
    CAPTURE(hosts);
    test::on_hosts(hosts, [&](ddp::World& world) {
      const char own = hosts[static_cast<std::size_t>(world.rank())];
      CHECK(world.local_size() == std::ranges::count(hosts, own));
      CHECK(world.local_rank() == std::count(hosts.begin(), hosts.begin() + world.rank(), own));
      ddp::Host host{world};
      ddp::TcpRing ring{world};
      const ddp::Memory shared = host.allocate(sizeof(float) * 70'001);
      for (const std::size_t size : {0U, 1U, 37U, 2048U, 2049U, 70'001U}) {
        std::vector<double> wide(size / 4);
        check_collectives(host, world, std::span{wide});
        check_collectives(ring, world, std::span{wide});
        check_collectives(host, world, shared.as<float>().first(size));
      }
    });
  }
}

TEST_CASE("16-bit sums cross unequal machines") {
  test::on_hosts("abbcb", [](ddp::World& world) {
    ddp::Host host{world};
    for (const std::size_t size : {5U, 700'001U}) {
      std::vector<ddp::float16> data(size);
      for (std::size_t i = 0; i < size; ++i) data[i] = static_cast<int>(i % 100) + world.rank();
      std::vector<ddp::float16> scattered = data;
      host.all_reduce(data);
      CHECK(std::ranges::all_of(
          data, [i = 0](float x) mutable { return x == static_cast<float>(i++ % 100 * 5 + 10); }));
      CHECK(same_bits(host.reduce_scatter(scattered), ddp::shard_of(data, world.rank(), 5)));
    }
  });
}

TEST_CASE(
    "across machines, calls that differ are named, and so is a communicator that cannot cross") {
  const auto unlike = [](ddp::World& world) {
    std::vector<float> data(world.rank() < 2 ? 10 : 100'000);
    ddp::Host{world}.all_reduce(data);
  };
  for (const std::string& error : test::errors_of(test::job_on("aabb"), unlike))
    test::check_mentions(error, {"different calls", "10 x float32", "100000 x float32"});
  for (const std::string& error :
       test::errors_of(test::job_on("ab"), [](ddp::World& world) { ddp::SharedMemory{world}; }))
    test::check_mentions(error, {"needs all ranks on one machine"});
}

TEST_CASE("on one machine, nothing listens beyond loopback") {
  test::on_threads(3, [](ddp::World& world) {
    const ddp::TcpRing ring{world};
    world.barrier();
    int listeners = 0;
    for (int file = 0; file < 256; ++file) {
      int is_listening = 0;
      sockaddr_storage storage{};
      auto* address = reinterpret_cast<sockaddr*>(&storage);
      socklen_t size = sizeof is_listening;
      if (::getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &size) != 0 ||
          is_listening == 0)
        continue;
      size = sizeof storage;
      ::getsockname(file, address, &size);
      listeners += ddp::detail::SocketAddress::from(address)
                           .value_or(ddp::detail::SocketAddress::any(true))
                           .is_loopback()
                       ? 1
                       : 100;
    }
    CHECK(listeners == 3);
    world.barrier();
  });
}

TEST_CASE_TEMPLATE("any two ranks can send and receive", Communicator, ddp::SharedMemory,
                   ddp::TcpRing, ddp::Host) {
  test::on_threads(3, [](ddp::World& world) {
    Communicator communicator{world};
    for (const std::size_t size : {0U, 5U, 300'001U}) test::check_sends(communicator, world, size);
  });
}

TEST_CASE("a small send waits for nobody, and stays with its communicator") {
  test::on_hosts("aab", [](ddp::World& world) {
    ddp::Host first{world};
    ddp::Host second{world};
    const int next = (world.rank() + 1) % 3;
    first.send(std::array{1, next}, next);
    second.send(std::array{2, next}, next);
    world.barrier();
    std::array<int, 2> arrived{};
    second.receive(arrived, (world.rank() + 2) % 3);
    CHECK(arrived == std::array{2, world.rank()});
    first.receive(arrived, (world.rank() + 2) % 3);
    CHECK(arrived == std::array{1, world.rank()});
  });
}

TEST_CASE("a send that does not fit, never comes or has no peer is an error") {
  check_all_throw(2,
                  [](ddp::World& world) {
                    ddp::Host host{world};
                    std::vector<float> data(world.rank() == 0 ? 100 : 98);
                    world.rank() == 0 ? host.send(data, 1) : host.receive(data, 0);
                    world.barrier();
                  },
                  {"rank 0 called send(100 x float32) to rank 1, but rank 1 called receive(98 x "
                   "float32) from rank 0"});
  for (const int waiter : {0, 2}) {
    const auto body = [&](ddp::World& world) {
      ddp::Host host{world};
      std::array<int, 1> data{};
      if (world.rank() == waiter) host.receive(data, 1);
      world.barrier();
    };
    for (const std::string& error :
         test::errors_of(test::job_on("aaa"), body, {.timeout = std::chrono::seconds{1}}))
      test::check_mentions(
          error, {"called receive(1 x int32) from rank 1", "rank 1 on host a called barrier"});
  }
  check_all_throw(2, [](ddp::World& world) { ddp::Host{world}.send(std::array{1}, world.rank()); },
                  {"needs another rank from 0 to 1"});
}

}  // namespace
