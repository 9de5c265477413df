#pragma once

#include <algorithm>
#include <chrono>
#include <optional>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/scaling/bucket_train.hpp"
#include "ddp/scaling/collective_time.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/job.hpp"

namespace ddp {
namespace scaling {

struct Prediction {
  /// The passes of all micro-batches.
  std::chrono::duration<double> compute{};
  std::chrono::duration<double> update{};
  /// The communication that no pass hides.
  std::chrono::duration<double> exposed{};

  [[nodiscard]] std::chrono::duration<double> step() const { return compute + update + exposed; }
  /// The share of the step in which the ranks work.
  [[nodiscard]] double efficiency() const { return exposed.count() > 0 ? 1 - exposed / step() : 1; }
};

}  // namespace scaling

namespace detail {

inline void require_plannable(const scaling::Cluster& cluster) {
  require_above_zero("operations a second", cluster.gpu.flops);
  require_above_zero("memory bandwidth", cluster.gpu.memory_bandwidth);
  require_above_zero("ranks per node", static_cast<double>(cluster.network.ranks_per_node));
  for (const scaling::Link& link : {cluster.network.within, cluster.network.between}) {
    require_above_zero("bandwidth of a link", link.bandwidth);
    require_at_least_zero("latency of a link", link.latency.count());
  }
}

/// Memory bounds it. A gradient is zeroed, read for the norm and read again; the state is read and
/// written; and so is a value, unless its master weight is read in its place.
inline Seconds update_time(const scaling::Job& job, const scaling::Gpu& gpu) {
  const auto [value, gradient, optimizer] = job.bytes;
  const double moved = 3 * gradient + 2 * optimizer + (value < 4 ? 1 : 2) * value;
  return job.update.value_or(Seconds{job.parameters * moved / gpu.memory_bandwidth});
}

/// From the start of a step's first pass until its last gradient has arrived, and for sharded
/// updates the gathering of their values.
inline double passes_with_traffic(const scaling::Job& job, const CollectiveTime& time,
                                  double forward, double backward) {
  const BucketTrain buckets{job};
  const auto all_reduce = [&](double size) { return time.all_reduce(size * job.bytes.gradient); };
  const auto scatter = [&](double size) { return time.one_way(size * job.bytes.gradient); };
  const auto gather = [&](double size) { return time.one_way(size * job.bytes.value); };
  const auto both = [&](double size) { return gather(size) + scatter(size); };
  const auto passes = static_cast<double>(job.micro_batches);
  const double before_the_last = (passes - 1) * (forward + backward) + forward;

  switch (job.stage) {
    case scaling::Stage::replicated:
      return before_the_last + buckets.finish(backward, all_reduce);
    case scaling::Stage::zero1:
      return before_the_last + buckets.finish(backward, scatter) + buckets.finish(0, gather);
    case scaling::Stage::zero2:
      return passes * (forward + buckets.finish(backward, scatter)) + buckets.finish(0, gather);
    default:
      // Gathering ahead of a pass is reducing behind one, with time running backward.
      return passes * (buckets.finish(forward, gather) + buckets.finish(backward, both));
  }
}

}  // namespace detail

namespace scaling {

/// A model, not a measurement. It leaves out stragglers, congestion, the input pipeline and the
/// world's small messages, so a real step is longer.
[[nodiscard]] inline Prediction predict(const Job& job, const Cluster& cluster, Count ranks) {
  using detail::Seconds;
  detail::require_plannable(job, ranks);
  detail::require_plannable(cluster);

  const double peak = job.bytes.value > 2 ? cluster.gpu.flops / 2 : cluster.gpu.flops;
  const Seconds estimate{2 * job.parameters * job.tokens / (peak * job.utilization)};
  const Seconds forward = job.forward.value_or(job.backward ? *job.backward / 2 : estimate);
  const Seconds backward = job.backward.value_or(2 * forward);
  const Seconds compute = static_cast<double>(job.micro_batches) * (forward + backward);
  const Seconds with_traffic{detail::passes_with_traffic(job, {cluster.network, ranks},
                                                         forward.count(), backward.count())};
  const double sharers = job.stage == Stage::replicated ? 1 : static_cast<double>(ranks);
  return {.compute = compute,
          .update = detail::update_time(job, cluster.gpu) / sharers,
          .exposed = ranks > 1 ? std::max(with_traffic - compute, Seconds{}) : Seconds{}};
}

}  // namespace scaling
}  // namespace ddp
