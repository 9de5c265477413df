/// The phases of a step, in their order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/host_copy.hpp"
#include "ddp/data/seed.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/step/bucket_tuner.hpp"
#include "ddp/step/call_guard.hpp"
#include "ddp/step/checks/step_checks.hpp"
#include "ddp/step/optimizer/average.hpp"
#include "ddp/step/optimizer/saved_tensors.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/store/buffers.hpp"
#include "ddp/step/trainer_core.hpp"
#include "ddp/world/control_plane.hpp"

namespace ddp::detail {

DDP_DECL void TrainerCore::within_step(Activity activity, FunctionRef<void()> phases) {
  supervisor_->require_unforked();
  // This runs before the guard, so that an elastic job has its copy even if a rank is already lost.
  if (!guard_->is_busy() && !state_->is_accumulating()) hooks_.before_step();
  try {
    guard_->run([&] {
      const ScopedTimer timer{activity};
      guard_->require_outside_with_values("a step");
      guard_->require_outside_with_average("a step");
      const GpuStep only_one{queue_->backend().space()};
      phases();
    });
  } catch (...) {
    if (is_updating_parts_) table_->mark_torn();
    throw;
  }
}

DDP_DECL bool TrainerCore::begin_step() {
  if (state_->is_accumulating()) return false;
  if (state_->frozen().begin_step()) {
    table_->require_unmoved();
    wait_for_values();
    state_->unused().list_tensors();
    replica_->follow_frozen_tensors();
  }
  queue_->set_loss_scale(state_->loss_scale().value());
  checks_->begin_step(*replica_);
  replica_->store().begin_step();
  if (buffers_->are_any()) {
    table_->require_unmoved();
    replica_->context().order_with_frameworks();
    buffers_->save();
  }
  return true;
}

DDP_DECL void TrainerCore::measure(const StepNeeds& needs) {
  if (needs.first_gradient && placement_.stages() > 1)
    throw_error("a pipeline cannot measure the first gradient, which ddp::NoiseScale needs");
  if (needs.first_gradient) replica_->reducer().first_norm().start();
  if (needs.gradient_norms) state_->request_norms();
  if (needs.events || tuner_) queue_->timeline().start();
}

DDP_DECL void TrainerCore::run_closure(FunctionRef<Loss(Backward&)> closure, bool is_last) {
  require_unreduced();
  if (placement_.stages() > 1) {
    throw_error("a mesh of ", placement_.stages(),
                " stages needs trainer.step(micro_batches, forward), and not a closure");
  }
  record_exchanges([&] {
    state_->add(replica_->reducer().run(closure, is_last, seed_of(state_->closures(), 0)));
  });
}

/// Puts the calls that a closure makes on its tensor group on the timeline, if that is recording.
DDP_DECL void TrainerCore::record_exchanges(FunctionRef<void()> closure) {
  World* group = placement_.tensor_group();
  if (group == nullptr || !queue_->timeline().is_recording()) return closure();
  if (!recorder_) {
    recorder_ = [this](const Call& made, void* stream, FunctionRef<void()> body) {
      queue_->timeline().record(
          {.kind = StepEvent::Kind::exchange, .bytes = made.count * made.type.bytes},
          StreamKind::compute,
          [&] { queue_->backend().compute_on(static_cast<CUstream_st*>(stream), body); });
    };
  }
  const auto stop = [](Supervisor* supervisor) { supervisor->set_recorder(nullptr); };
  const std::unique_ptr<Supervisor, decltype(stop)> recorded{&supervisor_of(*group), stop};
  recorded->set_recorder(&recorder_);
  closure();
}

/// Returns a seed for a framework's random numbers. It differs for each pass of the run, and is
/// the same after a resume. Under `Reproducible` it depends on the micro-batch and not on the rank.
DDP_DECL FrameworkHook::Seed TrainerCore::seed_of(std::int64_t micro_batch, int stage) {
  if (table_->hooks().empty()) return {};
  const bool is_reproducible = state_->reproducible() != nullptr;
  const std::optional<std::int64_t> first =
      is_reproducible ? checks_->samplers().first_micro_batch() : std::nullopt;
  return {derive_seed(model_checksum_ + (static_cast<std::uint64_t>(stage) << 32U), steps(),
                      state_->non_finite_steps(), first ? 0 : placement_.data_group().rank() + 1,
                      first.value_or(0) + micro_batch),
          is_reproducible, placement_.tensor_group()};
}

DDP_DECL void TrainerCore::finish_reduction(bool has_run_last) {
  require_unreduced();
  hooks_.require_listener_if_elastic(*supervisor_);
  // A replica without data keeps in step with those that run their pipelines.
  if (placement_.stages() > 1 && !state_->is_accumulating())
    run_pipeline(0, [](Forward& /*pass*/) { return BackwardFunction{}; });
  replica_->reducer().finish(has_run_last);
  await_gather();
  if (PartialGradients* partial = replica_->partial_gradients()) partial->sum();
  if (const TiedTensors* tied = replica_->tied_tensors())
    queue_->timeline().time(StepEvent::Kind::waiting, [&] { tied->sum_gradients(); });
  buffers_->broadcast();
}

DDP_DECL bool TrainerCore::is_reduced() const { return state_->is_reduced(); }

DDP_DECL void TrainerCore::require_unreduced() const {
  if (is_reduced()) throw_error("after reduce(), call step() without a closure, or skip()");
}

DDP_DECL void TrainerCore::agree_on_plan(CallName name) {
  // A replicated elastic job ends its reductions before it agrees on the plan. The update can then
  // finish even if a peer dies.
  if (hooks_.is_replicated()) queue_->commit();
  state_->propose(*policies_);
  if (is_reduced()) {
    // The program may have changed the rate since `reduce`, and all ranks must have chosen alike.
    table_->require_unmoved();
    wait_for_values();
    replica_->reducer().check().require_unchanged(replica_->store().gradients());
    refuse_gradient_use(false);
    return state_->agree(*world_, call(name), {});
  }
  // Only the first step is checked, since a tensor that has converged may well have a tiny
  // gradient.
  if (const ReproducibleSum* sum = state_->reproducible();
      sum != nullptr && steps() == 0 && checks_->level().is_full_check()) {
    std::vector<std::uint8_t> nonzero = replica_->reducer().check().nonzero_gradients();
    for (std::size_t tensor = 0; tensor < nonzero.size(); ++tensor) {
      if (state_->frozen().is_frozen(tensor)) nonzero[tensor] = 0;
    }
    sum->require_resolved(*world_, call(name), nonzero, table_->tensors());
  }
  const StepPlan::Fingerprints fingerprints = checks_->take_fingerprints(*replica_);
  if (replica_->context().tensor_rank() > 0) state_->forget_loss();
  state_->agree(*world_, call(name), fingerprints);
  checks_->verify(*replica_);
}

DDP_DECL StepReport TrainerCore::pause_before_update() {
  queue_->timeline().time(StepEvent::Kind::update, [&] { decide(); });
  replica_->reducer().check().note_paused(replica_->store().gradients());
  refuse_gradient_use(true);
  decision_ = queue_->synchronize();
  decision_.update = false;
  state_->set_reduced();
  return state_->report(decision_);
}

DDP_DECL void TrainerCore::refuse_gradient_use(bool refuses) {
  replica_->store().gradients().refuse_use(refuses);
  for (FrameworkHook* hook : table_->hooks()) hook->refuse_gradient_use(refuses);
}

/// Computes the norm unless `reduce` has, and has the device decide whether to update.
DDP_DECL CoefficientTable TrainerCore::decide() {
  const StepPlan& plan = state_->plan();
  GradientNorms& norms = replica_->norms();
  if (!is_reduced()) {
    norms.compute_total();
    if (plan.wants_norms()) observed_norms_ = norms.by_tensor(state_->divisor());
  }
  const CoefficientTable coefficients{plan.coefficients(), state_->unused().exclude(plan.unused())};
  queue_->backend().decide(norms.total(), state_->divisor(), plan.max_norm(), coefficients);
  return coefficients;
}

DDP_DECL std::map<std::string, double> TrainerCore::gradient_norms() {
  std::map<std::string, double> by_name;
  guard_->run([&] {
    if (!is_reduced())
      throw_error("gradient_norms() must come between reduce() and step() or skip()");
    control_plane_of(*world_).barrier(call("gradient_norms"));
    for (const auto& [name, norm] : replica_->norms().by_tensor(state_->divisor()))
      by_name.emplace(name, norm);
  });
  return by_name;
}

DDP_DECL void TrainerCore::update() {
  run_update([](const CoefficientTable& /*coefficients*/) {});
}

DDP_DECL void TrainerCore::update_with_tensors(
    FunctionRef<void(const AnyWholeTensor&)> update_tensor, FunctionRef<void()> finish) {
  run_update([&](const CoefficientTable& coefficients) {
    replica_->optimizers().reconcile_masters(/*only_for_whole_tensors=*/true);
    if (replica_->tensor_updater() == nullptr || !queue_->await_decision().update) return;
    replica_->tensor_updater()->update(coefficients, update_tensor);
    finish();
  });
}

DDP_DECL void TrainerCore::run_in_framework(FunctionRef<void()> task) const {
  table_->hooks().front()->run_on_stream(
      [&](auto stream, auto own) { queue_->backend().compute_on(stream, own); }, task);
}

DDP_DECL void TrainerCore::run_update(FunctionRef<void(const CoefficientTable&)> after_kernels) {
  is_updating_parts_ = stage_.shards_state || shared_update_;
  // A peer must have set that flag before this rank writes its values. The norm's all-reduce
  // ensures that, unless `reduce` has run it already.
  if (shared_update_ && is_reduced()) shared_update_->wait_for_peers();
  queue_->timeline().time(StepEvent::Kind::update, [&] {
    if (average_) average_->read_buffers();
    const double decay = average_ ? average_->next_decay() : 0;
    const CoefficientTable coefficients = decide();
    replica_->optimizers().update(decay);
    after_kernels(coefficients);
    replica_->optimizers().average_whole_tensors(decay);
  });
}

DDP_DECL void TrainerCore::drop_gradient() {
  queue_->synchronize();
  is_finite(decision_.grad_norm) ? buffers_->restore() : handle_non_finite_step();
}

DDP_DECL void TrainerCore::finish_update() {
  if (shared_update_) {
    queue_->timeline().time(StepEvent::Kind::waiting, [&] { shared_update_->finish(steps()); });
  } else if (stage_.overlaps_gather) {
    replica_->store().start_syncing_values();
  } else {
    replica_->store().sync_values();
  }
  decision_ = queue_->synchronize();
  is_updating_parts_ = false;
  if (average_ && decision_.update) average_->end_update();
  if (decision_.update) table_->note_values_written();
  checks_->require_gradient(state_->report(decision_));
  if (!is_finite(decision_.grad_norm)) handle_non_finite_step();
}

/// Collective. The update was skipped, so the buffers go back to where they were before the step.
DDP_DECL void TrainerCore::handle_non_finite_step() {
  if (const ReproducibleSum* sum = state_->reproducible()) {
    const Slot* slot = replica_->fixed_point().find_out_of_range(*layout_);
    sum->require_in_range(*world_, call("step"),
                          slot != nullptr ? &table_->tensors()[slot->tensor].name : nullptr);
  }
  buffers_->restore();
  // A dynamic loss scale finds its value by overflowing, which deserves no warning.
  if (!state_->loss_scale().is_dynamic()) checks_->report_skip(*replica_, stage_.overlaps_gather);
}

DDP_DECL StepReport TrainerCore::end_step() {
  const StepReport report = state_->report(decision_);
  state_->close(decision_);
  supervisor_->guard([&] {
    queue_->communicator().after_step(report);
    hooks_.end_step();
  });
  return report;
}

DDP_DECL void TrainerCore::observe(const StepReport& report,
                                   FunctionRef<void(const FinishedStep&)> notify) {
  guard_->run_after_effect([&] {
    StepRecord record = queue_->timeline().stop();
    for (StepEvent& event : record.events) {
      if (event.kind == StepEvent::Kind::reduce || event.kind == StepEvent::Kind::gather)
        event.names = layout_->buckets()[event.bucket].names;
    }
    const auto checksums = [&] {
      await_gather();
      return replica_->checksums();
    };
    const auto with_all_values = [&](FunctionRef<void()> body) {
      await_gather();
      replica_->store().with_values([&](auto action) { for_each_shard_handle(action); }, body);
    };
    // The loss scale has already moved on, so the report gives the one that this step used.
    const double scale =
        state_->reproducible() != nullptr ? state_->gradient_scale() : report.loss_scale;

    // An observer could take what is left in the model for the mean gradient. No peer is involved,
    // so this ends even if one is lost.
    if (has_observers_) {
      queue_->backend().ignore_failures();
      replica_->store().gradients().clear_after_step();
      queue_->backend().synchronize();
    }

    FinishedStep step = finished_step(*world_, {checksums, with_all_values});
    step.steps = steps();
    step.report = report;
    step.first_gradient = replica_->reducer().first_norm().take(scale, placement_.tensor_group());
    step.mesh = placement_.mesh;
    if (placement_.pipeline_group() != nullptr)
      step.idle_share = state_->plan().idle_share(world_->size());
    const std::vector<TensorNorm> norms = std::exchange(observed_norms_, {});
    step.gradient_norms = norms;
    step.events = record.events;
    step.times = queue_->timeline().lap();
    notify(step);
    if (tuner_) tuner_->add(record, table_->tensors().size());
  });
}

/// Collective, between steps. Replaces the replica by one with another layout. The state waits on
/// the host meanwhile, so that a GPU needs no room for both.
DDP_DECL void TrainerCore::rebucket(std::unique_ptr<BucketLayout> layout) {
  const std::vector<bool> has_state = state_->frozen().all_that_need_state();
  const StateDict tensors{
      .world = &placement_.data_group(),
      .device = queue_->backend().space(),
      .gpu_of = [this](auto... place) { return queue_->backend().gpu_of(place...); },
      .emit =
          [&](const Scope& scope) {
            emit_tensors(scope, replica_->context(), replica_->optimizers(), has_state,
                         state_->averages());
          }};
  // The model keeps its buffers, and all values that are not sharded.
  HostCopy copy{tensors, [&](const Entry& entry) {
                  return entry.section != Section::model ||
                         (stage_.shards_values && entry.distribution == Distribution::sharded);
                }};
  // An elastic job cannot roll a replicated state back. Allocating on the host is collective, and
  // fails if a peer is lost, so there the new replica is made before the old one is freed.
  std::unique_ptr<Replica> next;
  if (hooks_.is_replicated() && queue_->backend().space().gpu() == MemorySpace::host)
    next = replica_->with_layout(*layout);
  is_rebucketing_ = true;
  replica_->free(*table_);
  if (!next) next = replica_->with_layout(*layout);
  // The `Parameter`s refer to the old replica until they are bound, and that to the old layout.
  const std::unique_ptr<Replica> old = std::exchange(replica_, std::move(next));
  layout_.swap(layout);
  queue_->next_layout();
  replica_->bind_parameters(*table_);
  replica_->follow_frozen_tensors();
  copy.restore();
  is_rebucketing_ = stage_.shards_state;
  replica_->sync_values();
  is_rebucketing_ = false;
}

DDP_DECL void TrainerCore::tune_buckets() {
  if (!tuner_ || !tuner_->is_done() || supervisor_->abort_state().is_regrouping()) return;
  const std::unique_ptr<BucketTuner> tuner = std::move(tuner_);
  bool has_begun = false;
  try {
    guard_->run_after_effect([&] {
      table_->require_unmoved();
      await_gather();
      auto next = std::make_unique<BucketLayout>(
          layout_->with_plan(table_->tensors(), tuner->plan(replica_->context(), *policies_)));
      if (next->describe() == layout_->describe()) return;
      hooks_.begin_rewrite();
      has_begun = true;
      rebucket(std::move(next));
    });
  } catch (const Regrouped&) {
    // The step has had its effect, so it returns if the state is whole. The next call throws.
    if (is_rebucketing_ || !supervisor_->abort_state().is_regrouping()) throw;
  }
  if (has_begun) supervisor_->guard([&] { hooks_.end_rewrite(); });
}

}  // namespace ddp::detail
