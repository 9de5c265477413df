#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/trainer_setup.hpp"
#include "ddp/step/unused_tensors.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The message in which the ranks agree on an update. It holds the loss, the count, the rate, the
/// limit on the norm, the optimizer's coefficients, the unused tensors, and fingerprints of what
/// must be alike on all ranks.
class StepPlan {
 public:
  struct Fingerprints {
    std::uint64_t samplers = 0;
    std::uint64_t values = 0;
    /// The values are compared within each run of this many ranks, which hold the same stages.
    int ranks_alike = std::numeric_limits<int>::max();
  };

  /// How long a rank has worked on a pipeline's passes, and how long they took with their waits.
  struct PipelineTimes {
    Seconds busy{};
    Seconds elapsed{};
  };

  /// Fills in this rank's settings for the update that follows `steps` others. Throws if one is
  /// bad.
  void propose(std::int64_t steps, const AnyPolicies& policies,
               std::span<const OptimizerKernels> groups, const UnusedTensors& tensors) {
    const double factor = policies.schedule_factor(steps);
    const double limit = policies.max_norm();
    for (std::size_t group = 0; group < groups.size(); ++group)
      require_non_negative("the optimizer's lr", policies.lr(group));
    require_non_negative("the schedule's factor", factor);
    if (is_nan(limit) || limit <= 0) throw_error("the clipping norm must be above 0, not ", limit);

    numbers_.assign(first_coefficient, 0);
    coefficient_groups_.clear();
    numbers_[rate] = policies.lr(0) * factor;
    numbers_[norm_limit] = limit;
    for (const auto& [group, options, missed] : tensors.rows()) {
      const UpdateContext context{
          steps + 1 - missed, policies.lr(group) * factor * options.lr_scale, options.weight_decay};
      numbers_.resize(numbers_.size() + groups[group].coefficients);
      if (groups.size() > 1) coefficient_groups_.resize(numbers_.size(), group);
      const std::span<double> own = std::span{numbers_}.last(groups[group].coefficients);
      policies.coefficients(group, context, own);
      for (const double coefficient : own) {
        if (!is_finite(coefficient))
          throw_error("the optimizer gave the coefficient ", coefficient);
      }
    }
    first_unused_ = numbers_.size();
    for (const std::size_t tensor : tensors.unused())
      numbers_.push_back(static_cast<double>(tensor));
  }

  /// Collective. Sums the ranks' losses, and adopts rank 0's settings, since `pow` and `cos` differ
  /// in their last bits between processors and the replicas would diverge. Settings that differ by
  /// more than that fail the job.
  void agree(World& world, const Call& call, const Loss& own, bool wants_norms,
             const Fingerprints& fingerprints, const PipelineTimes& times) {
    numbers_[busy] = times.busy.count();
    numbers_[elapsed] = times.elapsed.count();
    numbers_[loss_sum] = own.sum;
    numbers_[loss_count] = own.count;
    numbers_[requests_for_norms] = wants_norms ? 1 : 0;
    numbers_[samplers] = static_cast<double>(fingerprints.samplers >> 12U);
    numbers_[values] = static_cast<double>(fingerprints.values >> 12U);
    const auto agreed = control_plane_of(world).combine(
        call, std::as_bytes(std::span{numbers_}),
        [&](Bytes& total, int rank, std::span<const std::byte> part) {
          fold(total, rank, part, supervisor_of(world));
          if (rank % fingerprints.ranks_alike == 0)
            numbers_[values] = read_as<double>(part, values);
          if (read_as<double>(part, values) != numbers_[values])
            copy_bytes(bytes_of(-1.0), &total[values * sizeof(double)]);
        });
    numbers_.resize(agreed.size() / sizeof(double));
    copy_bytes(agreed, numbers_.data());
    unused_.clear();
    for (const double tensor : std::span{numbers_}.subspan(first_unused_))
      unused_.push_back(static_cast<std::size_t>(tensor));
  }

  [[nodiscard]] Loss total() const { return {numbers_[loss_sum], numbers_[loss_count]}; }
  /// Returns whether an observer of any rank wants the norm of each tensor.
  [[nodiscard]] bool wants_norms() const { return numbers_[requests_for_norms] > 0; }
  /// Returns the share of the ranks' time in a pipeline's passes that they have spent waiting.
  [[nodiscard]] double idle_share(int ranks) const {
    return numbers_[elapsed] > 0 ? 1 - numbers_[busy] / (ranks * numbers_[elapsed]) : 0;
  }
  [[nodiscard]] bool do_samplers_differ() const { return numbers_[samplers] < 0; }
  [[nodiscard]] bool do_values_differ() const { return numbers_[values] < 0; }
  [[nodiscard]] double lr() const { return numbers_[rate]; }
  [[nodiscard]] double max_norm() const { return numbers_[norm_limit]; }
  /// Returns the coefficients of each row in turn.
  [[nodiscard]] std::span<const double> coefficients() const {
    return std::span{numbers_}.first(first_unused_).subspan(first_coefficient);
  }
  /// Returns the tensors that no rank has used.
  [[nodiscard]] std::span<const std::size_t> unused() const { return unused_; }

  [[nodiscard]] StepReport report(const Decision& decision, float loss_scale) const {
    const auto [sum, count] = total();
    return {.loss = count > 0 ? sum / count : 0,
            .count = count,
            .grad_norm = decision.grad_norm,
            .lr = lr(),
            .loss_scale = loss_scale,
            .updated = decision.update};
  }

 private:
  enum Index : std::uint8_t {
    loss_sum,
    loss_count,
    requests_for_norms,
    busy,
    elapsed,
    samplers,
    values,
    rate,
    norm_limit,
    first_coefficient
  };

  void fold(Bytes& total, int rank, std::span<const std::byte> part, Supervisor& supervisor) const {
    if (part.size() < first_unused_ * sizeof(double))
      throw_error(supervisor.topology().describe(rank), " sent too few coefficients");
    keep_common_unused(total, part);
    for (std::size_t i = 0; i < first_unused_; ++i) {
      const auto ours = read_as<double>(total, i);
      const auto theirs = read_as<double>(part, i);
      if (i < samplers) {
        copy_bytes(bytes_of(i == elapsed ? std::max(ours, theirs) : ours + theirs),
                   &total[i * sizeof(double)]);
      } else if (i == samplers) {
        if (ours != theirs) copy_bytes(bytes_of(-1.0), &total[i * sizeof(double)]);
      } else if (i >= rate && !nearly_equal(ours, theirs)) {
        supervisor.fail(concat("the ranks differ: ", name_of(i), " is ", ours, " on ",
                               supervisor.topology().describe(0), ", but ", theirs, " on ",
                               supervisor.topology().describe(rank)));
      }
    }
  }

  /// Intersects the two lists of unused tensors, which are sorted.
  void keep_common_unused(Bytes& total, std::span<const std::byte> part) const {
    const std::size_t end = part.size() / sizeof(double);
    std::size_t kept = first_unused_;
    for (std::size_t i = kept, j = kept; i < total.size() / sizeof(double); ++i) {
      const auto tensor = read_as<double>(total, i);
      while (j < end && read_as<double>(part, j) < tensor) ++j;
      if (j < end && read_as<double>(part, j) == tensor)
        copy_bytes(bytes_of(tensor), &total[sizeof(double) * kept++]);
    }
    total.resize(kept * sizeof(double));
  }

  static bool nearly_equal(double a, double b) {
    constexpr double relative = 1e-9;
    constexpr double absolute = 1e-14;  // Digits cancel near the end of a cosine.
    return a == b || std::abs(a - b) <= relative * std::min(std::abs(a), std::abs(b)) + absolute;
  }

  [[nodiscard]] std::string name_of(std::size_t index) const {
    if (index == rate) return "the learning rate (lr)";
    if (index == norm_limit) return "the clipping norm";
    return concat(
        "a coefficient of the optimizer",
        coefficient_groups_.empty() ? "" : concat(" of group ", coefficient_groups_[index]),
        ", which follows from its lr and its other settings,");
  }

  std::vector<double> numbers_;
  std::vector<std::size_t> coefficient_groups_;  // It is indexed alike, and is empty for one group.
  std::size_t first_unused_ = 0;
  std::vector<std::size_t> unused_;
};

}  // namespace ddp::detail
