#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/policy/clipping/concept.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/optimizer/hyperparameter.hpp"
#include "ddp/policy/schedule/concept.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/star.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The numbers of one update that the host knows: the loss, the count, the rate, the limit on the
/// norm and the optimizer's coefficients. They are one array, so that the ranks agree on all of
/// them in one message.
class StepPlan {
 public:
  /// This rank's proposal for the update that follows `steps` others. Throws on a bad setting.
  template <Optimizer O, SchedulePolicy S, Clipping C>
  void propose(std::int64_t steps, const O& optimizer, const S& schedule, const C& clipping,
               std::span<const ParameterOptions> groups) {
    const double factor = schedule.factor(steps);
    const double limit = clipping.max_norm();
    require_non_negative("the optimizer's lr", optimizer.lr);
    require_non_negative("the schedule's factor", factor);
    if (is_nan(limit) || limit <= 0) throw_error("the clipping norm must be above 0, not ", limit);

    numbers_.assign(first_coefficient, 0);
    numbers_[rate] = optimizer.lr * factor;
    numbers_[norm_limit] = limit;
    for (const ParameterOptions& group : groups) {
      const UpdateContext context{steps + 1, lr() * group.lr_scale, group.weight_decay};
      for (const double coefficient : optimizer.coefficients(context)) {
        if (!is_finite(coefficient))
          throw_error("the optimizer gave the coefficient ", coefficient);
        numbers_.push_back(coefficient);
      }
    }
  }

  /// Collective. Sums the ranks' losses, and adopts rank 0's settings: `pow` and `cos` differ in
  /// their last bits between processors, which would part the replicas. Settings that differ by
  /// more than that fail the job.
  void agree(World& world, const Call& call, const Loss& own) {
    numbers_[loss_sum] = own.sum;
    numbers_[loss_count] = own.count;
    const auto agreed = star_of(world).combine(
        call, std::as_bytes(std::span{numbers_}),
        [&](Bytes& total, int rank, auto part) { fold(total, rank, part, supervisor_of(world)); });
    copy_bytes(agreed, numbers_.data());
  }

  [[nodiscard]] Loss total() const { return {numbers_[loss_sum], numbers_[loss_count]}; }
  [[nodiscard]] double lr() const { return numbers_[rate]; }
  [[nodiscard]] double max_norm() const { return numbers_[norm_limit]; }
  /// Those of each group in turn.
  [[nodiscard]] std::span<const double> coefficients() const {
    return std::span{numbers_}.subspan(first_coefficient);
  }

 private:
  enum Index : std::uint8_t { loss_sum, loss_count, rate, norm_limit, first_coefficient };

  static void fold(Bytes& total, int rank, std::span<const std::byte> part,
                   Supervisor& supervisor) {
    for (std::size_t i = 0; i < total.size() / sizeof(double); ++i) {
      const auto ours = read_as<double>(total, i);
      const auto theirs = read_as<double>(part, i);
      if (i < rate) {
        copy_bytes(bytes_of(ours + theirs), &total[i * sizeof(double)]);
      } else if (!nearly_equal(ours, theirs)) {
        supervisor.fail(concat("the ranks differ: ", name_of(i), " is ", ours, " on ",
                               supervisor.topology().describe(0), ", but ", theirs, " on ",
                               supervisor.topology().describe(rank)));
      }
    }
  }

  static bool nearly_equal(double a, double b) {
    constexpr double relative = 1e-9;
    constexpr double absolute = 1e-14;  // For a cosine near its end, where digits cancel.
    return a == b || std::abs(a - b) <= relative * std::min(std::abs(a), std::abs(b)) + absolute;
  }

  static std::string_view name_of(std::size_t index) {
    if (index == rate) return "the learning rate (lr)";
    return index == norm_limit ? "the clipping norm" : "a coefficient of the optimizer";
  }

  std::vector<double> numbers_;
};

}  // namespace ddp::detail
