#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/divergence.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/checks/checksums.hpp"
#include "ddp/step/checks/sampler_check.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/step_state.hpp"
#include "ddp/step/store/overlapped_gather.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// The checks that compare the ranks. A step's one message carries fingerprints, so all ranks learn
/// together that something differs, and only then spend more messages on naming it.
class StepChecks {
 public:
  StepChecks(const StepContext& context, StepState& state)
      : world_{context.world},
        all_ranks_{context.all_ranks},
        tensor_group_{context.tensor_group},
        pipeline_group_{context.pipeline_group},
        state_{&state},
        samplers_{supervisor_of(*world_).samplers()},
        stray_batches_{count_stray_batches()} {}

  [[nodiscard]] const CheckLevel& level() const { return level_; }
  [[nodiscard]] SamplerCheck& samplers() { return samplers_; }

  /// Leaves out the full checks of the first steps, which this process's job has passed before.
  void continue_from(std::int64_t steps) { begun_ = std::max(begun_, steps); }

  void begin_step(Replica& replica) {
    level_.step = begun_++;
    level_.reads_all = level_.step < reads_all_until_;
    replica.reducer().check().begin_step(level_);
  }

  /// Call it once the gradients are reduced. It is collective over the tensor group, on which it
  /// makes the unmarked gradients equal.
  StepPlan::Fingerprints take_fingerprints(Replica& replica) {
    samplers_.note_step();
    if (all_ranks_->size() == 1) return {};
    const bool has_replicas = world_->size() > 1 && !replica.context().stage.shards_values;
    std::uint64_t values = has_replicas ? replica.value_check().sample(level_) : 0;
    require_no_stray_sampler();
    if (UnsplitTensors* unsplit = replica.unsplit_tensors()) {
      const bool measures = replica.reducer().first_norm().has_measured();
      values = unsplit->compare({state_->own_loss(), values, measures ? 1U : 0U}, level_);
    }
    return {samplers_.fingerprint(), values, world_->size() * replica.context().tensor_ranks()};
  }

  /// Collective. Throws on every rank if the agreed plan shows a mistake.
  void verify(const Replica& replica) const {
    const StepPlan& plan = state_->plan();
    const StepContext& context = replica.context();
    if (plan.do_samplers_differ())
      require_same_text(*all_ranks_, context.call("step"), samplers_.describe());
    if (plan.do_values_differ()) throw_divergence(replica);
    if (level_.step == 0 &&
        world_->size() > 1) {  // Constants may be large, so they are compared once.
      const auto constants = checksums_of_buffers(
          *context.table, *context.backend, [](const TensorInfo& any) { return any.is_constant; });
      if (!constants.empty()) require_equal_checksums(*world_, constants, state_->steps());
    }
    if (tensor_group_ != nullptr && level_.is_full_check())
      replica.unsplit_tensors()->require_equal_buffers(/*with_constants=*/level_.step == 0);
    if (const TiedTensors* tied = replica.tied_tensors(); tied != nullptr && level_.is_full_check())
      tied->require_equal();

    const auto [sum, count] = plan.total();
    if (count == 0 && sum != 0 && is_finite(sum))
      throw CommonError{
          "a step has a loss but no count; return ddp::Loss{.sum = ..., .count = the number of "
          "samples}"};
    if (count == 0 || !are_all_unused() || state_->unused().trained_tensors() == 0) return;
    for (FrameworkHook* hook : context.table->hooks()) {
      if (hook->is_frozen()) continue;
      throw_error(
          "no parameter has got a gradient in this step; call backward() inside the closure, and "
          "once for each trainer");
    }
  }

  /// Collective. Call it before a save, to which each rank gives a part of the values.
  void require_equal_replicas(Replica& replica) const {
    if (const UnsplitTensors* unsplit = replica.unsplit_tensors()) {
      unsplit->require_equal_values(state_->steps());
      unsplit->require_equal_buffers(/*with_constants=*/false);
    }
    if (const TiedTensors* tied = replica.tied_tensors()) tied->require_equal();
    if (replica.context().stage.shards_values || world_->size() == 1) return;
    // A CPU takes checksums several times as fast as fingerprints.
    if (replica.context().backend->space().gpu() == MemorySpace::host)
      return require_equal_values(replica);
    const std::vector<std::uint64_t> all = world_->all_gather(replica.value_check().take_whole());
    if (all_ranks_->max(std::count(all.begin(), all.end(), all.front()) != std::ssize(all)))
      throw_divergence(replica);
  }

  /// Collective, after a step that was not finite. Rank 0 warns, and names the tensor.
  void report_skip(Replica& replica, bool overlaps_gather) {
    GradientCheck& check = replica.reducer().check();
    const StepContext& context = replica.context();
    std::string cause = describe_first(context, check.find_non_finite(), /*names_rank=*/true);
    if (cause.empty()) {
      // The sample has missed it, and the sum has since replaced each rank's own gradient.
      reads_all_until_ = begun_ + 100;
      for (const Bucket& bucket : context.buckets()) {
        for (const Slot& slot : bucket.slots) {
          if (!bucket.format.is_fixed_point() && !state_->frozen().is_frozen(slot.tensor))
            check.note_reduced(slot, replica.store().gradients().reduced(slot));
        }
      }
      cause = describe_first(context, check.find_non_finite(), /*names_rank=*/false);
    }
    if (cause.empty()) cause = "the gradient or its norm is not finite";
    if (overlaps_gather && OverlappedGather::is_possible(context))
      cause += "; under overlap_gather, a span kept from an earlier step reads NaNs";
    if (all_ranks_->rank() == 0)
      warn(concat("skipping step ", state_->steps() + 1, ", since ", cause));
  }

  /// Throws if the first steps all have a loss but no gradient, which means that the backward pass
  /// does not reach the model.
  void require_gradient(const StepReport& report) {
    constexpr int patience = 10;
    if (!report.updated || are_all_unused() || has_had_gradient_) return;
    has_had_gradient_ = report.grad_norm != 0;
    if (has_had_gradient_ || report.loss == 0 || ++steps_without_gradient_ < patience) return;
    throw CommonError{
        concat("the first ", patience,
               " steps have had a loss, but a gradient of exactly 0; run the backward pass inside "
               "the closure, on the model that the trainer was given")};
  }

 private:
  [[nodiscard]] bool are_all_unused() const {
    return state_->plan().unused().size() == state_->unused().trained_tensors();
  }

  /// Returns the batches of samplers that give the ranks of one replica different samples.
  [[nodiscard]] std::int64_t count_stray_batches() const {
    std::int64_t batches = 0;
    for (const World* other : {all_ranks_, tensor_group_, pipeline_group_}) {
      if (other != nullptr && other != world_)
        batches += supervisor_of(*other).samplers().batches();
    }
    return batches;
  }

  void require_no_stray_sampler() const {
    if (count_stray_batches() == stray_batches_ || supervisor_of(*world_).samplers().batches() > 0)
      return;
    throw CommonError{
        "the ranks of a tensor group or a pipeline need the same samples; build the ddp::Sampler "
        "on mesh.data()"};
  }

  /// Collective. If one data group has diverged, the others throw too.
  void require_equal_values(const Replica& replica) const {
    const auto compare = [&] {
      require_equal_checksums(*world_, replica.checksums(), state_->steps());
    };
    if (world_ == all_ranks_) return compare();
    run_on_all_ranks(*all_ranks_, replica.context().call("step"), compare);
  }

  /// Collective.
  [[noreturn]] void throw_divergence(const Replica& replica) const {
    require_equal_values(replica);
    if (tensor_group_ != nullptr) replica.unsplit_tensors()->throw_mistake(state_->steps());
    throw CommonError{
        concat("the ranks' values differed before step ", state_->steps(), divergence_advice)};
  }

  /// Collective. Describes the tensor of the lowest rank that has found one which is not finite.
  [[nodiscard]] std::string describe_first(const StepContext& context,
                                           std::optional<std::size_t> own, bool names_rank) const {
    for (int rank = 0; const std::size_t number : all_ranks_->all_gather(own ? *own + 1 : 0)) {
      if (number > 0) {
        return concat("the gradient of ", Quoted{context.table->tensors()[number - 1].name},
                      " is not finite ",
                      names_rank ? "on " + supervisor_of(*all_ranks_).topology().describe(rank)
                                 : "when summed over the ranks");
      }
      ++rank;
    }
    return {};
  }

  // These four are as in `StepContext`.
  World* world_;
  World* all_ranks_;
  World* tensor_group_;
  World* pipeline_group_;
  StepState* state_;
  SamplerCheck samplers_;
  std::int64_t stray_batches_;
  CheckLevel level_;
  std::int64_t begun_ = 0;
  std::int64_t reads_all_until_ = 0;
  int steps_without_gradient_ = 0;
  bool has_had_gradient_ = false;
};

}  // namespace ddp::detail
