#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "ddp/policy/pipelining/concept.hpp"
#include "ddp/policy/pipelining/schedules.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/job.hpp"

namespace ddp::detail {

/// Returns whether the trainer runs `weights` passes, which it does not with sharded gradients.
inline bool puts_off_weights(const scaling::Job& job) {
  return job.schedule == scaling::Pipelining::zero_bubble && job.stage < scaling::Stage::zero2;
}

/// Returns the passes that the trainer runs on one rank of the job's pipeline.
inline std::vector<PipelineAction> actions_of(const scaling::Job& job, std::int64_t rank,
                                              std::int64_t micro_batches) {
  const PipelineContext context{static_cast<int>(rank), static_cast<int>(job.pipeline),
                                static_cast<int>(stages_of(job)), micro_batches};
  if (job.schedule != scaling::Pipelining::zero_bubble)
    return OneForwardOneBackward::actions(context);
  std::vector<PipelineAction> actions = ZeroBubble::actions(context);
  if (!puts_off_weights(job)) {
    std::erase_if(actions, [](const PipelineAction& action) {
      return action.kind == PipelineAction::Kind::weights;
    });
  }
  return actions;
}

/// Returns the bytes that a layer makes of one micro-batch, which a stage sends to the next.
inline double layer_output_bytes(const scaling::Job& job) {
  return job.tokens * static_cast<double>(job.width) * job.bytes.value;
}

/// The seconds of each pass of one micro-batch through one stage.
struct PassTimes {
  double forward = 0;
  double backward = 0;
  double weights = 0;
  /// A rank waits this long for sharded gradients after each backward pass.
  double reduction = 0;
};

/// The weights' gradients are half of the backward pass, and need none of a tensor group's `sums`.
inline PassTimes pass_times(const scaling::Job& job, double forward, double backward, double sums) {
  const double weights = puts_off_weights(job) ? backward / 2 : 0;
  return {forward + sums, backward - weights + sums, weights};
}

/// Models the links between the ranks of a pipeline, which are `stride` apart in the world.
class PipelineLinks {
 public:
  PipelineLinks(const scaling::Network& network, std::int64_t stride)
      : network_{network}, stride_{stride} {
    const std::int64_t senders = std::min<std::int64_t>(stride, network.ranks_per_node);
    network_.between.bandwidth /= static_cast<double>(senders);
  }

  /// Returns whether two ranks are on different nodes in any of the job's pipelines.
  [[nodiscard]] bool are_apart(std::int64_t one, std::int64_t other) const {
    const std::int64_t first = std::min(one, other) * stride_;
    const std::int64_t last = (std::max(one, other) + 1) * stride_ - 1;
    return one != other && first / network_.ranks_per_node != last / network_.ranks_per_node;
  }

  /// Returns whether the replicas of a stage are on different nodes.
  [[nodiscard]] bool are_replicas_apart() const { return stride_ > network_.ranks_per_node; }

  /// Returns the link as one pipeline has it. The pipelines of a node share the node's link.
  [[nodiscard]] scaling::Link between(std::int64_t one, std::int64_t other) const {
    if (one == other) return {.bandwidth = std::numeric_limits<double>::max()};
    return are_apart(one, other) ? network_.between : network_.within;
  }

 private:
  scaling::Network network_;
  std::int64_t stride_;
};

/// Runs a pipeline's schedule on a simulated clock. A pass starts when its rank is free and its
/// input has arrived. It sends at its end, and a rank's link carries one message at a time.
class PipelineSimulation {
 public:
  /// Without `links`, messages take no time.
  PipelineSimulation(const scaling::Job& job, const PassTimes& times, const PipelineLinks* links,
                     std::int64_t micro_batches)
      : times_{times},
        links_{links},
        bytes_{layer_output_bytes(job)},
        stages_{stages_of(job)},
        arrivals_(static_cast<std::size_t>(2 * stages_ * micro_batches), not_sent) {
    for (std::int64_t rank = 0; rank < job.pipeline; ++rank)
      ranks_.push_back({actions_of(job, rank, micro_batches)});
  }

  /// Returns when each rank ends its last pass.
  [[nodiscard]] std::vector<double> run() {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (Rank& rank : ranks_) {
        for (; rank.next < rank.actions.size() && try_next(rank); ++rank.next) has_moved = true;
      }
    }
    std::vector<double> ends;
    ends.reserve(ranks_.size());
    for (const Rank& rank : ranks_) ends.push_back(rank.now);
    return ends;
  }

 private:
  using Kind = PipelineAction::Kind;
  static constexpr double not_sent = -1;

  struct Rank {
    std::vector<PipelineAction> actions;
    std::size_t next = 0;
    double now = 0;
    /// These say when its links within the node and to other nodes are free.
    std::array<double, 2> link_free{};
  };

  /// Runs the rank's next pass, or returns false if its input has not been sent.
  bool try_next(Rank& rank) {
    const PipelineAction& action = rank.actions[rank.next];
    if (action.kind == Kind::weights) {
      rank.now += times_.weights;
      return true;
    }
    const bool is_forward = action.kind == Kind::forward;
    const int direction = is_forward ? 1 : -1;
    const double input = has_stage(action.stage - direction) ? arrival(action, action.stage) : 0;
    if (input < 0) return false;
    rank.now = std::max(rank.now, input) + (is_forward ? times_.forward : times_.backward);
    const int target = action.stage + direction;
    const double sent = has_stage(target) ? send(rank, action.stage, target) : 0;
    const double delay = is_forward ? 0 : reduce(rank);
    if (has_stage(target)) arrival(action, target) = sent + delay;
    return true;
  }

  /// Waits for the reduction after a backward pass. While it shares a link with the rank's
  /// messages, both move at half speed. Returns the delay that this causes to each.
  double reduce(Rank& rank) const {
    if (links_ == nullptr) return 0;
    double& link_free = rank.link_free.at(links_->are_replicas_apart() ? 1 : 0);
    const double delay = std::clamp(link_free - rank.now, 0.0, times_.reduction);
    link_free += delay;
    rank.now += times_.reduction + delay;
    return delay;
  }

  /// Returns when a message that the rank sends now will arrive.
  double send(Rank& rank, int stage, int target) const {
    if (links_ == nullptr) return rank.now;
    const std::int64_t from = stage % std::ssize(ranks_);
    const std::int64_t to = target % std::ssize(ranks_);
    const scaling::Link link = links_->between(from, to);
    double& link_free = rank.link_free.at(links_->are_apart(from, to) ? 1 : 0);
    link_free = std::max(link_free, rank.now) + bytes_ / link.bandwidth;
    return link_free + link.latency.count();
  }

  [[nodiscard]] bool has_stage(int stage) const { return stage >= 0 && stage < stages_; }

  double& arrival(const PipelineAction& action, int stage) {
    const std::int64_t pass = action.micro_batch * stages_ + stage;
    return arrivals_[static_cast<std::size_t>(2 * pass + (action.kind == Kind::forward ? 0 : 1))];
  }

  PassTimes times_;
  const PipelineLinks* links_;
  double bytes_;
  std::int64_t stages_;
  std::vector<double> arrivals_;
  std::vector<Rank> ranks_;
};

/// Returns when each rank of a pipeline ends its last pass. A long schedule repeats itself, so its
/// time is extrapolated from two shorter ones.
inline std::vector<double> ends_of_passes(const scaling::Job& job, const PassTimes& times,
                                          const PipelineLinks* links) {
  const auto simulate = [&](std::int64_t micro_batches) {
    return PipelineSimulation{job, times, links, micro_batches}.run();
  };
  const std::int64_t period = 4 * job.pipeline;
  if (job.micro_batches <= 4 * period) return simulate(job.micro_batches);
  const std::int64_t longer = 2 * period + job.micro_batches % job.pipeline;
  const std::vector<double> shorter = simulate(longer - period);
  std::vector<double> ends = simulate(longer);
  const double rest = static_cast<double>(job.micro_batches - longer) / static_cast<double>(period);
  const double added = rest * (ends.front() - shorter.front());
  for (double& end : ends) end += added;
  return ends;
}

}  // namespace ddp::detail
