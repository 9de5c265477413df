#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/checkpoint/export_weights.hpp"
#include "ddp/checkpoint/import_weights.hpp"
#include "ddp/checkpoint/load.hpp"
#include "ddp/checkpoint/save.hpp"
#include "ddp/checkpoint/state/job_state.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/defaults.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/result_within.hpp"
#include "ddp/detail/timesheet.hpp"
#include "ddp/half.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/stream/stream.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/engine.hpp"
#include "ddp/step/finished_step.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/step/gradients.hpp"
#include "ddp/step/groundwork.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/loss_scale.hpp"
#include "ddp/step/memory_report.hpp"
#include "ddp/step/named.hpp"
#include "ddp/step/observers.hpp"
#include "ddp/step/saved_policies.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/summing.hpp"
#include "ddp/step/tuning/bucket_tuner.hpp"
#include "ddp/step/typed_backend.hpp"
#include "ddp/step/usage.hpp"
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
  using Summation = typename Chosen::Summation;
  using Observers = detail::Observers<typename Chosen::Observers>;

 public:
  using Communicator = typename Chosen::Communicator;
  using Optimizer = typename Chosen::Optimizer;

  /// Collective. Takes values for any of the policies, and builds the others. Checks that the
  /// ranks are alike, then gives them all rank 0's values and buffers.
  template <class... Given>
  Trainer(M& model, World& world, Given&&... given)  // NOLINT(*-missing-std-forward)
      : optimizer_{detail::take_policy<Optimizer, Given...>(world, given...)},
        initial_lr_{optimizer_.lr},
        clipping_{detail::take_policy<typename Chosen::Clipping, Given...>(world, given...)},
        schedule_{detail::take_policy<typename Chosen::Schedule, Given...>(world, given...)},
        observers_{Observers::template take<Given...>(world, given...)},
        buckets_{detail::take_policy<typename Chosen::BucketPolicy, Given...>(world, given...)},
        groundwork_{survey(model, world, detail::take_policy<Numbers, Given...>(world, given...),
                           detail::take_policy<Summation, Given...>(world, given...))},
        communicator_{detail::take_policy<Communicator, Given...>(world, given...)},
        backend_{Backend::make(detail::supervisor_of(world), communicator_,
                               detail::take_policy<Stream, Given...>(world, given...))},
        engine_{
            groundwork_, backend_, {Rule::states, Rule::coefficients, TensorOptimizer<Optimizer>}} {
    detail::check_policies(detail::TypeList<Policies...>{});
    detail::check_values<std::remove_cvref_t<Given>...>(typename Chosen::All{},
                                                        detail::TypeList<Policies...>{});
    detail::check_same_device<Optimizer, typename Communicator::Device>();
    observers_.start();
  }

  /// Runs a micro-batch, and keeps its gradient for the next `step`. Ranks may run different
  /// numbers of them. It communicates only under `Zero2` and `Zero3`.
  template <Closure F>
  void accumulate(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    run(std::ref(closure), /*is_last=*/false);
  }

  /// Collective. Runs the last micro-batch, reducing its gradients as they become ready, and
  /// updates the values with the mean gradient over all ranks and micro-batches.
  template <Closure F>
  StepReport step(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    run(std::ref(closure), /*is_last=*/true);
    return conclude(/*has_run_last=*/true);
  }

  /// Collective. A step with nothing further to add.
  StepReport step() { return conclude(/*has_run_last=*/false); }

  /// Collective, between steps. Call it after writing to the values: all ranks take rank 0's.
  void values_changed() { engine_.values_changed(); }

  /// Collective, between steps. All ranks take rank 0's buffers, as before an evaluation.
  void broadcast_buffers() { engine_.broadcast_buffers(); }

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
        sizeof...(parts) == 0 ? engine_.for_each_own_lease(action)
                              : detail::for_each_lease(action, parts...);
      };
      return detail::result_within(function, [&](auto body) { engine_.with_values(list, body); });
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

  [[nodiscard]] MemoryReport memory() const { return engine_.memory(); }

  /// The number of updates so far. A step that was skipped does not count.
  [[nodiscard]] std::int64_t steps() const { return engine_.steps(); }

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
  using Wire = typename detail::Summing<Summation>::template WireFor<typename Numbers::Wire>;
  using Backend = detail::TypedBackend<Communicator, detail::KernelRuleOf<Optimizer>, Value, Wire,
                                       Stage::shards_state>;
  using Buckets = detail::BucketTuner<typename Chosen::BucketPolicy>;

  static constexpr bool is_watched = Observers::are_any || Buckets::can_learn;

  void run(detail::FunctionRef<Loss(Backward&)> closure, bool is_last) {
    engine_.within_step(detail::Activity::compute, [&] {
      begin_step();
      engine_.run(closure, is_last);
    });
  }

  StepReport conclude(bool has_run_last) {
    engine_.within_step(detail::Activity::update, [&] {
      begin_step();
      engine_.complete_gradients(has_run_last);
      engine_.agree_on_plan(optimizer_, schedule_, clipping_);
      engine_.template update<detail::Wide<Value>>(optimizer_);
    });
    const StepReport report = engine_.close_step();
    if constexpr (is_watched)
      engine_.review(report, [&](const FinishedStep& step) { observers_.tell(step); }, buckets_);
    return report;
  }

  void begin_step() {
    if (!engine_.begin_step()) return;
    if constexpr (is_watched) {
      StepNeeds needs = observers_.needs(steps());
      engine_.watch(needs |= {.events = buckets_.is_learning(engine_.world())});
    }
  }

  detail::Groundwork<Stage, Summation> survey(M& model, World& world, const Numbers& precision,
                                              Summation summation) {
    const auto plan_buckets = [&](const detail::Gradients& all) {
      return buckets_.first_plan(all);
    };
    const auto propose = [&](detail::StepPlan& plan, const detail::Usage& usage) {
      plan.propose(0, optimizer_, schedule_, clipping_, usage);
    };
    return {world,
            detail::LossScale{precision},
            summation,
            {detail::ModelRef{model}, detail::formats_of<Value, Wire>(),
             detail::names_of(typename Chosen::All{}), plan_buckets, propose}};
  }

  template <class... Extras>
  detail::JobState state_with(Extras&&... extras) {
    return engine_.job_state(detail::with_extras(*this, std::forward<Extras>(extras)...),
                             sizeof...(extras));
  }

  void emit_state(const detail::Scope& scope) {
    const std::vector<std::string_view> states(Optimizer::state_names.begin(),
                                               Optimizer::state_names.end());
    engine_.emit_state(scope, states, [&](const StateVisitor& visit) {
      detail::visit_rate(visit, optimizer_, initial_lr_);
      detail::visit_policies(visit, optimizer_, clipping_, schedule_, communicator_);
    });
  }

  Optimizer optimizer_;
  double initial_lr_;
  typename Chosen::Clipping clipping_;
  typename Chosen::Schedule schedule_;
  Observers observers_;
  Buckets buckets_;
  detail::Groundwork<Stage, Summation> groundwork_;
  Communicator communicator_;
  Backend backend_;
  detail::Engine<Stage, Summation> engine_;
};

template <class M, class... Policies>
Trainer(M&, World&, Policies&&...) -> Trainer<M, std::remove_cvref_t<Policies>...>;

}  // namespace ddp
