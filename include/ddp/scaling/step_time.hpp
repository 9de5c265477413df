#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <optional>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/job.hpp"

namespace ddp {
namespace scaling {

/// The predicted time of one step.
struct Prediction {
  /// The time of the forward and backward passes of all micro-batches.
  std::chrono::duration<double> compute{};
  std::chrono::duration<double> update{};
  /// The time of the communication that overlaps no pass.
  std::chrono::duration<double> exposed{};

  /// Returns the time of the whole step.
  [[nodiscard]] std::chrono::duration<double> step() const { return compute + update + exposed; }
  /// Returns the fraction of the step in which the ranks work.
  [[nodiscard]] double efficiency() const { return exposed.count() > 0 ? 1 - exposed / step() : 1; }
};

}  // namespace scaling

namespace detail {

/// Models a job's buckets as `SizedBuckets` cuts them: a first one, many equal ones, and the rest.
class BucketQueue {
 public:
  /// Returns the seconds for which a bucket of that many parameters keeps the link busy.
  using Cost = FunctionRef<double(double parameters)>;

  explicit BucketQueue(const scaling::Job& job) : parameters_{job.parameters} {
    const double piece = job.tensors > 0 ? parameters_ / static_cast<double>(job.tensors) : 1;
    const auto closed_at = [&](double bytes) {
      return std::ceil(bytes / job.bytes.gradient / piece) * piece;
    };
    const double usual = closed_at(static_cast<double>(job.buckets.bytes));
    const double first =
        std::min({parameters_, usual, closed_at(static_cast<double>(job.buckets.first_bytes))});
    const double count = std::floor((parameters_ - first) / usual);
    const double rest = parameters_ - first - count * usual;
    runs_ = {{{1, first}, {count, usual}, {rest >= piece / 2 ? 1.0 : 0.0, rest}}};
  }

  /// Returns when the last bucket will have arrived, if a pass of `seconds` makes the gradients at
  /// an even pace and the link carries one bucket at a time.
  [[nodiscard]] double finish(double seconds, Cost cost) const {
    const double pace = seconds / parameters_;
    double ready = 0;
    double link_free = 0;
    for (const auto& [count, size] : runs_) {
      if (count == 0) continue;
      // Among equal buckets, either each one waits for the one before it, or none waits.
      link_free = std::max(link_free, ready + size * pace) + count * cost(size);
      ready += count * size * pace;
      link_free = std::max(link_free, ready + cost(size));
    }
    return std::max(link_free, seconds);
  }

 private:
  struct Run {
    double count = 0;
    double parameters = 0;
  };

  double parameters_;
  std::array<Run, 3> runs_{};
};

inline void require_plannable(const scaling::Cluster& cluster) {
  require_above_zero("operations a second", cluster.gpu.flops);
  require_above_zero("memory bandwidth", cluster.gpu.memory_bandwidth);
  require_above_zero("ranks per node", static_cast<double>(cluster.network.ranks_per_node));
  for (const scaling::Link& link : {cluster.network.within, cluster.network.between}) {
    require_above_zero("bandwidth of a link", link.bandwidth);
    require_at_least_zero("latency of a link", link.latency.count());
  }
}

/// Returns the time of an unsharded update, which is memory-bound. A gradient is zeroed, read for
/// the norm and read again. The state is read and written, and so is a value, unless its master
/// weight is read in its place.
inline Seconds update_time(const scaling::Job& job, const scaling::Gpu& gpu) {
  const auto [value, gradient, optimizer] = job.bytes;
  const double moved = 3 * gradient + 2 * optimizer + (value < 4 ? 1 : 2) * value;
  return job.update.value_or(Seconds{job.parameters * moved / gpu.memory_bandwidth});
}

/// Returns the seconds from the start of a step's first pass until its last gradient has arrived,
/// plus the time to gather the values after a sharded update.
inline double passes_with_communication(const scaling::Job& job, const CollectiveTime& time,
                                        double forward, double backward) {
  const BucketQueue buckets{job};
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
      // All-gathers that precede their use mirror reductions that follow it, so `finish` models
      // both.
      return passes * (buckets.finish(forward, gather) + buckets.finish(backward, both));
  }
}

/// Returns the time of a step's sums within a tensor group. Each layer makes four in each
/// micro-batch, and its next product needs the result.
inline Seconds activation_time(const scaling::Job& job, const scaling::Network& network) {
  const double bytes = job.tokens * static_cast<double>(job.width) * job.bytes.value;
  const double sums = 4 * static_cast<double>(job.layers) * static_cast<double>(job.micro_batches);
  return Seconds{job.tensor > 1 ? sums * CollectiveTime{network, job.tensor}.all_reduce(bytes) : 0};
}

/// Returns the network as one data group has it. The groups of a node share its link.
inline scaling::Network along_data(scaling::Network network, std::int64_t tensor) {
  const std::int64_t groups = std::min<std::int64_t>(tensor, network.ranks_per_node);
  network.ranks_per_node /= groups;
  network.between.bandwidth /= static_cast<double>(groups);
  return network;
}

}  // namespace detail

namespace scaling {

/// Predicts the time of a step on `ranks` ranks. The model leaves out stragglers, congestion, the
/// input pipeline and the world's small messages, so a real step takes longer.
[[nodiscard]] inline Prediction predict(const Job& job, const Cluster& cluster, Count ranks) {
  using detail::Seconds;
  detail::require_plannable(job, ranks);
  detail::require_plannable(cluster);

  const double peak = job.bytes.value > 2 ? cluster.gpu.flops / 2 : cluster.gpu.flops;
  const Seconds estimate{2 * job.parameters * job.tokens / (peak * job.utilization)};
  const Seconds whole_forward = job.forward.value_or(job.backward ? *job.backward / 2 : estimate);
  const auto parts = static_cast<double>(job.tensor);
  const Seconds forward = whole_forward / parts;
  const Seconds backward = job.backward.value_or(2 * whole_forward) / parts;
  const Seconds compute = static_cast<double>(job.micro_batches) * (forward + backward);

  const std::int64_t replicas = ranks / job.tensor;
  Job part = job;
  part.parameters /= parts;
  const Seconds with_communication{detail::passes_with_communication(
      part, {detail::along_data(cluster.network, job.tensor), replicas}, forward.count(),
      backward.count())};
  const double shards = job.stage == Stage::replicated ? 1 : static_cast<double>(replicas);
  return {
      .compute = compute,
      .update = detail::update_time(job, cluster.gpu) / parts / shards,
      .exposed = detail::activation_time(job, cluster.network) +
                 (replicas > 1 ? std::max(with_communication - compute, Seconds{}) : Seconds{})};
}

}  // namespace scaling
}  // namespace ddp
