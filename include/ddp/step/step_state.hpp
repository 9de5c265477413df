#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/error.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/loss_scale.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/reproducible_sum.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/trainer_setup.hpp"
#include "ddp/step/unused_tensors.hpp"

namespace ddp::detail {

/// The numbers of a trainer that live on the host: the counts of steps, the loss scale, this step's
/// losses, and the plan on which the ranks agree.
class StepState {
 public:
  static constexpr int max_non_finite_steps = 100;
  static constexpr int max_idle_steps = 1000;

  /// Throws if a setting is out of range. `tensors` must outlive it.
  StepState(const TrainerSetup& setup, std::span<const TensorInfo> tensors)
      : groups_{setup.optimizers},
        average_decay_{setup.average_decay},
        loss_scale_{setup.loss_scaling},
        frozen_{tensors},
        unused_{tensors, groups_, frozen_} {
    loss_scale_.validate();
    if (average_decay_) require_fraction("the decay of ddp::Ema", *average_decay_);
    if (setup.reproducible) reproducible_.emplace(*setup.reproducible).validate();
  }

  /// Returns the settings that must be alike on every rank, as lines of text.
  [[nodiscard]] std::string describe() const {
    return loss_scale_.describe() + (reproducible_ ? reproducible_->describe() : "") +
           (average_decay_ ? concat("an average with the decay ", *average_decay_, "\n") : "");
  }

  /// Returns the number of updates so far.
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  /// Returns how many closures this rank has run since the last step ended.
  [[nodiscard]] std::int64_t closures() const { return closures_; }
  /// Returns whether the gradients hold micro-batches that no step has applied yet.
  [[nodiscard]] bool is_accumulating() const { return closures_ > 0 || is_reduced_; }
  /// Returns whether the program has called `reduce`, and has yet to call `step` or `skip`.
  [[nodiscard]] bool is_reduced() const { return is_reduced_; }
  void set_reduced() { is_reduced_ = true; }
  /// Makes this step measure the norm of each tensor, on all ranks.
  void request_norms() { wants_norms_ = true; }
  /// Each step that is not finite raises this by one, and each update lowers it.
  [[nodiscard]] int non_finite_steps() const { return non_finite_steps_; }
  [[nodiscard]] const LossScale& loss_scale() const { return loss_scale_; }
  /// Returns the factor by which the reduced gradient exceeds the true sum.
  [[nodiscard]] double gradient_scale() const {
    return reproducible_ ? reproducible_->gradient_scale() : loss_scale_.value();
  }
  /// Returns the factor by which the reduced gradient exceeds the mean.
  [[nodiscard]] double divisor() const { return plan_.total().count * gradient_scale(); }
  /// Returns null unless the summation is `Reproducible`.
  [[nodiscard]] const ReproducibleSum* reproducible() const {
    return reproducible_ ? &*reproducible_ : nullptr;
  }
  [[nodiscard]] bool averages() const { return average_decay_.has_value(); }
  [[nodiscard]] FrozenTensors& frozen() { return frozen_; }
  [[nodiscard]] UnusedTensors& unused() { return unused_; }
  [[nodiscard]] const StepPlan& plan() const { return plan_; }
  [[nodiscard]] StepReport report(const Decision& decision) const {
    return plan_.report(decision, loss_scale_.value());
  }

  /// Counts a closure that has returned.
  void add(const Loss& loss) {
    if (!is_non_negative(loss.count))
      throw_error("a loss's count must be finite and at least 0, not ", double{loss.count});
    ++closures_;
    if (reproducible_) reproducible_->add(loss);
    loss_.sum += loss.sum;
    loss_.count += loss.count;
  }

  /// Counts a closure whose loss another stage reports.
  void add_without_loss() { ++closures_; }

  void set_pipeline_times(const StepPlan::PipelineTimes& times) { pipeline_times_ = times; }

  /// Returns the sum of this rank's closures in the step.
  [[nodiscard]] const Loss& own_loss() const { return loss_; }

  /// Leaves the loss out of the step's, since another rank of the tensor group has the same.
  void forget_loss() {
    loss_ = {};
    if (reproducible_) reproducible_->forget_losses();
  }

  /// Counts a pass for a closure's late gradients, which add a term to each fixed-point sum.
  void add_late_pass() {
    if (reproducible_) reproducible_->add({});
  }

  /// Asks the policies for this rank's settings of the next update. Throws if one is bad.
  void propose(const AnyPolicies& policies) { plan_.propose(steps_, policies, groups_, unused_); }

  /// Collective. Sums the losses over the ranks, and makes `plan` the same on all.
  void agree(World& world, const Call& call, const StepPlan::Fingerprints& fingerprints) {
    if (reproducible_ && !is_reduced_) loss_ = reproducible_->take_loss(world, call);
    plan_.agree(world, call, loss_, wants_norms_, fingerprints, pipeline_times_);
  }

  /// Collective. Fails the job if the ranks have proposed different settings for the first step.
  void compare_settings(World& world, const Call& call) {
    plan_.agree(world, call, {}, /*wants_norms=*/false, {}, {});
  }

  /// Ends the step. All ranks have the same decision, so all throw if one does.
  void close(const Decision& decision) {
    loss_scale_.follow(decision);
    unused_.end_step(decision.update);
    closures_ = 0;
    loss_ = {};
    pipeline_times_ = {};
    is_reduced_ = wants_norms_ = false;
    if (decision.update) {
      ++steps_;
      non_finite_steps_ = std::max(0, non_finite_steps_ - 1);
      idle_steps_ = 0;
    } else if (!is_finite(decision.grad_norm)) {
      if (++non_finite_steps_ < max_non_finite_steps) return;
      throw_error("the gradient has been non-finite in ", non_finite_steps_,
                  " more of the recent steps than it has been finite, by update ", steps_,
                  "; lower the learning rate, or check the data");
    } else if (++idle_steps_ >= max_idle_steps) {
      if (plan_.total().count > 0)
        throw_error(idle_steps_,
                    " steps in a row have been skipped; check the condition of skip()");
      throw_error(idle_steps_,
                  " steps in a row have had a count of 0; a closure must return the "
                  "number of its samples, and a loop must end when report.count is 0");
    }
  }

  void emit(const Scope& scope) {
    const StateVisitor visit = visitor_in(scope);
    visit("steps", steps_);
    visit("non_finite_steps", non_finite_steps_);
    visit("", loss_scale_);
    if (reproducible_) {
      reproducible_->emit(scope);
    } else if (!scope.is_saving()) {
      // Reads the exponent that `Reproducible` may have saved, which would otherwise be left over.
      static_cast<void>(scope.save_or_load_optional(ReproducibleSum::exponent_entry, 0));
    }
    unused_.emit(scope);
  }

 private:
  std::span<const OptimizerKernels> groups_;
  std::optional<double> average_decay_;
  std::int64_t steps_ = 0;
  std::int64_t closures_ = 0;
  int non_finite_steps_ = 0;
  int idle_steps_ = 0;  // The finite steps without an update since the last one with.
  bool is_reduced_ = false;
  bool wants_norms_ = false;
  Loss loss_;
  StepPlan::PipelineTimes pipeline_times_;
  LossScale loss_scale_;
  std::optional<ReproducibleSum> reproducible_;
  FrozenTensors frozen_;
  UnusedTensors unused_;
  StepPlan plan_;
};

}  // namespace ddp::detail
