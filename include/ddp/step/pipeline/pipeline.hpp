#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/policy/pipelining/concept.hpp"
#include "ddp/step/forward.hpp"
#include "ddp/step/pipeline/pass.hpp"
#include "ddp/step/pipeline/schedule_cache.hpp"
#include "ddp/step/reducer.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/step_state.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Runs one step's or one evaluation's passes on this rank, in the order of a schedule.
///
/// Each backward pass, with the forward passes that come just before it, is one closure of the
/// `Reducer`. So on one stage a micro-batch is exactly what it is without a pipeline.
class PipelineRun {
 public:
  /// Returns the seed for a stage of a micro-batch.
  using SeedOf = FunctionRef<FrameworkHook::Seed(std::int64_t micro_batch, int stage)>;

  static constexpr std::int64_t max_passes = std::int64_t{1} << 24U;

  /// Throws if the number of micro-batches is out of range.
  PipelineRun(Replica& replica, std::int64_t micro_batches, ForwardFunction forward)
      : replica_{&replica},
        context_{&replica.context()},
        stages_{context_->stages},
        micro_batches_{micro_batches},
        forward_{forward},
        shared_{context_->mailbox, context_->backend,
                context_->pipeline_group != nullptr ? context_->pipeline_group->size() : 1} {
    if (micro_batches < 0 || micro_batches > max_passes / stages_) {
      throw_error("a pipeline of ", stages_, " stages takes 0 to ", max_passes / stages_,
                  " micro-batches, not ", micro_batches);
    }
  }

  /// Collective. Adds the gradients and the losses of the micro-batches to the step. Returns
  /// whether it has run a last closure.
  bool train(ScheduleCache& schedules, ListActions list, StepState& state, SeedOf seed_of) {
    // Sharded gradients make the replicas meet in each closure. They could deadlock on different
    // schedules, so all take the longest one, and leave out the micro-batches that they lack.
    const bool is_in_lockstep = context_->stage.shards_gradients && stages_ > 1;
    std::vector<PipelineAction> actions = agree_on_actions(
        schedules, list, is_in_lockstep ? context_->world->max(micro_batches_) : micro_batches_,
        "step");
    // A closure of its own would cost a reduction of sharded gradients, and change exact sums.
    if (stages_ == 1 || is_in_lockstep || state.reproducible() != nullptr)
      std::erase_if(actions, is_a_pass_of<Kind::weights>);
    shared_.puts_off_work =
        std::any_of(actions.begin(), actions.end(), is_a_pass_of<Kind::weights>);

    const Stopwatch watch;
    const Seconds waited_before = shared_.mailbox->waited();
    for (std::span<const PipelineAction> rest = actions; !rest.empty();) {
      const auto backward = std::find_if_not(rest.begin(), rest.end(), is_a_pass_of<Kind::forward>);
      const std::span<const PipelineAction> forwards{rest.begin(), backward};
      rest = rest.subspan(forwards.size() + 1);
      run_closure(forwards, *backward, rest.empty(), state, seed_of);
    }
    PipelinePass::require_all_received(shared_, /*waits=*/true);
    const Seconds elapsed = watch.elapsed();
    state.set_pipeline_times({elapsed - (shared_.mailbox->waited() - waited_before), elapsed});
    if (actions.empty()) state.add_without_loss();
    return !actions.empty();
  }

  /// Collective. Runs the forward passes, and returns the loss that this rank has reported. The
  /// backward passes only send their end marks, which keeps a stage from running far ahead.
  Loss evaluate(ScheduleCache& schedules, ListActions list, ValueGatherer* gatherer) {
    Loss total;
    for (const PipelineAction& action :
         agree_on_actions(schedules, list, micro_batches_, "evaluate")) {
      PipelinePass& pass = await(action);
      if (action.kind == Kind::forward) {
        const auto run = [&] { pass.run_forward(forward_, nullptr, gatherer); };
        const std::span<FrameworkHook* const> hooks = context_->table->hooks();
        hooks.empty() ? run() : hooks.front()->run_evaluation(run);
        total.sum += pass.loss().sum;
        total.count += pass.loss().count;
      } else {
        pass.run_backward(nullptr);
        passes_.erase({action.micro_batch, action.stage});
      }
    }
    PipelinePass::require_all_received(shared_, /*waits=*/true);
    return total;
  }

 private:
  using Kind = PipelineAction::Kind;

  template <Kind Wanted>
  static bool is_a_pass_of(const PipelineAction& action) {
    return action.kind == Wanted;
  }

  /// Collective. Returns this rank's actions for `planned` micro-batches. Fails the job if the
  /// ranks of the pipeline have different numbers of micro-batches, or different schedules.
  std::vector<PipelineAction> agree_on_actions(ScheduleCache& schedules, ListActions list,
                                               std::int64_t planned, CallName name) const {
    World* group = context_->pipeline_group;
    const ScheduleCache::Schedule& schedule = schedules.get(
        list, {group != nullptr ? group->rank() : 0, shared_.ranks, stages_, planned});
    if (group == nullptr) return schedule.actions;
    const std::array own{micro_batches_, static_cast<std::int64_t>(schedule.fingerprint)};
    Supervisor& supervisor = supervisor_of(*group);
    const auto compare = [&](Bytes& /*result*/, int rank, std::span<const std::byte> part) {
      const auto theirs = read_as<std::array<std::int64_t, 2>>(part);
      if (theirs == own) return;
      const std::string other = supervisor.topology().describe(rank);
      supervisor.fail(theirs[0] != own[0]
                          ? concat("the ranks of a pipeline need the same micro-batches, but ",
                                   supervisor.name(), " has ", own[0], " and ", other, " has ",
                                   theirs[0])
                          : concat(supervisor.name(), " and ", other,
                                   " have different schedules for their pipeline"));
    };
    control_plane_of(*group).combine(context_->call(name), bytes_of(own), compare);
    return schedule.actions;
  }

  /// Waits until the action can start, and returns its pass.
  PipelinePass& await(const PipelineAction& action) {
    const PipelinePass::Position position{action.stage, stages_, action.micro_batch};
    PipelinePass& pass =
        passes_.try_emplace({action.micro_batch, action.stage}, shared_, position).first->second;
    if (action.kind != Kind::weights)
      pass.await(action.kind == Kind::forward ? Traffic::activations : Traffic::gradients);
    return pass;
  }

  void record(const PipelineAction& action, FunctionRef<void()> work) const {
    if (stages_ == 1) return work();
    constexpr std::array kinds{StepEvent::Kind::forward, StepEvent::Kind::backward,
                               StepEvent::Kind::weights};
    context_->queue->timeline().record({.kind = kinds.at(static_cast<std::size_t>(action.kind)),
                                        .stage = action.stage,
                                        .micro_batch = action.micro_batch},
                                       StreamKind::compute, work);
  }

  void run_forward(const PipelineAction& action, const Backward& outer, SeedOf seed_of) {
    if (action.micro_batch >= micro_batches_) return;
    PipelinePass& pass = await(action);
    for (FrameworkHook* hook : context_->table->hooks())
      hook->begin_forward(seed_of(action.micro_batch, action.stage).key);
    record(action, [&] { pass.run_forward(forward_, &outer, nullptr); });
  }

  /// `last` is a backward or a `weights` action.
  void run_closure(std::span<const PipelineAction> forwards, const PipelineAction& last,
                   bool ends_step, StepState& state, SeedOf seed_of) {
    const PipelinePass::Position position{last.stage, stages_, last.micro_batch};
    const bool exists = last.micro_batch < micro_batches_;
    const TiedTensors* tied =
        exists && state.reproducible() != nullptr ? replica_->tied_tensors() : nullptr;
    const auto closure = [&](Backward& outer) {
      for (const PipelineAction& action : forwards) run_forward(action, outer, seed_of);
      if (!exists) return Loss{};
      PipelinePass& pass = await(last);
      if (tied != nullptr) tied->take_over(position);
      replica_->reducer().repeat_announcements();
      record(last, [&] {
        last.kind == Kind::backward ? pass.run_backward(&outer) : pass.run_weights(outer);
      });
      return pass.loss();
    };
    const auto on_written = [&] {
      if (tied != nullptr) tied->pass_on(position);
    };
    const bool ends_pass = last.kind == Kind::weights || !shared_.puts_off_work;
    const Reducer::Part part{&announced_[last.micro_batch], ends_pass && last.stage < shared_.ranks,
                             on_written};
    const Loss loss =
        replica_->reducer().run(closure, ends_step, seed_of(last.micro_batch, last.stage), &part);

    const bool has_loss = exists && last.kind == Kind::backward && last.stage + 1 == stages_;
    has_loss ? state.add(loss) : state.add_without_loss();
    if (ends_pass) passes_.erase({last.micro_batch, last.stage});
    if (part.ends_micro_batch) announced_.erase(last.micro_batch);
  }

  Replica* replica_;
  const StepContext* context_;
  int stages_;
  std::int64_t micro_batches_;
  ForwardFunction forward_;
  PipelinePass::Shared shared_;
  std::map<std::pair<std::int64_t, int>, PipelinePass> passes_;  // By micro-batch and stage.
  std::map<std::int64_t, Reducer::Announced> announced_;         // By micro-batch.
};

}  // namespace ddp::detail
