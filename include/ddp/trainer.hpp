#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/checkpoint/export_weights.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/import_weights.hpp"
#include "ddp/checkpoint/load.hpp"
#include "ddp/checkpoint/save.hpp"
#include "ddp/checkpoint/state/job_state.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/defaults.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/result_within.hpp"
#include "ddp/detail/timesheet.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/stream/stream.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/blueprint.hpp"
#include "ddp/step/call_guard.hpp"
#include "ddp/step/commits.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/loss_scale.hpp"
#include "ddp/step/memory_report.hpp"
#include "ddp/step/named.hpp"
#include "ddp/step/observers.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/residence.hpp"
#include "ddp/step/saved_policies.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/summing.hpp"
#include "ddp/step/tally.hpp"
#include "ddp/step/tuning/bucket_tuner.hpp"
#include "ddp/step/typed_backend.hpp"
#include "ddp/step/usage.hpp"
#include "ddp/step/value_guard.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/together.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Trains one model on all ranks of a world, and keeps the replicas bit-identical.
///
/// `Policies` come in any order, each role but the observer's at most once, and a role that is left
/// out has its default. The model and the world must outlive the trainer. If a step fails on one
/// rank, it throws an `Error` on all, and the job is over.
template <class M, class... Policies>
class Trainer {
  using Chosen = detail::WithDefaults<Policies...>;
  using Numbers = typename Chosen::Precision;
  using Stage = typename Chosen::Sharding;
  using Summing = detail::Summing<typename Chosen::Summation>;
  using Observers = detail::Observers<typename Chosen::Observers>;

 public:
  using Communicator = typename Chosen::Communicator;
  using Optimizer = typename Chosen::Optimizer;

  /// Collective. Takes values for any of the policies, and builds the others. Checks that the
  /// ranks are alike, then gives them all rank 0's values and buffers.
  template <class... Given>
  Trainer(M& model, World& world, Given&&... given)  // NOLINT(*-missing-std-forward)
      : world_{&world},
        object_{supervisor().next_object()},
        optimizer_{detail::take_policy<Optimizer, Given...>(world, given...)},
        initial_lr_{optimizer_.lr},
        clipping_{detail::take_policy<typename Chosen::Clipping, Given...>(world, given...)},
        schedule_{detail::take_policy<typename Chosen::Schedule, Given...>(world, given...)},
        observers_{Observers::template take<Given...>(world, given...)},
        loss_scale_{detail::take_policy<Numbers, Given...>(world, given...)},
        summing_{detail::take_policy<typename Chosen::Summation, Given...>(world, given...)},
        buckets_{detail::take_policy<typename Chosen::BucketPolicy, Given...>(world, given...)},
        blueprint_{survey(detail::ModelRef{model})},
        communicator_{detail::take_policy<Communicator, Given...>(world, given...)},
        backend_{supervisor().guard([&] {
          return Backend{supervisor(), communicator_,
                         detail::take_policy<Stream, Given...>(world, given...)};
        })},
        replica_{supervisor().guard([&] {
          detail::require_reachable(backend_, blueprint_.layout.tensors());
          return std::make_unique<detail::Replica<Stage>>(
              detail::Site{world_, object_, &backend_, &blueprint_.layout,
                           blueprint_.placement.get()},
              detail::RuleSize{Rule::states, Rule::coefficients, TensorOptimizer<Optimizer>});
        })} {
    detail::check_policies(detail::TypeList<Policies...>{});
    detail::check_values<std::remove_cvref_t<Given>...>(typename Chosen::All{},
                                                        detail::TypeList<Policies...>{});
    detail::check_same_device<Optimizer, typename Communicator::Device>();
    guard_([&] { replica_->adopt(blueprint_.layout); });
    observers_.start();
  }

  /// Runs a micro-batch, and keeps its gradient for the next `step`. Ranks may run different
  /// numbers of them. It communicates only under `Zero2` and `Zero3`.
  template <Closure F>
  void accumulate(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    guard_([&] { run(std::ref(closure), /*is_last=*/false); });
  }

  /// Collective. Runs the last micro-batch, reducing its gradients as they become ready, and
  /// updates the values with the mean gradient over all ranks and micro-batches.
  template <Closure F>
  StepReport step(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    guard_([&] { run(std::ref(closure), /*is_last=*/true); });
    return conclude(/*has_run_last=*/true);
  }

  /// Collective. A step with nothing further to add.
  StepReport step() { return conclude(/*has_run_last=*/false); }

  /// Collective, between steps. Call it after writing to the values: all ranks take rank 0's.
  void values_changed() {
    guard_([&] {
      meet_between_steps("values_changed");
      if (world_->rank() != 0) commits_.begin_rewrite();
      replica_->values_changed();
      ++rewrites_;
    });
    supervisor().guard([&] { commits_.end_rewrite(); });
  }

  /// Collective, between steps. All ranks take rank 0's buffers, as before an evaluation.
  void broadcast_buffers() {
    guard_([&] {
      meet_between_steps("broadcast_buffers");
      detail::broadcast_buffers(*world_, backend_, blueprint_.layout);
      backend_.finish();
      ++rewrites_;
    });
  }

  /// Collective, outside closures. Returns `function()`, during which the values exist even under
  /// `Zero3`: those of `parts`, which are `Parameter`s and sub-models, or else all. It may write
  /// them. This costs nothing at the other stages.
  template <std::invocable Function, class... Parts>
  std::invoke_result_t<Function&> with_values(Function function,
                                              Parts&&... parts) {  // NOLINT(*-missing-std-forward)
    if constexpr (!Stage::shards_values) {
      return function();
    } else {
      const auto list = [&](auto action) {
        sizeof...(parts) == 0 ? replica_->for_each_own_lease(action)
                              : detail::for_each_lease(action, parts...);
      };
      return detail::result_within(function, [&](auto body) {
        guard_([&] { replica_->with_values(list, [&] { guard_.lend_values_to(body); }); });
      });
    }
  }

  /// Collective, between steps. Writes all that training needs to go on, and the extras: samplers,
  /// models, other trainers, or anything with `visit_state`. The checkpoint replaces any that is in
  /// `directory` at one stroke. If that fails, every rank throws, and training can go on.
  template <class... Extras>
  void save(const std::string& directory, Extras&&... extras) {  // NOLINT(*-missing-std-forward)
    // NOLINTNEXTLINE(*-const-cast): a save only reads.
    detail::save_checkpoint(state_with(const_cast<std::remove_cvref_t<Extras>&>(extras)...),
                            directory);
  }

  /// Collective, between steps. Reads what `save` wrote, at any world size, bucket size and stage
  /// of sharding. If the checkpoint is damaged or does not fit, every rank throws, and nothing
  /// changes.
  template <class... Extras>
  void load(const std::string& directory, Extras&&... extras) {  // NOLINT(*-missing-std-forward)
    detail::require_lasting<Extras...>();
    const detail::JobState state = state_with(extras...);
    detail::Load{state, directory}.restore();
  }

  /// Collective, between steps. Writes the values and buffers as one safetensors file.
  void export_weights(const std::string& file, const ExportOptions& options = {}) {
    detail::export_state(state_with(), file, options);
  }

  /// Collective, between steps. Reads the values and buffers from a safetensors file. The
  /// optimizer's state stays as it is.
  ImportReport import_weights(const std::string& file, const ImportOptions& options = {}) {
    return detail::import_state(state_with(), file, options);
  }

  [[nodiscard]] MemoryReport memory() const { return replica_->memory(); }

  /// The number of updates so far. A step that was skipped does not count.
  [[nodiscard]] std::int64_t steps() const { return tally_.updates(); }

  /// The live optimizer. Change it alike on all ranks.
  [[nodiscard]] Optimizer& optimizer() { return optimizer_; }
  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }

  /// For use between steps.
  [[nodiscard]] Communicator& communicator() { return communicator_; }

  /// The trainer's own copy of one of its observers.
  template <Observer O>
  [[nodiscard]] O& observer() {
    return observers_.template get<O>();
  }

 private:
  friend detail::StateAccess;

  using Rule = detail::RuleOf<Optimizer>;
  using Value = typename Numbers::Value;
  using Wire = typename Summing::template WireFor<typename Numbers::Wire>;
  using Backend = detail::TypedBackend<Communicator, detail::KernelRuleOf<Optimizer>, Value, Wire,
                                       Stage::shards_state>;
  using Buckets = detail::BucketTuner<typename Chosen::BucketPolicy>;

  static constexpr bool is_watched = Observers::are_any || Buckets::can_learn;

  void run(detail::FunctionRef<Loss(Backward&)> closure, bool is_last) {
    const detail::Spell spell{detail::Activity::compute};
    guard_.require_no_values_lent("a step");
    begin_step();
    const float loss_scale = loss_scale_.value();
    const Loss loss =
        replica_->run({closure, &usage_, is_last, loss_scale, summing_.gradient_scale(loss_scale)});
    tally_.add(loss);
    summing_.add(loss);
  }

  StepReport conclude(bool has_run_last) {
    const float loss_scale = loss_scale_.value();
    detail::Decision decision;
    guard_([&] {
      const detail::Spell spell{detail::Activity::update};
      guard_.require_no_values_lent("a step");
      commits_.require_kept_if_elastic(supervisor());
      begin_step();
      replica_->complete_gradients(has_run_last, usage_);
      // Once the ranks have agreed, each knows that all have the right sums, and needs no peer.
      if (commits_.keeper != nullptr) backend_.seal();
      propose(usage_);
      plan_.agree(*world_, call("step"), summing_.take_share(*world_, call("step")));
      decision = replica_->template update<detail::Wide<Value>>(
          optimizer_, plan_, usage_.leave_out(plan_.unused()), summing_.gradient_scale(loss_scale));
      if constexpr (std::same_as<Wire, detail::Fixed>) {
        if (!detail::is_finite(decision.grad_norm))
          summing_.require_in_range(*world_, call("step"), replica_->out_of_range());
      }
    });
    const StepReport report = plan_.report(decision, loss_scale);
    loss_scale_.follow(decision);
    usage_.end_step(decision.update);
    tally_.close(decision);
    supervisor().guard([&] {
      backend_.end_step(report);
      commits_.commit();
    });
    if constexpr (is_watched) end_watched_step(report);
    return report;
  }

  void begin_step() {
    if (tally_.is_open()) return;
    backend_.begin_step(loss_scale_.value());
    if constexpr (is_watched) {
      StepNeeds needs = observers_.needs(steps());
      replica_->watch(needs |= {.events = buckets_.is_learning(*world_)});
    }
  }

  void end_watched_step(const StepReport& report) {
    bool has_moved = false;  // NOLINT(misc-const-correctness): a policy that learns sets it.
    guard_([&] {
      const detail::StepRecord record = replica_->take_record();
      const auto checksums = [&] { return replica_->checksums(); };
      const auto lend = [&](auto body) { replica_->with_all_values(body); };
      const auto first = replica_->take_first_gradient(summing_.gradient_scale(report.loss_scale));
      observers_.tell({*world_, steps(), report, {}, checksums, lend, first, record.events});
      if constexpr (Buckets::can_learn)
        has_moved = buckets_.learn(record, *world_, backend_, blueprint_, replica_, commits_);
    });
    if (has_moved) supervisor().guard([&] { commits_.end_rewrite(); });
  }

  template <class... Extras>
  detail::JobState state_with(Extras&&... extras) {
    guard_.require_idle();
    return {.world = world_,
            .object = object_,
            .device = backend_.space(),
            .gpu_of = [this](auto... place) { return backend_.gpu_of(place...); },
            .emit = detail::with_extras(*this, std::forward<Extras>(extras)...),
            .extras = sizeof...(extras),
            .commits = &commits_};
  }

  /// All that a checkpoint keeps of a trainer.
  void emit_state(const detail::Scope& scope) {
    scope.require_shared_by(*world_);
    if (scope.is_enrolling()) commits_.is_enrolled = true;
    if (!scope.is_salvaging()) require_between_steps();
    const std::vector<std::string_view> states(Optimizer::state_names.begin(),
                                               Optimizer::state_names.end());
    const auto emit_tensors = [&] { replica_->emit_tensors(scope, states); };
    scope.is_filling() ? guard_(emit_tensors) : emit_tensors();
    if (scope.is_filling()) ++rewrites_;
    if (scope.is_for_weights()) return;
    const detail::Scope books = scope.in(detail::Section::optimizer).below("trainer");
    const StateVisitor visit{books};
    visit("", tally_);
    visit("", loss_scale_);
    summing_.emit(books);
    usage_.emit(books);
    detail::visit_rate(visit, optimizer_, initial_lr_);
    detail::visit_policies(visit, optimizer_, clipping_, schedule_, communicator_);
  }

  void meet_between_steps(detail::CallName name) {
    if (tally_.is_open())
      detail::throw_error(call(name), " must come between steps, not after accumulate()");
    blueprint_.layout.require_unmoved();
    detail::star_of(*world_).barrier(call(name));
  }

  void require_between_steps() const {
    guard_.require_idle();
    if (tally_.is_open())
      detail::throw_error("this must come between steps, not after accumulate()");
    guard_.require_no_values_lent("a save or a load");
  }

  /// Collective. Throws on every rank if the model or a setting is wrong, or differs between ranks.
  detail::Blueprint survey(detail::ModelRef model) {
    const detail::Call building = call("Trainer");
    detail::Blueprint blueprint = detail::make_together(*world_, building, [&] {
      detail::Blueprint own{detail::Layout{model}, detail::formats_of<Value, Wire>(), {}};
      detail::require_types(own.layout.tensors(), own.formats);
      if (Stage::shards_gradients) detail::require_parameters(own.layout.tensors());
      if (Stage::shards_values) detail::require_no_attendant(own.layout.tensors());
      if (Stage::shards_state) own.share = {world_->rank(), world_->size()};
      loss_scale_.validate();
      summing_.validate();
      own.placement = own.place(buckets_.first_plan(own.gradients()));
      propose(detail::Usage{own.layout.tensors()});
      return own;
    });
    detail::require_same_text(*world_, building,
                              detail::describe_policies(typename Chosen::All{}) +
                                  loss_scale_.describe() + summing_.describe() +
                                  blueprint.describe());
    plan_.agree(*world_, building, Loss{});
    return blueprint;
  }

  void propose(const detail::Usage& usage) {
    plan_.propose(steps(), optimizer_, schedule_, clipping_, usage);
  }

  [[nodiscard]] detail::Supervisor& supervisor() const { return detail::supervisor_of(*world_); }
  [[nodiscard]] detail::Call call(detail::CallName name) const {
    return {.name = name, .object = object_};
  }

  World* world_;
  std::int32_t object_;
  Optimizer optimizer_;
  double initial_lr_;
  typename Chosen::Clipping clipping_;
  typename Chosen::Schedule schedule_;
  Observers observers_;
  detail::LossScale loss_scale_;
  Summing summing_;
  detail::Tally tally_;
  detail::Commits commits_;
  detail::StepPlan plan_;
  Buckets buckets_;
  detail::Blueprint blueprint_;
  detail::Usage usage_{blueprint_.layout.tensors()};
  Communicator communicator_;
  Backend backend_;
  detail::CallGuard guard_{supervisor(), backend_};
  std::unique_ptr<detail::Replica<Stage>> replica_;
  std::int64_t rewrites_ = 0;  // How often anything but a step has changed the state.
};

template <class M, class... Policies>
Trainer(M&, World&, Policies&&...) -> Trainer<M, std::remove_cvref_t<Policies>...>;

}  // namespace ddp
