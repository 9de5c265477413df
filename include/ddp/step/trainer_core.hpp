#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/state/commits.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/data/seed.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/policy/bucket/concept.hpp"
#include "ddp/policy/clipping/concept.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/schedule/concept.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/policy/summation.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/step/backend/residence.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/step_state.hpp"
#include "ddp/step/unused_tensors.hpp"
#include "ddp/step/call_guard.hpp"
#include "ddp/step/checks/step_checks.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/setup/groundwork.hpp"
#include "ddp/step/store/buffers.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/tuning/bucket_tuner.hpp"
#include "ddp/step/value_guard.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The stages of a trainer's calls, and the books that they keep. It knows neither the model's type
/// nor those of the policies that users write, so trainers share its code.
template <Sharding Stage, Summation S>
class Engine {
 public:
  /// Collective. Both must outlive it.
  Engine(Groundwork<Stage, S>& groundwork, Backend& backend, RuleSize rule)
      : base_{&groundwork}, backend_{&backend} {
    supervisor().guard([&] {
      require_reachable(backend, layout().tensors());
      replica_ = std::make_unique<Replica<Stage>>(
          StepContext{base_->world, base_->object, &backend, &layout(), base_->blueprint.layout.get()},
          rule);
    });
    guard_([&] {
      wait_for_framework();
      replica_->adopt(layout());
    });
  }

  [[nodiscard]] World& world() const { return *base_->world; }
  [[nodiscard]] std::int64_t steps() const { return tally_.updates(); }
  [[nodiscard]] MemoryReport memory() const { return replica_->memory(); }
  /// How often anything but a step has changed the state.
  [[nodiscard]] std::int64_t rewrites() const { return rewrites_; }

  /// How many of those were loads of an earlier step.
  [[nodiscard]] std::int64_t rewinds() const { return rewinds_; }

  /// Runs a function that belongs to a step. If it throws, every rank does.
  void within_step(Activity activity, FunctionRef<void()> stages) {
    // This runs before the guard, so that the state is copied even if a rank is already lost.
    if (!guard_.is_busy() && !tally_.is_open()) commits_.before_step(base_->object);
    try {
      guard_([&] {
        const ScopedTimer spell{activity};
        guard_.require_no_values_lent("a step");
        const GpuStep only_one{backend_->space()};
        stages();
      });
    } catch (...) {
      if (is_updating_shards_) layout().mark_torn();
      throw;
    }
  }

  // The stages that run within that, in their order.

  /// Returns false if the step has begun already.
  bool begin_step() {
    if (tally_.is_open()) return false;
    backend_->set_loss_scale(loss_scale());
    checks_.begin_step(*replica_);
    if (buffers_.are_any()) {
      layout().require_unmoved();
      wait_for_framework();
      buffers_.save();
    }
    return true;
  }

  void watch(const StepNeeds& needs) { replica_->watch(needs); }

  void run(FunctionRef<Loss(Backward&)> closure, bool is_last) {
    const Loss loss =
        replica_->passes().run({closure, &usage_, is_last, loss_scale(), gradient_scale(), seed()});
    tally_.add(loss);
    base_->summing.add(loss);
  }

  void complete_gradients(bool has_run_last) {
    commits_.require_kept_if_elastic(supervisor());
    replica_->passes().complete(has_run_last, usage_);
    buffers_.broadcast();
    // Once the ranks have agreed, each knows that all have the right sums, and needs no peer.
    if (commits_.keeper != nullptr) backend_->seal();
  }

  template <Optimizer O, SchedulePolicy Rates, Clipping C>
  void agree_on_plan(const O& optimizer, const Rates& schedule, const C& clipping) {
    const Call call = base_->call("step");
    base_->plan.propose(steps(), optimizer, schedule, clipping, usage_);
    if constexpr (std::same_as<S, Reproducible>) {
      // Later on, a tensor that has converged may well have such a gradient.
      if (steps() == 0 && checks_.level().is_thorough())
        base_->summing.require_resolved(
            world(), call, replica_->gradient_check().nonzero_gradients(), layout().tensors());
    }
    base_->plan.agree(world(), call, base_->summing.take_share(world(), call),
                      checks_.take_fingerprints(*replica_));
    checks_.verify(base_->plan, usage_, *replica_, steps());
  }

  /// `T` is the type that it computes in.
  template <class T, Optimizer O>
  void update(O& optimizer) {
    is_updating_shards_ = Stage::shards_state;
    replica_->template update<T>(optimizer, base_->plan, usage_.leave_out(base_->plan.unused()),
                                 gradient_scale());
  }

  void finish_update() {
    decision_ = replica_->finish_update();
    is_updating_shards_ = false;
    checks_.require_gradient(base_->plan.report(decision_, loss_scale()),
                             base_->plan.unused().size() == usage_.trained_tensors());
    if (is_finite(decision_.grad_norm)) return;
    if constexpr (std::same_as<S, Reproducible>)
      base_->summing.require_in_range(world(), base_->call("step"), replica_->out_of_range());
    buffers_.restore();
    // A dynamic loss scale finds its value by overflowing.
    if (!base_->loss_scale.is_dynamic()) checks_.report_skip(*replica_, steps());
  }

  /// After the stages.
  StepReport close_step() {
    const StepReport report = base_->plan.report(decision_, loss_scale());
    base_->loss_scale.follow(decision_);
    usage_.end_step(decision_.update);
    tally_.close(decision_);
    supervisor().guard([&] {
      backend_->end_step(report);
      commits_.commit();
    });
    return report;
  }

  /// After a step that was watched: tells the observers, and lets the bucket policy learn.
  template <BucketPolicy Buckets>
  void review(const StepReport& report, FunctionRef<void(const FinishedStep&)> tell,
              BucketTuner<Buckets>& tuner) {
    bool has_moved = false;  // NOLINT(misc-const-correctness): a policy that learns sets it.
    guard_.go_on([&] {
      const StepRecord record = replica_->take_record();
      const auto checksums = [&] { return replica_->checksums(); };
      const auto lend = [&](auto body) { replica_->with_all_values(body); };
      FinishedStep step = finished_step(world(), {checksums, lend});
      step.steps = steps();
      step.report = report;
      step.first_gradient =
          replica_->take_first_gradient(base_->summing.gradient_scale(report.loss_scale));
      step.events = record.events;
      tell(step);
      if constexpr (LearningBucketPolicy<Buckets>) {
        if (!supervisor().abort_state().is_regrouping())
          has_moved = tuner.learn(record, world(), *backend_, base_->blueprint, replica_, commits_);
      }
    });
    if (has_moved) supervisor().guard([&] { commits_.end_rewrite(); });
  }

  // These come between steps, and mean what the trainer's do.

  void values_changed() {
    guard_([&] {
      meet_between_steps("values_changed");
      if (world().rank() != 0) commits_.begin_rewrite();
      replica_->values_changed();
      ++rewrites_;
    });
    supervisor().guard([&] { commits_.end_rewrite(); });
  }

  void broadcast_buffers() {
    guard_([&] {
      meet_between_steps("broadcast_buffers");
      detail::broadcast_buffers(world(), *backend_, layout());
      backend_->finish();
      ++rewrites_;
    });
  }

  void with_values(ValueLender::List list, FunctionRef<void()> body) {
    guard_([&] { replica_->with_values(list, [&] { guard_.lend_values_to(body); }); });
  }

  void for_each_own_lease(FunctionRef<void(const ShardHandle&)> action) const {
    replica_->for_each_own_lease(action);
  }

  /// For a checkpoint, of which `emit` names all.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it is moved.
  StateDict job_state(std::function<void(const Scope&)> emit, std::vector<std::string> extras) {
    guard_.require_idle();
    return {.world = base_->world,
            .object = base_->object,
            .device = backend_->space(),
            .gpu_of = [this](auto... place) { return backend_->gpu_of(place...); },
            .emit = std::move(emit),
            .extras = std::move(extras),
            .commits = &commits_,
            .steps = [this] { return steps(); },
            .require_equal_replicas =
                [this] {
                  layout().require_unmoved();
                  wait_for_framework();
                  checks_.require_equal_replicas(*replica_, steps());
                }};
  }

  /// All that a checkpoint keeps of a trainer. `visit_policies` adds their own state.
  void emit_state(const Scope& scope, std::span<const std::string_view> state_names,
                  FunctionRef<void(const Scope&)> visit_policies) {
    scope.require_shared_by(world());
    if (scope.is_enrolling()) commits_.enrolled = scope.enrolling();
    if (!scope.is_salvaging()) {
      require_between_steps();
      layout().require_unmoved();
      wait_for_framework();
    }
    const auto emit_tensors = [&] { replica_->emit_tensors(scope, state_names); };
    scope.is_filling() ? guard_(emit_tensors) : emit_tensors();
    if (scope.is_filling()) ++rewrites_;
    if (scope.is_for_weights()) return;
    const Scope books = scope.in(Section::optimizer).below("trainer");
    const StateVisitor visit = visitor_in(books);
    const std::int64_t steps_before = steps();
    visit("", tally_);
    if (steps() < steps_before) ++rewinds_;
    visit("", base_->loss_scale);
    base_->summing.emit(books);
    usage_.emit(books);
    checks_.samplers().emit(books);
    visit_policies(books);
  }

 private:
  [[nodiscard]] Supervisor& supervisor() const { return supervisor_of(world()); }
  [[nodiscard]] ParameterTable& table() const { return base_->blueprint.layout; }
  [[nodiscard]] float loss_scale() const { return base_->loss_scale.value(); }
  [[nodiscard]] double gradient_scale() const {
    return base_->summing.gradient_scale(loss_scale());
  }

  /// It tells the next closure from all others of the run, and is the same after a resume. Under
  /// `Reproducible` it follows the micro-batch, and not the rank.
  [[nodiscard]] FrameworkHook::Seed seed() {
    if (layout().hooks().empty()) return {};
    constexpr bool is_reproducible = std::same_as<S, Reproducible>;
    const auto first = is_reproducible ? checks_.samplers().first_micro_batch() : std::nullopt;
    return {derive_seed(model_key_, steps(), tally_.non_finite_steps(),
                        first ? 0 : world().rank() + 1, first.value_or(0) + tally_.closures()),
            is_reproducible};
  }

  /// Before the values or the buffers are read outside a step.
  void wait_for_framework() const {
    for (FrameworkHook* hook : layout().hooks())
      hook->catch_up([&](auto stream, auto task) { backend_->compute_on(stream, task); });
  }

  void meet_between_steps(CallName name) {
    const Call call = base_->call(name);
    if (tally_.is_open()) throw_error(call, " must come between steps, not after accumulate()");
    layout().require_unmoved();
    wait_for_framework();
    control_plane_of(world()).barrier(call);
  }

  void require_between_steps() const {
    guard_.require_idle();
    if (tally_.is_open()) throw_error("this must come between steps, not after accumulate()");
    guard_.require_no_values_lent("a save or a load");
  }

  Groundwork<Stage, S>* base_;
  Backend* backend_;
  Tally tally_;
  Commits commits_;
  UnusedTensors usage_{layout().tensors()};
  Decision decision_;
  CallGuard guard_{supervisor(), *backend_};
  std::unique_ptr<Replica<Stage>> replica_;
  Buffers buffers_{world(), *backend_, layout()};
  StepChecks<Stage> checks_{world()};
  Crc model_key_ = crc32c(layout().describe());
  std::int64_t rewrites_ = 0;
  std::int64_t rewinds_ = 0;
  bool is_updating_shards_ = false;
};

}  // namespace ddp::detail
