#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/clock.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/step/bucket_layout.hpp"

#include "tests/support/checks.hpp"

namespace {

using ddp::BucketPlan;
using ddp::detail::BucketLayout;
using ddp::detail::TensorInfo;

BucketPlan plan(const auto& policy, const std::vector<std::int64_t>& bytes) {
  std::vector<ddp::BucketContext::Gradient> gradients;
  gradients.reserve(bytes.size());
  for (const std::int64_t size : bytes) gradients.push_back({.name = "", .bytes = size});
  return policy.plan({gradients});
}

TensorInfo tensor(const std::string& name, std::int64_t size, bool is_tied = false) {
  TensorInfo made{{.type = ddp::detail::data_type_of<float>(), .shape = {size}, .is_trained = true},
                  name};
  made.visits = is_tied ? 2 : 1;
  return made;
}

BucketLayout place(std::span<const TensorInfo> tensors, const auto& policy,
                   ddp::detail::ShardIndex shard = {}) {
  const auto formats = ddp::detail::formats_of<float, float>();
  const ddp::detail::GradientList gradients{tensors, formats};
  return {tensors, policy.plan({gradients.described}), formats, shard, /*separates_marked=*/false};
}

TEST_CASE("sized buckets close at their size, and the first one sooner") {
  constexpr std::int64_t mib = 1 << 20;
  CHECK(plan(ddp::SizedBuckets{.bytes = 25 * mib}, {mib / 2, mib / 2, 24 * mib, mib, 90 * mib,
                                                    4}) == BucketPlan{{0, 1}, {2, 3}, {4}, {5}});
  CHECK(plan(ddp::SizedBuckets{.bytes = 8}, {4, 4, 4, 0, 4, 4}) ==
        BucketPlan{{0, 1}, {2, 3, 4}, {5}});
  test::check_mentions(test::error_of([] { plan(ddp::SizedBuckets{.bytes = 0}, {4}); }),
                       {"bytes is 0"});
}

TEST_CASE("by default a bucket has an eighth of the gradients, but from 4 to 25 MiB") {
  const auto second_bucket_of = [](std::size_t mebibytes) {
    return plan(ddp::SizedBuckets{}, std::vector<std::int64_t>(mebibytes, 1 << 20)).at(1).size();
  };
  CHECK(second_bucket_of(10) == 4);
  CHECK(second_bucket_of(80) == 10);
  CHECK(second_bucket_of(800) == 25);
}

TEST_CASE("one bucket, or one for each tensor") {
  CHECK(plan(ddp::OneBucket{}, {4, 8, 4}) == BucketPlan{{0, 1, 2}});
  CHECK(plan(ddp::BucketPerTensor{}, {4, 8, 4}) == BucketPlan{{0}, {1}, {2}});
}

using Timed = std::vector<ddp::BucketContext::Gradient>;
using ddp::detail::Seconds;

/// When the last bucket has arrived.
Seconds finish_of(const BucketPlan& buckets, const Timed& gradients,
                  const ddp::ReductionCost& cost) {
  Seconds link_free{};
  for (const std::vector<std::size_t>& bucket : buckets) {
    double bytes = 0;
    for (const std::size_t i : bucket) {
      bytes += static_cast<double>(gradients[i].wire_bytes);
      link_free = std::max(link_free, gradients[i].ready);
    }
    link_free += cost.of(bytes);
  }
  return link_free;
}

TEST_CASE("no way to cut the gradients beats the fastest plan by more than its tolerance") {
  std::mt19937 dice{2};
  for (int trial = 0; trial < 200; ++trial) {
    Timed gradients(1 + dice() % 9);
    for (auto& gradient : gradients) {
      gradient.wire_bytes = static_cast<std::int64_t>(dice() % 100);
      gradient.ready = Seconds{static_cast<double>(dice() % 50)};
    }
    const ddp::ReductionCost cost{Seconds{static_cast<double>(dice() % 10)},
                                  static_cast<double>(1 + dice() % 30)};
    const BucketPlan found = ddp::detail::fastest_plan(gradients, cost, 1e9);
    std::vector<std::size_t> order;
    for (const auto& bucket : found) order.insert(order.end(), bucket.begin(), bucket.end());
    REQUIRE(order.size() == gradients.size());

    for (unsigned cuts = 1; cuts < 1U << order.size(); cuts += 2) {
      BucketPlan other;
      for (std::size_t i = 0; i < order.size(); ++i) {
        if ((cuts >> i & 1U) != 0) other.emplace_back();
        other.back().push_back(order[i]);
      }
      REQUIRE(finish_of(found, gradients, cost) <= 1.006 * finish_of(other, gradients, cost));
    }
  }
}

TEST_CASE("tuned buckets follow the readiness and the link, and stay small where they are freed") {
  constexpr std::int64_t size = 10 << 20;
  const Timed gradients{{"a", size, size, Seconds{4}},
                        {"b", size, size, Seconds{1}},
                        {"c", size, size, Seconds{3}},
                        {"d", size, size, Seconds{2}}};
  std::ostringstream log;
  const ddp::TunedBuckets tuned{.log = &log};
  const ddp::ReductionCost narrow{Seconds{1e-6}, size};
  const ddp::ReductionCost distant{Seconds{10}, 100.0 * size};

  CHECK(tuned.plan({gradients}) == ddp::SizedBuckets{}.plan({gradients}));
  CHECK(tuned.plan({gradients, narrow}) == BucketPlan{{1}, {3}, {2}, {0}});
  CHECK(log.str() ==
        "ddp: a reduction takes 1 us and moves 10.5 MB/s; 4 gradients now travel in 4 buckets\n");
  CHECK(tuned.plan({gradients, distant}) == BucketPlan{{1, 3, 2, 0}});
  CHECK(tuned.plan({gradients, distant, true}) == BucketPlan{{1, 3}, {2, 0}});
}

TEST_CASE("tensors travel in reverse, and a tied one, which nobody can announce, holds up none") {
  const std::vector tensors{tensor("a", 1), tensor("tied", 1, true), tensor("c", 1)};
  CHECK(place(tensors, ddp::BucketPerTensor{}).describe() ==
        "'c' in bucket 0\n'a' in bucket 1\n'tied' in bucket 2\n");
}

TEST_CASE("offsets past 2^31 and 2^32 do not wrap") {
  constexpr std::int64_t huge = (std::int64_t{1} << 31U) + 5;
  const std::vector tensors{tensor("a", 3), tensor("b", huge), tensor("c", huge)};
  const BucketLayout layout = place(tensors, ddp::OneBucket{}, {.index = 2, .shards = 3});
  CHECK(layout.slot_of(1).offset == huge + 11);
  CHECK(layout.slot_of(0).offset == 2 * (huge + 11));
  const ddp::detail::Bucket& bucket = layout.buckets().front();
  CHECK(bucket.size == 4'294'967'376);  // The next multiple of 3 x 16 above 2^32 + 48.
  CHECK(bucket.own_start == bucket.size / 3 * 2);
}

struct Fixed {
  using Role = ddp::role::BucketPolicy;
  BucketPlan buckets;
  [[nodiscard]] BucketPlan plan(const ddp::BucketContext& /*context*/) const { return buckets; }
};

TEST_CASE("a plan that loses, repeats or invents a gradient is refused") {
  const std::vector tensors{tensor("a", 1), tensor("b", 1)};
  const auto error_for = [&](const BucketPlan& buckets) {
    return test::error_of([&] { place(tensors, Fixed{buckets}); });
  };
  CHECK(error_for({{1}, {}, {0}}) == "no error");
  test::check_mentions(error_for({{0}}), {"'a' 0 times"});
  test::check_mentions(error_for({{0, 1}, {0}}), {"'b' 2 times"});
  test::check_mentions(error_for({{0, 1, 2}}), {"gradient 2"});
}

}  // namespace
