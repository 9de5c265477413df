#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>
#include <utility>

#include "ddp/defaults.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/error.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/stream/stream.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/blueprint.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/placement.hpp"
#include "ddp/step/readiness.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/tally.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/together.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Trains one model on all ranks of a world, and keeps the replicas bit-identical.
///
/// `Policies` come in any order, each role at most once, and a role that is left out has its
/// default. The model and the world must outlive the trainer. If a step fails on one rank, it
/// throws an `Error` on all, and the job is over.
template <class M, class... Policies>
class Trainer {
  using Chosen = detail::WithDefaults<Policies...>;
  using Scalar = typename Chosen::Precision::Scalar;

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
        clipping_{detail::take_policy<typename Chosen::Clipping, Given...>(world, given...)},
        schedule_{detail::take_policy<typename Chosen::Schedule, Given...>(world, given...)},
        blueprint_{
            survey(detail::ModelRef{model},
                   detail::take_policy<typename Chosen::BucketPolicy, Given...>(world, given...))},
        communicator_{detail::take_policy<Communicator, Given...>(world, given...)},
        replica_{supervisor().guard([&] {
          return Replica{world, communicator_,
                         detail::take_policy<Stream, Given...>(world, given...), blueprint_.layout,
                         blueprint_.placement};
        })},
        readiness_{blueprint_.layout, blueprint_.placement} {
    detail::check_policies(detail::TypeList<Policies...>{});
    detail::check_values<std::remove_cvref_t<Given>...>(typename Chosen::All{},
                                                        detail::TypeList<Policies...>{});
    guarded([&] {
      replica_.broadcast_buffers(blueprint_.layout);
      replica_.broadcast_values(blueprint_.layout);
    });
  }

  /// Runs a micro-batch, and keeps its gradient for the next `step`. It does not communicate, so
  /// ranks may run different numbers of them.
  template <Closure F>
  void accumulate(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    guarded([&] { run(std::ref(closure), Buckets::hold); });
  }

  /// Collective. Runs the last micro-batch, reducing its gradients as they become ready, and
  /// updates the values with the mean gradient over all ranks and micro-batches.
  template <Closure F>
  StepReport step(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    detail::Decision decision;
    guarded([&] {
      run(std::ref(closure), Buckets::send);
      supervisor().enter(call("step"));
      replica_.await_buckets();
      propose(blueprint_.placement);
      plan_.agree(*world_, call("step"), tally_.loss());
      decision = replica_.update(plan_);
    });
    tally_.close(decision);
    const Loss total = plan_.total();
    return {.loss = total.count > 0 ? total.sum / total.count : 0,
            .count = total.count,
            .grad_norm = decision.grad_norm,
            .lr = plan_.lr(),
            .loss_scale = loss_scale,
            .updated = decision.update};
  }

  /// Collective. A step with nothing further to add.
  StepReport step() {
    return step([](Backward& /*pass*/) { return Loss{}; });
  }

  /// Collective, between steps. Call it after writing to the values: all ranks take rank 0's.
  void values_changed() {
    guarded([&] {
      if (tally_.is_open()) {
        detail::throw_error("values_changed() must come between steps, not after accumulate()");
      }
      blueprint_.layout.require_unmoved();
      detail::star_of(*world_).barrier(call("values_changed"));
      replica_.broadcast_values(blueprint_.layout);
    });
  }

  /// The number of updates so far. A step that was skipped does not count.
  [[nodiscard]] std::int64_t steps() const { return tally_.updates(); }

  /// The live optimizer. Change it alike on all ranks.
  [[nodiscard]] Optimizer& optimizer() { return optimizer_; }
  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }

  /// For use between steps.
  [[nodiscard]] Communicator& communicator() { return communicator_; }

 private:
  using Replica = detail::Replica<Communicator, detail::RuleOf<Optimizer>, Scalar>;

  enum class Buckets : bool { hold, send };
  static constexpr float loss_scale = 1;

  /// Runs one closure. The model's storage is looked at before each time that it is touched.
  void run(detail::FunctionRef<Loss(Backward&)> closure, Buckets buckets) {
    const detail::Layout& layout = blueprint_.layout;
    const auto send_complete_buckets = [&] {
      if (buckets == Buckets::hold) return;
      while (const auto bucket = readiness_.release()) replica_.send(*bucket);
    };
    const auto on_ready = [&](std::span<const std::byte> gradient) {
      readiness_.announce(gradient, layout);
      send_complete_buckets();
    };

    layout.require_unmoved();
    if (!tally_.is_open()) replica_.zero_gradients();
    readiness_.restart();
    Backward pass{on_ready, loss_scale};
    tally_.add(closure(pass));
    layout.require_unmoved();
    readiness_.announce_all();
    send_complete_buckets();
  }

  /// Collective. Throws on every rank if the model or a setting is wrong, or differs between ranks.
  detail::Blueprint survey(detail::ModelRef model, const typename Chosen::BucketPolicy& buckets) {
    const detail::Call building = call("Trainer");
    detail::Blueprint blueprint = detail::make_together(*world_, building, [&] {
      detail::Layout layout{model};
      detail::require_type(layout.tensors(), detail::data_type_of<Scalar>());
      detail::Placement placement{layout.tensors(), buckets};
      propose(placement);
      return detail::Blueprint{std::move(layout), std::move(placement)};
    });
    detail::require_same_text(
        *world_, building,
        detail::describe_policies(typename Chosen::All{}) + blueprint.describe());
    plan_.agree(*world_, building, Loss{});
    return blueprint;
  }

  void propose(const detail::Placement& placement) {
    plan_.propose(steps(), optimizer_, schedule_, clipping_, placement.groups());
  }

  /// Runs one of the public calls. If it throws, every rank does, and no bucket is left in flight.
  void guarded(detail::FunctionRef<void()> body) {
    if (is_busy_) detail::throw_error("a closure cannot call its own trainer");
    supervisor().throw_if_failed();
    is_busy_ = true;
    try {
      supervisor().guard(body);
    } catch (...) {
      replica_.abandon_buckets();
      is_busy_ = false;
      throw;
    }
    is_busy_ = false;
  }

  [[nodiscard]] detail::Supervisor& supervisor() const { return detail::supervisor_of(*world_); }
  [[nodiscard]] detail::Call call(detail::CallName name) const {
    return {.name = name, .object = object_};
  }

  World* world_;
  std::int32_t object_;
  Optimizer optimizer_;
  typename Chosen::Clipping clipping_;
  typename Chosen::Schedule schedule_;
  detail::Tally tally_;
  detail::StepPlan plan_;
  detail::Blueprint blueprint_;
  Communicator communicator_;
  Replica replica_;
  detail::Readiness readiness_;
  bool is_busy_ = false;
};

template <class M, class... Policies>
Trainer(M&, World&, Policies&&...) -> Trainer<M, std::remove_cvref_t<Policies>...>;

}  // namespace ddp
