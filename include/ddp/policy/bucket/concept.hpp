#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

struct BucketContext {
  struct Gradient {
    std::string_view name;
    std::int64_t bytes = 0;
  };

  /// In the order in which they should become ready: the reverse of the visits, and tied ones,
  /// which are ready only when the closure returns, last.
  std::span<const Gradient> gradients;
};

/// The buckets, in the order in which they travel. Each lists indices into
/// `BucketContext::gradients`, and each gradient is in exactly one.
using BucketPlan = std::vector<std::vector<std::size_t>>;

/// Groups gradients into the messages that carry them. It is asked once, alike on every rank.
template <class P>
concept BucketPolicy =
    detail::HasRole<P, role::BucketPolicy> && requires(const P& policy, BucketContext context) {
      { policy.plan(context) } -> std::convertible_to<BucketPlan>;
    };

template <>
struct detail::Requirements<role::BucketPolicy> {
  template <class P>
  static constexpr bool is_met = BucketPolicy<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>,
                  "ddp: a bucket policy needs `ddp::BucketPlan plan(const ddp::BucketContext&) "
                  "const`.");
  }
};

}  // namespace ddp
