#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "ddp/checkpoint/checkpoints.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/checkpoint/weights.hpp"
#include "ddp/count.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/model/selector.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/forward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/policy_set.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/tensor_ref.hpp"
#include "ddp/step/trainer_core.hpp"
#include "ddp/world/mesh.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Trains one model on all ranks of a world or a mesh, and keeps the replicas bit-identical.
///
/// `Policies` come in any order, each role but the observer's at most once, and a role that is left
/// out has its default. The model and the world or mesh must outlive the trainer. If a step fails
/// on one rank, it throws an `Error` on all, and the job is over.
template <class M, class... Policies>
class Trainer {
  using Chosen = detail::WithDefaults<Policies...>;
  using PolicySet = detail::PolicySet<Chosen>;
  using ErasedCommunicator = typename PolicySet::ErasedCommunicator;

 public:
  using Communicator = typename Chosen::Communicator;
  using Optimizer = typename Chosen::Optimizer;

  /// Collective. Takes values for any of the policies, and builds the others. Checks that the
  /// ranks are alike, then gives them all rank 0's values and buffers.
  template <class... Given>
  Trainer(M& model, World& world, Given&&... given)
      : Trainer{detail::Placement{&world}, model, std::forward<Given>(given)...} {}

  /// Collective. Does the same for a model that may be split over the mesh's other two axes. The
  /// communicator and the sharding work along the data axis.
  template <class... Given>
  Trainer(M& model, const Mesh& mesh, Given&&... given)
      : Trainer{detail::Placement{&mesh.world(), &mesh, &PolicySet::make_tensor_communicator},
                model, std::forward<Given>(given)...} {}

  /// A mesh must outlive its trainer, so it cannot be a temporary.
  template <class... Given>
  Trainer(M& model, const Mesh&& mesh, Given&&... given) = delete;

  /// Runs a micro-batch, and keeps its gradient for the next `step`. Ranks may run different
  /// numbers of them. It communicates only under `Zero2` and `Zero3`.
  template <Closure F>
  void accumulate(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    run_closure(std::ref(closure), /*is_last=*/false);
  }

  /// Collective. Runs the last micro-batch, reducing its gradients as they become ready, and
  /// updates the values with the mean gradient over all ranks and micro-batches.
  template <Closure F>
  StepReport step(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    run_closure(std::ref(closure), /*is_last=*/true);
    return finish_step(/*has_run_last=*/true);
  }

  /// Collective. Runs a whole step through a pipeline. `forward` is called for each micro-batch on
  /// each stage that this rank holds, and returns the backward function of that pass. The ranks of
  /// one replica need the same number of micro-batches, but replicas may differ.
  template <std::invocable<Forward&> F>
  StepReport step(Count micro_batches, F&& forward) {  // NOLINT(*-missing-std-forward)
    return finish_step(run_pipeline(micro_batches, forward));
  }

  /// Collective. Applies what `accumulate` or `reduce` has gathered, without another closure.
  StepReport step() { return finish_step(/*has_run_last=*/false); }

  /// Collective. Runs the last micro-batch and sums the gradient over the ranks, but applies
  /// nothing. The report has the loss and the norm. Call `step()` or `skip()` next.
  template <Closure F>
  StepReport reduce(F&& closure) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    run_closure(std::ref(closure), /*is_last=*/true);
    return finish_reduce(/*has_run_last=*/true);
  }

  /// Collective. Does the same for the micro-batches of a pipeline.
  template <std::invocable<Forward&> F>
  StepReport reduce(Count micro_batches, F&& forward) {  // NOLINT(*-missing-std-forward)
    return finish_reduce(run_pipeline(micro_batches, forward));
  }

  /// Collective. Does the same for what `accumulate` has gathered, without another closure.
  StepReport reduce() { return finish_reduce(/*has_run_last=*/false); }

  /// Collective, after `reduce`. Returns the norm of each tensor's mean gradient before clipping,
  /// by name. Frozen tensors are left out.
  [[nodiscard]] std::map<std::string, double> gradient_norms() { return core_.gradient_norms(); }

  /// Collective. Drops the gradient, and undoes what its closures wrote to the buffers. It does not
  /// count as a step.
  StepReport skip() {
    if (!core_.is_reduced()) reduce();
    core_.within_step(detail::Activity::update, [&] {
      core_.agree_on_plan("skip");
      core_.drop_gradient();
    });
    return end_step();
  }

  /// Collective, between steps. Stops training the selected tensors. They no longer count in the
  /// norm, and one that is frozen from the start has no optimizer state until it trains.
  void freeze(const Selector& selector) { core_.set_frozen(selector, true); }

  /// Collective, between steps. Trains the selected tensors again.
  void unfreeze(const Selector& selector) { core_.set_frozen(selector, false); }

  /// Collective, between steps. Call it after writing to the values or the buffers: all ranks
  /// take rank 0's, or for a split tensor those of their data group's rank 0.
  void values_changed() { core_.values_changed(); }

  /// Collective, between steps. All ranks take rank 0's buffers, as they do after each step. On a
  /// mesh that is rank 0 of each data group, and unmarked buffers must be equal on a tensor group.
  void broadcast_buffers() { core_.broadcast_buffers(); }

  /// Collective, outside closures. Returns `function()`, during which the values exist even under
  /// `Zero3`: those of `parts`, which are `Parameter`s, sub-models, or libtorch's modules and
  /// tensors, or else all. It may write them. At the other stages it only waits for what
  /// `overlap_gather` has left in flight.
  template <std::invocable Function, class... Modules>
  std::invoke_result_t<Function&> with_values(
      Function function,
      Modules&&... parts) {  // NOLINT(*-missing-std-forward)
    if constexpr (!Chosen::Sharding::shards_values) {
      core_.await_gather();
      return function();
    } else {
      const auto list = [&](auto action) {
        sizeof...(parts) == 0 ? core_.for_each_shard_handle(action)
                              : detail::for_each_shard_handle(action, parts...);
      };
      return detail::result_within(function, [&](auto body) { core_.with_values(list, body); });
    }
  }

  /// Collective, between steps. Returns `function()`, during which `run_block` gathers the weights
  /// of one block at a time under `Zero3`. Ranks may run different blocks, or none, but the
  /// function must make no other collective call. At the other stages it is `with_values`.
  template <std::invocable Function>
  std::invoke_result_t<Function&> evaluate(Function function) {
    if constexpr (!Chosen::Sharding::shards_values) {
      core_.await_gather();
      return function();
    } else {
      return detail::result_within(function, [&](auto body) { core_.evaluate(body); });
    }
  }

  /// Collective, between steps. Runs only the forward passes of a pipeline, and returns the sum of
  /// all replicas' losses. What `forward` returns is dropped at once.
  template <std::invocable<Forward&> F>
  Loss evaluate(Count micro_batches, F&& forward) {  // NOLINT(*-missing-std-forward)
    return core_.evaluate(micro_batches, [&](Forward& pass) {
      static_cast<void>(forward(pass));
      return detail::BackwardFunction{};
    });
  }

  /// Collective, between steps. Returns `function()`, during which the model has the averaged
  /// weights and buffers of `Ema`. It may evaluate and export them. What it writes to buffers is
  /// undone.
  template <std::invocable Function>
  std::invoke_result_t<Function&> with_average(Function function) {
    static_assert(PolicySet::averages, "ddp: with_average() needs the policy ddp::Ema.");
    return detail::result_within(function, [&](auto body) { core_.with_average(body); });
  }

  /// Collective, between steps. Writes all that training needs to go on, and the extras: samplers,
  /// models, other trainers, or anything with `visit_state`. The checkpoint replaces any that is in
  /// `directory` atomically. If that fails, every rank throws, and training can go on.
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
    const detail::StateDict state = state_with(extras...);
    detail::load_checkpoint(state, directory);
  }

  /// Collective, between steps. Writes the values and buffers as one safetensors file.
  void export_weights(const std::string& file, const ExportOptions& options = {}) {
    detail::export_state(state_with(), file, options);
  }

  /// Collective, between steps. Reads the values and buffers from a safetensors file, an index of
  /// shards, or a model's folder. The optimizer's state stays as it is.
  ImportReport import_weights(const std::string& path, const ImportOptions& options = {}) {
    return detail::import_state(state_with(), path, options);
  }

  /// Returns the bytes of this rank's training state.
  [[nodiscard]] MemoryReport memory() const { return core_.memory(); }

  /// Returns the number of updates so far. A step that was skipped does not count.
  [[nodiscard]] std::int64_t steps() const { return core_.steps(); }

  /// Returns the trainer's optimizer. Any change to it must be the same on all ranks.
  [[nodiscard]] Optimizer& optimizer() { return policies_.optimizer(); }
  [[nodiscard]] const Optimizer& optimizer() const { return policies_.optimizer(); }

  /// Returns the trainer's communicator, which the program may use between steps. So from this
  /// call on, `overlap_gather` has no effect.
  [[nodiscard]] Communicator& communicator() {
    core_.stop_overlapping_gathers();
    return own_communicator();
  }

  /// Returns the trainer's own copy of one of its observers.
  template <Observer O>
  [[nodiscard]] O& observer() {
    return policies_.template observer<O>();
  }

 private:
  friend detail::StateAccess;

  static constexpr bool is_measured = PolicySet::has_observers || PolicySet::tunes_buckets;

  // NOLINTBEGIN(bugprone-use-after-move): each use of `given` takes only its own policies.
  template <class... Given>
  Trainer(detail::Placement ranks, M& model, Given&&... given)
      : policies_{*ranks.all_ranks, std::forward<Given>(given)...},
        core_{ranks, policies_,
              PolicySet::setup(detail::ModelRef{model}, *ranks.all_ranks,
                               std::forward<Given>(given)...),
              [&]() -> std::unique_ptr<detail::AnyCommunicator> {
                return std::make_unique<ErasedCommunicator>([&] {
                  return detail::take_policy<Communicator, Given...>(ranks.data_group(), given...);
                });
              }} {
    detail::assert_policies(detail::TypeList<Policies...>{});
    detail::check_values<std::remove_cvref_t<Given>...>(typename Chosen::Common{},
                                                        detail::TypeList<Policies...>{});
    if constexpr (PolicySet::sees_whole_tensors) policies_.prepare_tensor_optimizers();
  }
  // NOLINTEND(bugprone-use-after-move)

  /// Runs one micro-batch. In the last, each bucket's reduction starts when its gradients are
  /// ready.
  void run_closure(detail::FunctionRef<Loss(Backward&)> closure, bool is_last) {
    core_.within_step(detail::Activity::compute, [&] {
      begin_step();
      core_.run_closure(closure, is_last);
    });
  }

  /// Runs all passes of a step in the schedule's order. Returns false if there were none.
  bool run_pipeline(std::int64_t micro_batches, auto& forward) {
    bool has_run_last = false;
    core_.within_step(detail::Activity::compute, [&] {
      begin_step();
      has_run_last = core_.run_pipeline(
          micro_batches, [&](Forward& pass) { return detail::call_forward(forward, pass); });
    });
    return has_run_last;
  }

  /// Runs all of a step that follows its closures.
  StepReport finish_step(bool has_run_last) {
    core_.within_step(detail::Activity::update, [&] {
      begin_step();
      // Waits until the gradients are summed over the ranks.
      if (!core_.is_reduced()) core_.finish_reduction(has_run_last);
      // One small message carries the count, the rate, the coefficients and the fingerprints.
      core_.agree_on_plan("step");
      // The reductions have left the norm's terms. One pass divides by the count, clips and
      // updates.
      if constexpr (PolicySet::sees_whole_tensors) {
        core_.update_with_tensors(
            [&](const detail::AnyWholeTensor& any) { policies_.update_tensor(core_, any); },
            [&] { policies_.finish_tensors(core_); });
      } else {
        core_.update();
      }
      // If each rank has updated only a part, it waits for the other parts, or gathers them.
      core_.finish_update();
    });
    return end_step();
  }

  /// Runs a step as far as its norm.
  StepReport finish_reduce(bool has_run_last) {
    StepReport report;
    core_.within_step(detail::Activity::update, [&] {
      begin_step();
      core_.finish_reduction(has_run_last);
      core_.agree_on_plan("reduce");
      report = core_.pause_before_update();
    });
    return report;
  }

  StepReport end_step() {
    const StepReport report = core_.end_step();
    if constexpr (is_measured)
      core_.observe(report, [&](const FinishedStep& step) { policies_.notify_observers(step); });
    if constexpr (PolicySet::tunes_buckets) core_.tune_buckets();
    return report;
  }

  void begin_step() {
    [[maybe_unused]] const bool is_new = core_.begin_step();
    if constexpr (is_measured) {
      if (is_new) core_.measure(policies_.needs(steps()));
    }
  }

  template <class... Extras>
  detail::StateDict state_with(Extras&&... extras) {
    const auto names = detail::names_of_extras(extras...);
    return core_.state_dict(detail::with_extras(*this, names, std::forward<Extras>(extras)...),
                            names);
  }

  Communicator& own_communicator() {
    return static_cast<ErasedCommunicator&>(core_.communicator()).get();
  }

  void emit_state(const detail::Scope& scope) {
    core_.emit_state(scope, [&](const detail::Scope& own) {
      policies_.emit(own, core_.group_checksums(), own_communicator());
    });
  }

  PolicySet policies_;
  detail::TrainerCore core_;
};

template <class M, class... Policies>
Trainer(M&, World&, Policies&&...) -> Trainer<M, std::remove_cvref_t<Policies>...>;

template <class M, class... Policies>
Trainer(M&, const Mesh&, Policies&&...) -> Trainer<M, std::remove_cvref_t<Policies>...>;

}  // namespace ddp
