#pragma once

#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// The time that summing a bucket over all ranks takes: `latency` plus its bytes over `bandwidth`.
struct ReductionCost {
  std::chrono::duration<double> latency{};
  /// The unit is bytes a second.
  double bandwidth = 0;

  /// Returns the time that a reduction of `bytes` bytes takes.
  [[nodiscard]] std::chrono::duration<double> of(double bytes) const {
    return latency + std::chrono::duration<double>{bytes / bandwidth};
  }
};

/// What a bucket policy is told about the model.
struct BucketContext {
  /// Describes the gradient of one tensor.
  struct Gradient {
    std::string_view name;
    std::int64_t bytes = 0;
    /// The size in the type in which the gradient is reduced.
    std::int64_t wire_bytes = 0;
    /// If there is a `cost`, all ranks have it ready this long after a step's last closure starts.
    std::chrono::duration<double> ready{};
  };

  /// They are in the order in which they should become ready, which is the reverse of the visits.
  /// Tied ones come last, since they are ready only when the closure returns.
  std::span<const Gradient> gradients;

  /// This is set only in the second call of a `LearningBucketPolicy`.
  std::optional<ReductionCost> cost{};
  /// If there is a `cost`, this says whether idle buckets are freed, as by `Zero2` and `Zero3`.
  bool frees_buckets = false;
};

/// The buckets, in the order in which they are reduced. Each lists indices into
/// `BucketContext::gradients`, and each gradient is in exactly one.
using BucketPlan = std::vector<std::vector<std::size_t>>;

/// Groups gradients into the buckets that are reduced together. Every rank gets the same context.
template <class P>
concept BucketPolicy =
    detail::HasRole<P, role::BucketPolicy> && requires(const P& policy, BucketContext context) {
      { policy.plan(context) } -> std::convertible_to<BucketPlan>;
    };

/// A bucket policy that plans a second time after `learning_steps()` steps, unless that is 0. Only
/// rank 0 is asked then, with what was measured in those steps, and all ranks take its plan.
template <class P>
concept LearningBucketPolicy = BucketPolicy<P> && requires(const P& policy) {
  { policy.learning_steps() } -> std::convertible_to<std::int64_t>;
};

template <class P>
struct detail::Requirements<role::BucketPolicy, P> {
  static constexpr bool is_met = BucketPolicy<P>;

  static void explain() {
    static_assert(never<P>,
                  "ddp: a bucket policy needs `ddp::BucketPlan plan(const ddp::BucketContext&) "
                  "const`.");
  }
};

/// Closes a bucket once it holds `bytes` or more. A tensor is never split.
struct SizedBuckets {
  using Role = role::BucketPolicy;

  /// The default is an eighth of all gradients, but from 4 to 25 MiB. Nothing overlaps the last
  /// bucket's reduction, so that bucket must be a small part of the model.
  std::optional<Count> bytes{};
  /// A small first bucket starts the traffic early. It is never larger than the others.
  Count first_bytes = 1 << 20;

  /// Fills the buckets in the order of the gradients. Throws if either size is below 1.
  [[nodiscard]] DDP_DECL BucketPlan plan(const BucketContext& context) const;
};

/// Puts all gradients into one bucket, which gives the least latency and no overlap.
struct OneBucket {
  using Role = role::BucketPolicy;

  /// Returns one bucket that holds all gradients.
  [[nodiscard]] DDP_DECL static BucketPlan plan(const BucketContext& context);
};

/// Gives each gradient its own bucket, which gives the most overlap and the most latency.
struct BucketPerTensor {
  using Role = role::BucketPolicy;

  /// Returns one bucket for each gradient.
  [[nodiscard]] DDP_DECL static BucketPlan plan(const BucketContext& context);
};

/// Starts as `SizedBuckets`, measures when the gradients become ready and how fast the link is, and
/// then switches to the buckets with which the last gradient arrives soonest.
///
/// The trainer moves its `Parameter`s again at that switch, so earlier spans become invalid. The
/// buckets depend on timing, so two runs have the same bits only with `Reproducible`.
struct TunedBuckets {
  using Role = role::BucketPolicy;

  /// How many steps are measured. With 0, the first buckets are kept.
  Count steps = 5;
  /// Where rank 0 writes a line about the result. It may be null.
  std::ostream* log = nullptr;

  /// Returns the number of steps that the trainer measures before it plans again.
  [[nodiscard]] std::int64_t learning_steps() const { return steps; }

  /// Returns the fastest plan for the measured cost, or that of `SizedBuckets` if there is none.
  [[nodiscard]] DDP_DECL BucketPlan plan(const BucketContext& context) const;
};

namespace detail {

inline constexpr std::int64_t max_default_bucket_bytes = 25 << 20;

/// Returns the size at which the policy closes a bucket, if all gradients have `total` bytes.
DDP_DECL std::int64_t bucket_bytes(const SizedBuckets& policy, double total);

/// Cuts the gradients, in the order in which they become ready, into the buckets that finish
/// soonest on a link that carries one at a time. Of nearly equal plans it returns the shortest.
/// Only a bucket of one gradient may exceed `max_bytes`.
DDP_DECL BucketPlan fastest_plan(std::span<const BucketContext::Gradient> gradients,
                                 const ReductionCost& cost, double max_bytes);

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/impl/buckets.ipp"
#endif
