/// What a `TrainerCore` does between steps: it shares values, and saves and loads its state.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ddp/data/seed.hpp"
#include "ddp/step/call_guard.hpp"
#include "ddp/step/checks/checksums.hpp"
#include "ddp/step/checks/step_checks.hpp"
#include "ddp/step/optimizer/average.hpp"
#include "ddp/step/optimizer/saved_tensors.hpp"
#include "ddp/step/optimizer/selection.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/store/buffers.hpp"
#include "ddp/step/trainer_core.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/control_plane.hpp"

namespace ddp::detail {

DDP_DECL std::int64_t TrainerCore::steps() const { return state_->steps(); }

DDP_DECL MemoryReport TrainerCore::memory() const {
  MemoryReport report = replica_->memory();
  if (hooks_.listener != nullptr) report.copies = hooks_.listener->bytes_of_copies();
  return report;
}

DDP_DECL AnyCommunicator& TrainerCore::communicator() const { return queue_->communicator(); }

DDP_DECL void TrainerCore::stop_overlapping_gathers() {
  stage_.overlaps_gather = false;
  await_gather();
}

DDP_DECL void TrainerCore::await_gather() const { replica_->store().await_values(); }

DDP_DECL void TrainerCore::values_changed() {
  guard_->run([&] {
    meet_between_steps("values_changed");
    hooks_.begin_rewrite(/*keeps_values=*/world_->rank() == 0);
    share_values_of_rank_0();
    ++rewrites_;
  });
  supervisor_->guard([&] { hooks_.end_rewrite(); });
}

/// Collective. All ranks take rank 0's values and buffers, and the master weights follow them.
DDP_DECL void TrainerCore::share_values_of_rank_0(bool are_replicas_equal) {
  replica_->store().gradients().free_stray_gradients();
  buffers_->broadcast_with_constants();
  if (!are_replicas_equal) replica_->store().broadcast();
  const UnsplitTensors* unsplit = replica_->unsplit_tensors();
  if (unsplit != nullptr) unsplit->broadcast_values();
  if (const TiedTensors* tied = replica_->tied_tensors()) tied->broadcast_values();
  replica_->optimizers().reconcile_masters();
  queue_->await_all();
  queue_->synchronize();
  table_->note_values_written();
  if (unsplit != nullptr) unsplit->require_equal_buffers(/*with_constants=*/true);
}

DDP_DECL void TrainerCore::broadcast_buffers() {
  guard_->run([&] {
    meet_between_steps("broadcast_buffers");
    buffers_->broadcast_with_constants();
    queue_->synchronize();
    if (const UnsplitTensors* unsplit = replica_->unsplit_tensors())
      unsplit->require_equal_buffers(/*with_constants=*/true);
    ++rewrites_;
  });
}

DDP_DECL void TrainerCore::set_frozen(const Selector& selector, bool is_frozen) {
  const CallName name = is_frozen ? CallName{"freeze"} : CallName{"unfreeze"};
  // The change comes before any wait, so that it has had its effect even if a peer is lost.
  defer_regrouping(*world_, [&] {
    guard_->run_after_effect([&] {
      std::string names;
      for (const std::size_t tensor : select_tensors(selector, table_->tensors())) {
        state_->frozen().set(tensor, is_frozen);
        names += concat(call(name), " of ", Quoted{table_->tensors()[tensor].name}, "\n");
      }
      meet_between_steps(name);
      require_same_text(*world_, call(name), names);
    });
  });
}

DDP_DECL void TrainerCore::with_values(ValueGatherer::List list, FunctionRef<void()> body) {
  guard_->run([&] {
    hooks_.begin_rewrite();
    ++gathers_;
    replica_->store().with_values(list, [&] { guard_->run_with_values(body); });
  });
  supervisor_->guard([&] { hooks_.end_rewrite(/*commits=*/false); });
}

DDP_DECL void TrainerCore::evaluate(FunctionRef<void()> body) {
  evaluate_with([&](ValueGatherer* /*gatherer*/) { body(); });
}

DDP_DECL void TrainerCore::evaluate_with(FunctionRef<void(ValueGatherer*)> body) {
  guard_->run([&] {
    guard_->require_outside_with_values("evaluate()");
    if (state_->is_accumulating())
      throw_error("evaluate() must come between steps, not after accumulate() or reduce()");
    await_gather();
    control_plane_of(placement_.data_group()).barrier(call("evaluate"));
    const auto no_reduction = [](const Bucket& /*bucket*/) {};
    body(replica_->store().begin_pass(no_reduction));
    replica_->store().end_pass();
    queue_->await_all();
    queue_->synchronize();
  });
}

DDP_DECL void TrainerCore::with_average(FunctionRef<void()> body) {
  guard_->run([&] {
    meet_between_steps("with_average");
    guard_->require_outside_with_values("with_average()");
    if (stage_.shards_state) hooks_.begin_rewrite();
    const OptimizerSet& optimizers = replica_->optimizers();
    buffers_->save();
    // The body may write any weight, so those without an average are copied too.
    const std::vector<Memory> kept = optimizers.copy_values();
    const auto swap_out = [&] {
      table_->require_unmoved();
      wait_for_values();
      optimizers.restore_values(kept);
      buffers_->restore();
      table_->note_values_written();
    };
    try {
      if (average_->has_begun()) {
        optimizers.write_average();
        average_->write_buffers();
        replica_->sync_values();
      }
      guard_->run_with_average(body);
    } catch (...) {
      // An elastic job goes on from these values. A sharded trainer cannot gather them any more.
      stage_.shards_state ? table_->mark_torn() : swap_out();
      throw;
    }
    swap_out();
    replica_->sync_values();
  });
  if (stage_.shards_state) hooks_.end_rewrite(/*commits=*/false);
}

DDP_DECL void TrainerCore::for_each_shard_handle(
    FunctionRef<void(const ShardHandle&)> action) const {
  for (const TensorInfo& tensor : table_->tensors()) {
    if (tensor.shard != nullptr) action(*tensor.shard);
  }
}

DDP_DECL StateDict TrainerCore::state_dict(std::function<void(const Scope&)> emit,
                                           std::vector<std::string> extras) {
  guard_->require_idle();
  return {.world = world_,
          .object = object_,
          .device = queue_->backend().space(),
          .gpu_of = [this](auto... place) { return queue_->backend().gpu_of(place...); },
          .emit = std::move(emit),
          .extras = std::move(extras),
          .hooks = &hooks_,
          .steps = [this] { return steps(); },
          .require_equal_replicas =
              [this] {
                table_->require_unmoved();
                wait_for_values();
                checks_->require_equal_replicas(*replica_);
              },
          .layout = layout_of_ranks(),
          .checksum_of_values = [this] { return checksum_of_values(); },
          .checksum_of_calls = [this] { return checksum_of_calls(); }};
}

DDP_DECL TrainerLayout TrainerCore::layout_of_ranks() const {
  const StepContext& context = replica_->context();
  World& data_group = placement_.data_group();
  return {context.model_part(),   world_->size() / data_group.size(),
          context.tensor_ranks(), &data_group,
          stage_.shards_state,    copies_};
}

DDP_DECL std::uint64_t TrainerCore::checksum_of_calls() const {
  std::uint64_t sum = derive_seed(rewrites_, gathers_);
  for (const bool needs_state : state_->frozen().all_that_need_state())
    sum = derive_seed(sum, needs_state ? 1 : 0);
  return sum;
}

DDP_DECL std::uint64_t TrainerCore::checksum_of_values() const {
  if (stage_.shards_values) return 0;
  table_->require_unmoved();
  wait_for_values();
  if (queue_->backend().space().gpu() != MemorySpace::host)
    return replica_->value_check().take_whole();
  return checksum_of_all(*table_);
}

DDP_DECL void TrainerCore::emit_state(const Scope& scope,
                                      FunctionRef<void(const Scope&)> emit_policies) {
  scope.require_same_world(*world_);
  if (scope.is_attaching()) {
    hooks_.attached = scope.listener();
    hooks_.name = std::hash<std::string>{}(scope.name());
  }
  if (!scope.is_snapshotting()) {
    guard_->require_idle();
    if (state_->is_accumulating())
      throw_error("this must come between steps, not after accumulate() or reduce()");
    guard_->require_outside_with_values("a save or a load");
    if (!scope.is_for_weights() || !scope.is_saving())
      guard_->require_outside_with_average("a save, a load or an import");
    table_->require_unmoved();
    wait_for_values();
  }

  const Scope own = scope.in_section(Section::optimizer).child("trainer");
  const std::vector<bool> has_state =
      scope.is_for_weights() ? state_->frozen().all_that_need_state() : state_->frozen().emit(own);
  const bool has_average = average_ && !scope.is_for_weights() && average_->emit(own);

  // A load writes only the elements that this rank updates, and gets the others as after an update.
  const auto emit_all_tensors = [&] {
    table_->require_unmoved();
    emit_tensors(scope, replica_->context(), replica_->optimizers(), has_state, has_average);
    if (!scope.is_loading()) return;
    if (!scope.is_for_weights()) replica_->optimizers().reset_all_but(has_state);
    if (scope.wants_trained_tensors()) replica_->sync_values();
    ++rewrites_;
  };
  scope.is_loading() ? guard_->run(emit_all_tensors) : emit_all_tensors();
  if (scope.is_for_weights()) return;

  const std::int64_t steps_before = steps();
  state_->emit(own);
  if (steps() < steps_before) ++rewinds_;
  if (scope.is_loading() && scope.is_restored()) checks_->continue_from(steps());
  checks_->samplers().emit(own);
  emit_policies(own);
}

/// Must be called before the values or the buffers are read outside a closure.
DDP_DECL void TrainerCore::wait_for_values() const {
  await_gather();
  replica_->context().order_with_frameworks();
}

/// Collective. Checks that all ranks make the same call, and that no step is open.
DDP_DECL void TrainerCore::meet_between_steps(CallName name) {
  guard_->require_outside_with_average(call(name));
  if (state_->is_accumulating())
    throw_error(call(name), " must come between steps, not after accumulate() or reduce()");
  table_->require_unmoved();
  wait_for_values();
  control_plane_of(*world_).barrier(call(name));
}

}  // namespace ddp::detail
