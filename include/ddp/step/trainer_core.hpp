#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/step/any_communicator.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/forward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/trainer_setup.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

class Average;
class BucketLayout;
class BucketTuner;
class Buffers;
class CallGuard;
class CollectiveQueue;
class Mailbox;
class ParameterTable;
class Replica;
class ScheduleCache;
class SharedUpdate;
class StepChecks;
class StepState;

/// Collective. Builds the `ParameterStore` of a `Sharding` policy. It is a template so that a
/// header-only program compiles only the stage that it uses.
template <class Stage>
std::unique_ptr<ParameterStore> make_store(const StepContext& context,
                                           const FixedPointSum* fixed_point);

/// All of a `Trainer` that does not depend on the types of its model and its policies.
/// `Trainer::finish_step` calls the phases of a step in their order.
class TrainerCore {
 public:
  /// Collective. Throws on every rank if the model or a setting is wrong, or differs between ranks.
  /// The ranks and `policies` must outlive it.
  DDP_DECL TrainerCore(const Placement& placement, const AnyPolicies& policies,
                       const TrainerSetup& setup,
                       FunctionRef<std::unique_ptr<AnyCommunicator>()> make_communicator);
  TrainerCore(const TrainerCore&) = delete;
  TrainerCore& operator=(const TrainerCore&) = delete;
  DDP_DECL ~TrainerCore();

  /// Runs some of the phases below, and counts their time as `activity`. If one throws, every rank
  /// does.
  DDP_DECL void within_step(Activity activity, FunctionRef<void()> phases);

  /// Returns false if the step has begun already, in an earlier `accumulate`.
  DDP_DECL bool begin_step();
  /// Measures what observers and the bucket tuner need in the step that has just begun.
  DDP_DECL void measure(const StepNeeds& needs);
  /// Runs a closure through the `Reducer`, which starts each bucket's reduction.
  DDP_DECL void run_closure(FunctionRef<Loss(Backward&)> closure, bool is_last);
  /// Collective. Runs all passes of a pipeline. Returns whether one of them was a last closure.
  DDP_DECL bool run_pipeline(std::int64_t micro_batches, ForwardFunction forward);
  /// Collective. Reduces the buckets that are left, and broadcasts the model's buffers.
  DDP_DECL void finish_reduction(bool has_run_last);
  /// Collective. Exchanges the step's `StepPlan`, and throws if it shows that ranks differ. `name`
  /// is the program's call.
  DDP_DECL void agree_on_plan(CallName name);
  /// Collective. Computes the norm, and runs the optimizers' fused kernels on this rank's shard.
  DDP_DECL void update();
  /// Collective. Takes the place of `update` if a group has a `TensorOptimizer`. If the step is
  /// not skipped, `finish` follows the last tensor.
  DDP_DECL void update_with_tensors(FunctionRef<void(const AnyWholeTensor&)> update_tensor,
                                    FunctionRef<void()> finish);
  /// Runs a framework's optimizer, whose work goes on the framework's stream.
  DDP_DECL void run_in_framework(FunctionRef<void()> task) const;
  /// Collective. Gathers the shards if the stage of ZeRO needs that, and waits for the device.
  DDP_DECL void finish_update();

  /// Collective. Takes the place of the update in `reduce`: it computes the norm, and leaves the
  /// step open. The step goes on with `agree_on_plan`, and then an update or `drop_gradient`.
  DDP_DECL StepReport pause_before_update();
  /// Returns whether the step is open after `pause_before_update`.
  [[nodiscard]] DDP_DECL bool is_reduced() const;
  /// Collective. Takes the place of the update in `skip`.
  DDP_DECL void drop_gradient();

  // These follow `within_step`, since the step has had its effect even if a peer is lost now.

  /// Counts the step, adapts the loss scale, and commits the state of an elastic job.
  DDP_DECL StepReport end_step();
  /// Passes the step's measurements to `notify`, and to the bucket tuner.
  DDP_DECL void observe(const StepReport& report, FunctionRef<void(const FinishedStep&)> notify);
  /// Collective. Once the bucket policy has seen enough steps, moves to the buckets that it plans.
  DDP_DECL void tune_buckets();

  // These do the work of the trainer's functions of the same names.

  DDP_DECL void values_changed();
  DDP_DECL void broadcast_buffers();
  DDP_DECL void set_frozen(const Selector& selector, bool is_frozen);
  [[nodiscard]] DDP_DECL std::map<std::string, double> gradient_norms();
  DDP_DECL void with_values(ValueGatherer::List list, FunctionRef<void()> body);
  DDP_DECL void evaluate(FunctionRef<void()> body);
  DDP_DECL Loss evaluate(std::int64_t micro_batches, ForwardFunction forward);
  DDP_DECL void with_average(FunctionRef<void()> body);
  [[nodiscard]] DDP_DECL std::int64_t steps() const;
  [[nodiscard]] DDP_DECL MemoryReport memory() const;
  [[nodiscard]] DDP_DECL AnyCommunicator& communicator() const;

  /// Waits for the values that `overlap_gather` has left in flight. Any thread may call it.
  DDP_DECL void await_gather() const;
  /// Turns `overlap_gather` off, for a program that may use the communicator between steps.
  DDP_DECL void stop_overlapping_gathers();

  /// Lists all sharded values, for `with_values`.
  DDP_DECL void for_each_shard_handle(FunctionRef<void(const ShardHandle&)> action) const;

  /// Returns the state for a checkpoint or a snapshot. `emit` must call `emit_state`.
  DDP_DECL StateDict state_dict(std::function<void(const Scope&)> emit,
                                std::vector<std::string> extras);
  /// Emits all that a checkpoint keeps of a trainer. `emit_policies` adds the policies' own state.
  DDP_DECL void emit_state(const Scope& scope, FunctionRef<void(const Scope&)> emit_policies);

  /// Returns a checksum of the names of each group's tensors.
  [[nodiscard]] std::span<const std::int64_t> group_checksums() const { return group_checksums_; }

  /// See `StateVersion`.
  [[nodiscard]] std::int64_t rewrites() const { return rewrites_; }
  [[nodiscard]] std::int64_t rewinds() const { return rewinds_; }

 private:
  [[nodiscard]] Call call(CallName name) const { return {.name = name, .object = object_}; }

  DDP_DECL void list_tensors(const TrainerSetup& setup);
  DDP_DECL void plan_locally(const TrainerSetup& setup);
  DDP_DECL void compare_ranks(const TrainerSetup& setup);
  [[nodiscard]] DDP_DECL bool are_rebuilt_replicas_equal() const;
  DDP_DECL void share_values_of_rank_0(bool are_replicas_equal = false);
  [[nodiscard]] DDP_DECL TrainerLayout layout_of_ranks() const;
  [[nodiscard]] DDP_DECL std::uint64_t checksum_of_values() const;
  [[nodiscard]] DDP_DECL std::uint64_t checksum_of_calls() const;
  DDP_DECL void record_exchanges(FunctionRef<void()> closure);
  DDP_DECL void evaluate_with(FunctionRef<void(ValueGatherer*)> body);
  DDP_DECL void require_unreduced() const;
  DDP_DECL void refuse_gradient_use(bool refuses);
  DDP_DECL CoefficientTable decide();
  DDP_DECL void run_update(FunctionRef<void(const CoefficientTable&)> after_kernels);
  DDP_DECL void handle_non_finite_step();
  DDP_DECL void rebucket(std::unique_ptr<BucketLayout> layout);
  DDP_DECL void wait_for_values() const;
  DDP_DECL void meet_between_steps(CallName name);
  [[nodiscard]] DDP_DECL FrameworkHook::Seed seed_of(std::int64_t micro_batch, int stage);

  Placement placement_;
  World* world_;  // All ranks of the trainer.
  Supervisor* supervisor_;
  const AnyPolicies* policies_;
  std::int32_t object_;
  ZeroStage stage_;
  std::int64_t copies_;
  bool has_observers_;

  // Each of these may refer to those before it.
  std::unique_ptr<ParameterTable> table_;
  std::unique_ptr<BucketLayout> layout_;
  std::unique_ptr<StepState> state_;
  std::unique_ptr<CollectiveQueue> queue_;
  std::unique_ptr<CallGuard> guard_;
  StateHooks hooks_;
  std::unique_ptr<Mailbox> mailbox_;
  std::unique_ptr<SharedUpdate> shared_update_;
  std::unique_ptr<Replica> replica_;
  std::unique_ptr<Buffers> buffers_;
  std::unique_ptr<Average> average_;  // It exists only under `Ema`.
  std::unique_ptr<StepChecks> checks_;
  std::unique_ptr<BucketTuner> tuner_;  // It exists only while the bucket policy is learning.

  std::shared_ptr<ScheduleCache> training_schedules_;  // These two are made on first use.
  std::shared_ptr<ScheduleCache> evaluation_schedules_;
  Supervisor::Recorder recorder_;  // A loader's thread may still be in it after the closure.

  Decision decision_;
  std::vector<TensorNorm> observed_norms_;
  std::uint32_t model_checksum_ = 0;
  std::vector<std::int64_t> group_checksums_;
  std::int64_t rewrites_ = 0;
  std::int64_t rewinds_ = 0;
  std::int64_t gathers_ = 0;  // The calls of `with_values`.
  bool is_rebucketing_ = false;
  bool is_updating_parts_ = false;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/step/impl/between_steps.ipp"
#include "ddp/step/impl/construction.ipp"
#include "ddp/step/impl/pipeline.ipp"
#include "ddp/step/impl/step.ipp"
#endif
