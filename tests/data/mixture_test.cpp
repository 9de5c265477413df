#include "ddp/data/mixture.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/data/loader.hpp"
#include "ddp/data/sampler.hpp"
#include "ddp/data/seed.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Ids = std::vector<std::int64_t>;
using Sets = std::vector<ddp::WeightedSet>;
using Weights = std::vector<double>;
using test::check_mentions;
using test::error_of;

Sets three_sets() { return {{50, 0.7}, {11, 0.2}, {4, 0.1}}; }

/// Returns the most by which a set's count differs from its due, in any stretch of 2,000 samples or
/// fewer. The weights may change before each sample.
double largest_error(ddp::World& world, const std::function<Weights(int)>& weights_at) {
  Sets sets;
  for (const double weight : weights_at(0)) sets.push_back({7, weight});
  ddp::Sampler sampler{world, {.global_batch = 1}, sets};
  Weights owed(sets.size());
  Weights least = owed;
  Weights most = owed;
  double largest = 0;
  bool has_used_a_set_that_is_off = false;
  for (int i = 0; i < 2000; ++i) {
    const Weights weights = weights_at(i);
    sampler.set_weights(weights);
    const std::size_t chosen = sampler.locate(sampler.next().front()).set;
    has_used_a_set_that_is_off = has_used_a_set_that_is_off || weights[chosen] == 0;
    owed[chosen] -= 1;
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (std::size_t set = 0; set < sets.size(); ++set) {
      owed[set] += weights[set] / sum;
      least[set] = std::min(least[set], owed[set]);
      most[set] = std::max(most[set], owed[set]);
      largest = std::max(largest, most[set] - least[set]);
    }
  }
  CHECK(!has_used_a_set_that_is_off);
  return largest;
}

/// Returns weights from 1 to 10^6. With `may_be_off`, each but the first is 0 half of the time.
Weights random_weights(std::size_t sets, int seed, bool may_be_off) {
  Weights weights;
  for (std::size_t set = 0; set < sets; ++set) {
    const std::uint64_t bits = ddp::derive_seed(seed, set, sets);
    const bool is_off = may_be_off && set > 0 && bits >> 63U == 1;
    weights.push_back(is_off ? 0 : std::pow(static_cast<double>(bits % 100 + 1), 3));
  }
  return weights;
}

TEST_CASE("every stretch of a mixture is within the stated bound of the weights") {
  test::on_threads(1, [](ddp::World& world) {
    for (const std::size_t sets : {2U, 3U, 10U}) {
      double harmonic = 0;
      for (std::size_t i = 1; i <= sets; ++i) harmonic += 1 / static_cast<double>(i);
      for (const int period : {1, 37, 2000}) {
        const auto error = [&](bool may_be_off) {
          return largest_error(world,
                               [&](int i) { return random_weights(sets, i / period, may_be_off); });
        };
        CHECK(error(false) < harmonic);
        CHECK(error(true) < 2 * static_cast<double>(sets));
      }
    }
  });
}

TEST_CASE("a small set gets its share, though others are switched off and on all the time") {
  test::on_threads(1, [](ddp::World& world) {
    CHECK(largest_error(
              world, [](int i) { return i % 2 == 0 ? Weights{99, 0, 1} : Weights{0, 99, 1}; }) < 6);
  });
}

TEST_CASE("the set that is owed most comes next, at any scale of the weights") {
  test::on_threads(1, [](ddp::World& world) {
    for (const double scale : {1.0, 0x1p1022, 0x1p-1022}) {
      ddp::Sampler sampler{world,
                           {.global_batch = 12, .shuffle = false},
                           {{4, 2 * scale}, {0, 0}, {2, scale}, {9, scale}}};
      CHECK(sampler.next() == Ids{0, 4, 6, 1, 2, 5, 7, 3, 0, 4, 8, 1});
      CHECK(sampler.dealt() == Ids{6, 0, 3, 3});
      CHECK(sampler.locate(4) == ddp::SampleLocation{2, 0});
    }
  });
}

TEST_CASE("each set has epochs of its own, and keeps its position while it is off") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.global_batch = 50}, {{20, 3}, {20, 1}}};
    std::vector<Ids> streams(2);
    for (const Weights& weights : {Weights{3, 1}, {1, 0}, {1, 9}, {0, 1}}) {
      sampler.set_weights(weights);
      for (const std::int64_t id : sampler.next())
        streams[sampler.locate(id).set].push_back(sampler.locate(id).sample);
    }
    CHECK(sampler.epoch() == 5);
    Ids all(20);
    std::iota(all.begin(), all.end(), 0);
    std::set<Ids> orders{all};
    for (const Ids& stream : streams) {
      REQUIRE(stream.size() >= 80);
      for (std::ptrdiff_t first = 0; first < 80; first += 20) {
        const Ids epoch(stream.begin() + first, stream.begin() + first + 20);
        CHECK(std::ranges::is_permutation(epoch, all));
        CHECK(orders.insert(epoch).second);
      }
    }
  });
}

TEST_CASE("the stream depends neither on the ranks nor on the batch size") {
  Ids expected;
  test::on_threads(1, [&](ddp::World& world) {
    expected = ddp::Sampler{world, {.global_batch = 120, .seed = 5}, three_sets()}.next();
    CHECK(ddp::Sampler{world, {.global_batch = 120}, three_sets()}.next() != expected);
  });
  for (const int ranks : {2, 5}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      ddp::Sampler sampler{world, {.global_batch = 1, .seed = 5, .micro_batch = 3}, three_sets()};
      Ids stream;
      for (const int size : {7, 30, 2, 70, 11}) {
        sampler.set_global_batch(size);
        Ids own;
        for (const auto& [ids, index] : sampler.next_micro_batches()) {
          CHECK((index - std::ssize(stream)) % 3 == 0);
          CHECK(ids.front() == expected.at(static_cast<std::size_t>(index)));
          own.insert(own.end(), ids.begin(), ids.end());
        }
        const std::vector<Ids> parts = world.all_gather(own);
        CHECK((parts.front().size() + 2) / 3 - (parts.back().size() + 2) / 3 <= 1);
        for (const Ids& part : parts) stream.insert(stream.end(), part.begin(), part.end());
      }
      CHECK(stream == expected);
    });
  }
}

TEST_CASE("new weights reach a loader's next batch, however far it has fetched") {
  test::on_threads(2, [](ddp::World& world) {
    for (const int depth : {1, 8}) {
      ddp::Sampler sampler{world, {.global_batch = 9}, three_sets()};
      ddp::Sampler plain = sampler;
      const auto fetch = [&](const Ids& ids) {
        for (const std::int64_t id : ids) CHECK(sampler.locate(id).set < 3);
        return ids;
      };
      ddp::Loader loader{sampler, fetch, {.prefetch = depth, .threads = std::min(depth, 3)}};
      for (int step = 0; step < 12; ++step) {
        sampler.set_weights(random_weights(3, step / 3, true));
        plain.set_weights(sampler.weights());
        CHECK(loader.next() == plain.next());
      }
      CHECK(sampler == plain);
    }
  });
}

TEST_CASE("an evaluation pass has each sample of a mixture once") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{world, {.global_batch = 3}, {{2, 1}, {3, 0}}};
    static_cast<void>(sampler.next());
    std::vector<Ids> parts;
    for (const Ids& part : sampler.evaluation_pass()) parts.push_back(part);
    CHECK(parts == std::vector<Ids>{{0, 1, 2}, {3, 4}});
  });
}

TEST_CASE("a mixture may have the most sets and samples that are allowed") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{
        world, {.global_batch = 1024}, Sets(1024, {std::int64_t{1} << 52U, 1.999})};
    std::set<std::size_t> sets;
    for (const std::int64_t id : sampler.next()) sets.insert(sampler.locate(id).set);
    CHECK(sets.size() == 1024);
  });
}

TEST_CASE("bad settings of a mixture are errors that name the cause") {
  test::on_threads(1, [](ddp::World& world) {
    const auto build = [&](const Sets& sets,
                           const ddp::SamplerOptions& options = {.global_batch = 1}) {
      return error_of([&] { const ddp::Sampler sampler{world, options, sets}; });
    };
    check_mentions(build({}), {"from 1 to 1024 data sets, not 0"});
    check_mentions(build(Sets(1025, {1, 1})), {"not 1025"});
    check_mentions(build({{1, 1}, {-1, 0}}), {"data set 1", "-1 samples"});
    check_mentions(build({{1, 1}, {0, 1}}), {"data set 1", "is empty"});
    check_mentions(build(Sets(2, {std::int64_t{1} << 62U, 1})), {"2^62"});
    check_mentions(build({{1, 1}}, {}), {"global_batch"});
    check_mentions(build({{1, 1}}, {.samples = 1, .global_batch = 1}), {"'samples'"});
    check_mentions(build({{1, 1}}, {.global_batch = 1, .drop_last = true}), {"'drop_last'"});

    ddp::Sampler sampler{world, {.global_batch = 1}, {{5, 1}, {0, 0}}};
    const ddp::Sampler before = sampler;
    const auto change = [&](const Weights& to) {
      return error_of([&] { sampler.set_weights(to); });
    };
    using Limits = std::numeric_limits<double>;
    check_mentions(change({-1, 0}), {"data set 0", "is -1"});
    check_mentions(change({1, Limits::quiet_NaN()}), {"data set 1", "nan"});
    check_mentions(change({Limits::infinity(), 0}), {"data set 0", "inf"});
    check_mentions(change({0, 0}), {"all 0"});
    check_mentions(change({1}), {"2 data sets", "not 1"});
    check_mentions(change({1, 1}), {"is empty"});
    CHECK(sampler == before);
    check_mentions(error_of([&] { static_cast<void>(sampler.locate(5)); }), {"no sample 5"});

    ddp::Sampler single{world, {.samples = 5, .global_batch = 1}};
    check_mentions(error_of([&] { single.set_weights({1}); }),
                   {"set_weights()", "list of data sets"});
  });
}

}  // namespace
