#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/posix/tcp.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/communicator/shared_memory.hpp"
#include "ddp/policy/communicator/tcp_ring.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::check_all_throw;
using test::same_bits;
using test::whole_noise;

template <class T>
std::vector<T> sum_over_ranks(int ranks, std::size_t size) {
  std::vector<T> total(size);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<T> part = whole_noise<T>(rank, size);
    for (std::size_t i = 0; i < size; ++i) total[i] += part[i];
  }
  return total;
}

template <class T>
void check_collectives(auto& communicator, ddp::World& world, std::span<T> data) {
  CAPTURE(data.size());
  const int rank = world.rank();
  const int ranks = world.size();
  const std::vector<T> own = whole_noise<T>(rank, data.size());
  const std::vector<T> total = sum_over_ranks<T>(ranks, data.size());

  std::ranges::copy(own, data.begin());
  communicator.all_reduce(data);
  CHECK(same_bits(data, total));

  std::ranges::copy(own, data.begin());
  const std::span<T> shard = communicator.reduce_scatter(data);
  CHECK(same_bits(shard, ddp::shard_of(std::span{total}, rank, ranks)));

  std::ranges::fill(data, T{77});
  std::ranges::copy(ddp::shard_of(std::span{total}, rank, ranks), shard.begin());
  communicator.all_gather(data);
  CHECK(same_bits(data, total));

  std::ranges::copy(own, data.begin());
  communicator.broadcast(data, ranks / 2);
  CHECK(same_bits(data, whole_noise<T>(ranks / 2, data.size())));
}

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

TEST_CASE("a ring listens only on loopback, drops strangers, and stops once it is closed") {
  using namespace ddp::detail;
  {
    const FileDescriptor listener = listen_on_loopback();
    const SocketAddress address = SocketAddress::of(listener);
    CHECK((address == SocketAddress::loopback(address.port())));
    const FileDescriptor stranger = connect_to(address);
    const FileDescriptor neighbour = connect_to(address);
    FileDescriptor accepted;
    while (!accepted.is_open()) accepted = accept_from(listener, SocketAddress::of(neighbour));
    std::array<std::byte, 1> byte{};
    while (receive_some(stranger, byte) == 0) {
    }
    CHECK(!receive_some(stranger, byte).has_value());
    CHECK(receive_some(neighbour, byte).has_value());
  }
  test::on_threads(3, [](ddp::World& world) {
    const ddp::TcpRing ring{world};
    world.barrier();
    for (int file = 0; file < 256 && world.rank() == 0; ++file) {
      int is_listening = 0;
      socklen_t size = sizeof is_listening;
      ::getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &size);
      CHECK(is_listening == 0);
    }
    world.barrier();
  });
}

}  // namespace
