#pragma once

#include <string_view>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/half.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/step/backend/typed_backend.hpp"
#include "ddp/step/loss_scale.hpp"
#include "ddp/step/books/settings.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/step/reproducible_sum.hpp"
#include "ddp/step/unused_tensors.hpp"
#include "ddp/step/trainer_core.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/step/setup/gradients.hpp"
#include "ddp/step/setup/groundwork.hpp"
#include "ddp/step/tuning/bucket_tuner.hpp"
#include "ddp/step/watch/observers.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What a trainer consists of, given a policy for each role: those policies' values, and the
/// machinery that is instantiated for them.
template <class Chosen>
class Parts {
  using Communicator = typename Chosen::Communicator;
  using Optimizer = typename Chosen::Optimizer;
  using Precision = typename Chosen::Precision;
  using Stage = typename Chosen::Sharding;
  using Summation = typename Chosen::Summation;
  using Watchers = Observers<typename Chosen::Observers>;
  using Buckets = BucketTuner<typename Chosen::BucketPolicy>;
  using Rule = RuleOf<Optimizer>;
  using Value = typename Precision::Value;
  using Wire = typename Summing<Summation>::template WireFor<typename Precision::Wire>;
  using Backend =
      TypedBackend<Communicator, KernelRuleOf<Optimizer>, Value, Wire, Stage::shards_state>;

 public:
  /// What the update computes in.
  using Number = Wide<Value>;
  static constexpr bool is_watched = Watchers::are_any || Buckets::can_learn;

  /// Collective. See `take_policy`.
  template <class... Given>
  Parts(ModelRef model, World& world, Given&&... given)  // NOLINT(*-missing-std-forward)
      : optimizer{take_policy<Optimizer, Given...>(world, given...)},
        settings{optimizer},
        clipping{take_policy<typename Chosen::Clipping, Given...>(world, given...)},
        schedule{take_policy<typename Chosen::Schedule, Given...>(world, given...)},
        observers{Watchers::template take<Given...>(world, given...)},
        buckets{take_policy<typename Chosen::BucketPolicy, Given...>(world, given...)},
        groundwork{survey(model, world, take_policy<Precision, Given...>(world, given...),
                          take_policy<Summation, Given...>(world, given...))},
        communicator{take_policy<Communicator, Given...>(world, given...)},
        backend{Backend::make(supervisor_of(world), communicator,
                              take_policy<Stream, Given...>(world, given...))},
        engine{
            groundwork, backend, {Rule::states, Rule::coefficients, TensorOptimizer<Optimizer>}} {
    observers.start();
  }

  /// What the observers and the bucket policy want to know of the next step.
  [[nodiscard]] StepNeeds needs() const {
    StepNeeds all = observers.needs(engine.steps());
    return all |= {.events = buckets.is_learning(engine.world())};
  }

  void emit_state(const Scope& scope) {
    const std::vector<std::string_view> states(Optimizer::state_names.begin(),
                                               Optimizer::state_names.end());
    engine.emit_state(scope, states, [&](const Scope& books) {
      settings.emit(books, optimizer);
      const StateVisitor visit = visitor_in(books);
      visit_if_stateful(visit, "optimizer", optimizer);
      visit_if_stateful(visit, "clipping", clipping);
      visit_if_stateful(visit, "schedule", schedule);
      visit_if_stateful(visit, "communicator", communicator);
    });
  }

  // In the order in which they must be built.
  Optimizer optimizer;
  Settings settings;
  typename Chosen::Clipping clipping;
  typename Chosen::Schedule schedule;
  Watchers observers;
  Buckets buckets;
  Groundwork<Stage, Summation> groundwork;
  Communicator communicator;
  Backend backend;
  Engine<Stage, Summation> engine;

 private:
  Groundwork<Stage, Summation> survey(ModelRef model, World& world, const Precision& precision,
                                      Summation summation) {
    const auto plan_buckets = [&](const Gradients& all) { return buckets.first_plan(all); };
    const auto propose = [&](StepPlan& plan, const UnusedTensors& usage) {
      plan.propose(0, optimizer, schedule, clipping, usage);
    };
    return {world,
            LossScale{precision},
            summation,
            {model, formats_of<Value, Wire>(), names_of(typename Chosen::All{}), plan_buckets,
             propose}};
  }

  template <class Policy>
  static void visit_if_stateful(const StateVisitor& visit, std::string_view name, Policy& policy) {
    if constexpr (HasMemberState<Policy> || HasFreeState<Policy>) visit(name, policy);
  }
};

}  // namespace ddp::detail
