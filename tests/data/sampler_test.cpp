#include "ddp/data/sampler.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <numeric>
#include <ranges>
#include <set>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/data/permutation.hpp"
#include "ddp/data/seed.hpp"
#include "ddp/step/loss.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Ids = std::vector<std::int64_t>;

/// The first `count` global batches, each put together from the ranks' parts.
std::vector<Ids> global_batches(int ranks, const ddp::SamplerOptions& options, int count) {
  std::vector<Ids> batches;
  test::on_threads(ranks, [&](ddp::World& world) {
    ddp::Sampler sampler{world, options};
    for (int i = 0; i < count; ++i) {
      const std::vector<Ids> parts = world.all_gather(sampler.next());
      CHECK(parts.front().size() - parts.back().size() <= 1);
      if (world.rank() != 0) continue;
      Ids& batch = batches.emplace_back();
      for (const Ids& part : parts) batch.insert(batch.end(), part.begin(), part.end());
    }
  });
  return batches;
}

TEST_CASE("global batches do not depend on the number of ranks") {
  const ddp::SamplerOptions options{.samples = std::size_t{23}, .global_batch = 5U, .seed = 9};
  const std::vector<Ids> alone = global_batches(1, options, 12);
  for (const int ranks : {2, 3, 8}) CHECK(global_batches(ranks, options, 12) == alone);
}

TEST_CASE("micro-batches are dealt out whole, and are the same on any number of ranks") {
  const auto micro_batches = [](int ranks) {
    std::vector<Ids> all;  // Each is an index, and then its samples.
    test::on_threads(ranks, [&](ddp::World& world) {
      ddp::Sampler sampler{world,
                           {.samples = 9, .global_batch = 7, .shuffle = false, .micro_batch = 3}};
      for (int i = 0; i < 3; ++i) {
        ddp::Sampler twin = sampler;
        Ids own;
        for (const auto& [ids, index] : sampler.next_micro_batches()) {
          own.insert(own.end(), ids.begin(), ids.end());
          Ids entry{index};
          entry.insert(entry.end(), ids.begin(), ids.end());
          static std::mutex mutex;
          const std::lock_guard lock{mutex};
          all.push_back(entry);
        }
        CHECK(own == twin.next());
      }
    });
    std::ranges::sort(all);
    return all;
  };
  for (const int ranks : {1, 2, 3, 8}) {
    CHECK(micro_batches(ranks) ==
          std::vector<Ids>{
              {0, 0, 1, 2}, {3, 3, 4, 5}, {6, 6}, {7, 7, 8}, {9, 0, 1, 2}, {12, 3, 4, 5}, {15, 6}});
  }
}

TEST_CASE("without shuffling the order is plain, and an epoch's last batch is short") {
  CHECK(global_batches(4, {.samples = 7, .global_batch = 3, .shuffle = false}, 4) ==
        std::vector<Ids>{{0, 1, 2}, {3, 4, 5}, {6}, {0, 1, 2}});
}

TEST_CASE("each epoch is complete and has an order of its own, with no further call") {
  const std::vector<Ids> epochs = global_batches(3, {.samples = 100, .global_batch = 100}, 3);
  Ids all(100);
  std::iota(all.begin(), all.end(), 0);
  for (std::size_t i = 0; i < 3; ++i) {
    CHECK(std::ranges::is_permutation(epochs[i], all));
    CHECK(epochs[i] != all);
    CHECK(epochs[i] != epochs[(i + 1) % 3]);
  }
  const std::vector<Ids> reseeded =
      global_batches(1, {.samples = 100, .global_batch = 100, .seed = 1}, 1);
  for (const Ids& epoch : epochs) CHECK(epoch != reseeded.front());
}

TEST_CASE("a data set that is smaller than a batch, or than the world, works") {
  CHECK(global_batches(8, {.samples = 1, .global_batch = 32}, 2) == std::vector<Ids>{{0}, {0}});
}

TEST_CASE("a huge data set needs no memory, and is drawn from end to end") {
  const Ids batch = global_batches(2, {.samples = 10'000'000'000, .global_batch = 100}, 1).front();
  CHECK(std::ranges::max(batch) > 9'000'000'000);
  CHECK(std::ranges::max(batch) < 10'000'000'000);
  CHECK(std::ranges::min(batch) < 1'000'000'000);
}

TEST_CASE("the permutation is a bijection at every size") {
  for (std::uint64_t size = 1; size < 300; ++size) {
    const ddp::detail::Permutation order{size, size};
    std::vector<bool> seen(size);
    for (std::uint64_t i = 0; i < size; ++i) seen.at(order(i)) = true;
    CHECK(std::ranges::count(seen, false) == 0);
  }
}

TEST_CASE("the orders of a small set are equally likely") {
  std::map<std::uint64_t, double> counts;
  for (std::uint64_t key = 0; key < 12'000; ++key) {
    const ddp::detail::Permutation order{4, key};
    ++counts[order(0) * 16 + order(1) * 4 + order(2)];
  }
  REQUIRE(counts.size() == 24);
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 500) * (count - 500) / 500;
  CHECK(chi_squared < 49.7);  // The 99.9th percentile with 23 degrees of freedom.
}

TEST_CASE("an evaluation counts each sample once, though some ranks have none") {
  for (const int ranks : {2, 8}) {
    test::on_threads(ranks, [](ddp::World& world) {
      ddp::Loss right;
      for (const std::int64_t id : ddp::Sampler{world, {.samples = 5, .global_batch = 8}}.next()) {
        right.sum += id == 0 ? 1 : 0;
        ++right.count;
      }
      CHECK(world.sum(right.sum) == 1);
      CHECK(world.sum(right.count) == 5);
    });
  }
}

TEST_CASE("sizes below 1 are refused by name") {
  test::check_all_throw(1, [](ddp::World& world) { ddp::Sampler{world, {.global_batch = 1}}; },
                        {"'samples'", "not 0"});
  test::check_all_throw(
      1, [](ddp::World& world) { ddp::Sampler{world, {.samples = 1, .global_batch = -2}}; },
      {"'global_batch'", "not -2"});
}

TEST_CASE("drop_last leaves out a short batch, and another few samples in each epoch") {
  const std::vector<Ids> kept = global_batches(3, {.samples = 10, .global_batch = 4}, 6);
  const std::vector<Ids> dropped =
      global_batches(3, {.samples = 10, .global_batch = 4, .drop_last = true}, 4);
  CHECK(dropped == std::vector{kept[0], kept[1], kept[3], kept[4]});
  CHECK(kept[2] != kept[5]);
  test::check_all_throw(1,
                        [](ddp::World& world) {
                          ddp::Sampler{world,
                                       {.samples = 6, .global_batch = 32, .drop_last = true}};
                        },
                        {"32 samples", "there are 6"});
}

TEST_CASE("a batch size that changes keeps the order, and each sample once an epoch") {
  const Ids order = global_batches(1, {.samples = 20, .global_batch = 20}, 1).front();
  test::on_threads(1, [&](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 20, .global_batch = 2}};
    Ids seen;
    while (sampler.epoch() == 0) {
      for (const std::int64_t id : sampler.next()) seen.push_back(id);
      sampler.set_global_batch(sampler.global_batch() * 2);
    }
    CHECK(seen == order);
    CHECK(sampler.global_batch() == 32);
  });
}

TEST_CASE("an evaluation pass has each sample once, and equally many parts on all ranks") {
  static_assert(std::ranges::input_range<ddp::EvaluationPass>);
  for (const int ranks : {2, 8}) {
    test::on_threads(ranks, [](ddp::World& world) {
      const ddp::Sampler sampler{world, {.samples = 5, .global_batch = 3, .drop_last = true}};
      Ids seen;
      for (const Ids& part : sampler.evaluation_pass()) {
        for (const Ids& each : world.all_gather(part))
          seen.insert(seen.end(), each.begin(), each.end());
      }
      CHECK(seen == Ids{0, 1, 2, 3, 4});
    });
  }
}

TEST_CASE("derived seeds depend on every part and on their order, and have unbiased bits") {
  std::set<std::uint64_t> seeds{ddp::derive_seed(), ddp::derive_seed(0), ddp::derive_seed(0, 0)};
  std::array<int, 64> ones{};
  for (int i = 0; i < 10'000; ++i) {
    const std::uint64_t seed =
        ddp::derive_seed(i / 1000, ddp::Count{i / 10 % 100}, static_cast<std::size_t>(i % 10));
    seeds.insert(seed);
    for (std::size_t bit = 0; bit < ones.size(); ++bit)
      ones.at(bit) += static_cast<int>(seed >> bit & 1U);
  }
  CHECK(seeds.size() == 10'003);
  CHECK(std::ranges::min(ones) > 4750);  // Five standard deviations.
  CHECK(std::ranges::max(ones) < 5250);
  // SplitMix64's first output for the seed 0. A change would alter the runs that users resume.
  static_assert(ddp::derive_seed() == 0xe220'a839'7b1d'cdaf);
}

}  // namespace
