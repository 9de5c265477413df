/// Every communicator for host memory must pass these checks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/policy/communicator/concept.hpp"
#include "ddp/world/world.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"

namespace test {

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

/// Checks that each rank can send arrays to every other rank, and that they arrive in order.
void check_sends(auto& communicator, ddp::World& world, std::size_t size) {
  CAPTURE(size);
  for (int from = 0; from < world.size(); ++from) {
    for (int to = 0; to < world.size(); ++to) {
      for (int turn = 0; turn < 2 && from != to; ++turn) {
        const std::vector<float> message = noise(100 * turn + 10 * from + to, size);
        if (world.rank() == from) communicator.send(message, to);
        if (world.rank() != to) continue;
        std::vector<float> arrived(size);
        communicator.receive(arrived, from);
        CHECK(same_bits(arrived, message));
      }
    }
  }
}

}  // namespace test
