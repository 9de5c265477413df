#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/job.hpp"
#include "ddp/scaling/pipeline_time.hpp"

namespace ddp {
namespace scaling {

/// The predicted time of one step.
struct Prediction {
  /// The time of the forward and backward passes of all micro-batches.
  std::chrono::duration<double> compute{};
  std::chrono::duration<double> update{};
  /// The time of the communication that overlaps no pass.
  std::chrono::duration<double> exposed{};
  /// The time for which a rank of a pipeline would wait even if communication took no time.
  std::chrono::duration<double> bubble{};

  /// Returns the time of the whole step.
  [[nodiscard]] std::chrono::duration<double> step() const {
    return compute + update + exposed + bubble;
  }
  /// Returns the fraction of the step in which the ranks work.
  [[nodiscard]] double efficiency() const {
    return (exposed + bubble).count() > 0 ? 1 - (exposed + bubble) / step() : 1;
  }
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
    const double usual =
        closed_at(static_cast<double>(bucket_bytes(job.buckets, parameters_ * job.bytes.gradient)));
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

/// Returns the seconds of one pass's sums within a tensor group. Each layer makes two in each
/// direction, and its next product needs the result.
inline double sums_of_pass(const scaling::Job& job, const scaling::Network& network) {
  const double sums = 2 * static_cast<double>(job.layers) * stage_share(job);
  return job.tensor > 1
             ? sums * CollectiveTime{network, job.tensor}.all_reduce(layer_output_bytes(job))
             : 0;
}

/// Returns the network as one data group has it. The groups of a node share its link.
inline scaling::Network along_data(scaling::Network network, std::int64_t tensor) {
  const std::int64_t groups = std::min<std::int64_t>(tensor, network.ranks_per_node);
  network.ranks_per_node /= groups;
  network.between.bandwidth /= static_cast<double>(groups);
  return network;
}

/// Returns the job as a data group has it, with that many parameters on each rank.
inline scaling::Job with_parameters(scaling::Job job, double parameters) {
  job.parameters = parameters;
  return job;
}

/// Does for a pipeline what `passes_with_communication` does for one stage. `forward` and
/// `backward` are the seconds of one stage's passes.
inline double pipeline_with_communication(const scaling::Job& job, const scaling::Network& network,
                                          std::int64_t ranks, double forward, double backward) {
  const std::int64_t replicas = replicas_of(job, ranks);
  const CollectiveTime time{along_data(network, job.tensor), replicas};
  const bool is_sharded = job.stage != scaling::Stage::replicated;
  const auto reduce = [&](double size) {
    const double bytes = size * job.bytes.gradient;
    return is_sharded ? time.one_way(bytes) : time.all_reduce(bytes);
  };
  const auto gather = [&](double size) { return time.one_way(size * job.bytes.value); };
  const BucketQueue buckets{with_parameters(job, parameters_per_rank(job))};

  PassTimes passes = pass_times(job, forward, backward, sums_of_pass(job, network));
  double last_reduction = 0;
  if (job.stage == scaling::Stage::zero2) {
    // Each backward pass reduces all of the rank's buckets, even those of its other stages.
    passes.reduction = buckets.finish(passes.backward, reduce) - passes.backward;
  } else {
    const double last_pass = puts_off_weights(job) ? passes.weights : passes.backward;
    last_reduction = buckets.finish(last_pass, reduce) - last_pass;
  }

  const PipelineLinks links{network, ranks / job.pipeline};
  const std::vector<double> ends = ends_of_passes(job, passes, &links);
  double end = *std::max_element(ends.begin(), ends.end());
  if (job.tied > 0) {
    const auto shards = static_cast<double>(job.tensor * (is_sharded ? replicas : 1));
    const scaling::Link link = links.between(0, job.pipeline - 1);
    end = std::max(end, std::max(ends.front(), ends.back()) + link.latency.count() +
                            job.tied * job.bytes.gradient / shards / link.bandwidth);
  }
  return end + last_reduction + (is_sharded ? buckets.finish(0, gather) : 0);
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
  const double share = detail::stage_share(job) / static_cast<double>(job.tensor);
  const double forward = whole_forward.count() * share;
  const double backward = job.backward.value_or(2 * whole_forward).count() * share;
  const double passes = static_cast<double>(job.micro_batches) * detail::stages_per_rank(job);

  const std::int64_t replicas = detail::replicas_of(job, ranks);
  const double held = detail::parameters_per_rank(job);
  const double shards = job.stage == Stage::replicated ? 1 : static_cast<double>(replicas);
  Prediction time{
      .compute = Seconds{passes * (forward + backward)},
      .update = detail::update_time(job, cluster.gpu) * (held / job.parameters) / shards};
  const auto beyond = [](Seconds known, double seconds) {
    return std::max(Seconds{seconds} - known, Seconds{});
  };
  if (detail::stages_of(job) > 1) {
    // What the smaller stages lack of the largest is no work, and so is part of the bubble.
    time.compute /= detail::stage_share(job) * static_cast<double>(detail::stages_of(job));
    const std::vector<double> ends =
        detail::ends_of_passes(job, detail::pass_times(job, forward, backward, 0), nullptr);
    time.bubble = beyond(time.compute, *std::max_element(ends.begin(), ends.end()));
    time.exposed =
        beyond(time.compute + time.bubble,
               detail::pipeline_with_communication(job, cluster.network, ranks, forward, backward));
    return time;
  }
  time.exposed = Seconds{2 * passes * detail::sums_of_pass(job, cluster.network)};
  if (replicas > 1) {
    time.exposed +=
        beyond(time.compute,
               detail::passes_with_communication(
                   detail::with_parameters(job, held),
                   {detail::along_data(cluster.network, job.tensor), replicas}, forward, backward));
  }
  return time;
}

}  // namespace scaling
}  // namespace ddp
