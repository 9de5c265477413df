#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/step/announcements.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/bucket_order.hpp"
#include "ddp/step/checks/first_norm.hpp"
#include "ddp/step/checks/gradient_check.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/step_state.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/saved_sums.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Runs a step's closures, hears their `ready` calls, and starts the reduction of each bucket that
/// is complete. Ranks may finish gradients in any order, but all start the buckets in one order.
///
/// Whole gradients are reduced in a step's last closure. Sharded ones are reduced in every closure,
/// so a rank with fewer closures than its peers runs empty ones beside theirs.
///
/// Autograd may add to a gradient that has been announced, in a second backward pass. Such *late*
/// gradients get a pass of their own after the closure.
class Reducer final : private ReadyListener {
 public:
  using Closure = FunctionRef<Loss(Backward&)>;

  /// The tensors that a micro-batch has announced on this rank, each with whether it used it.
  using Announced = std::vector<std::pair<std::size_t, bool>>;

  /// Describes a closure that is one of a micro-batch's several passes through a pipeline.
  struct Part {  // NOLINT(cppcoreguidelines-pro-type-member-init): a FunctionRef has no default.
    /// The closure's announcements are added to it, except for those of a framework.
    Announced* announced = nullptr;
    bool ends_micro_batch = true;
    /// It runs once the closure and the frameworks have written their gradients.
    FunctionRef<void()> on_written;
  };

  /// `fixed_point` is null unless the summation is `Reproducible`.
  Reducer(const StepContext& context, ParameterStore& store, StepState& state,
          FixedPointSum* fixed_point, ReductionListener& listener)
      : context_{context},
        store_{&store},
        gradients_{&store.gradients()},
        state_{&state},
        fixed_point_{fixed_point},
        listener_{&listener},
        gradient_counts_(context.buckets().size()) {}

  [[nodiscard]] GradientCheck& check() { return check_; }
  [[nodiscard]] FirstNorm& first_norm() { return first_norm_; }
  void add_to(MemoryReport& report) const { report.accumulator += earlier_sums_.bytes(); }

  /// Learns the gradients' addresses. Call it once the `Parameter`s have moved into the store.
  void index_gradients() {
    announcements_.index_gradients();
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (slot.size > 0) ++gradient_counts_[slot.bucket];
      }
    }
  }

  /// Runs one of the program's closures. It is collective if gradients are sharded.
  Loss run(Closure closure, bool is_last, FrameworkHook::Seed seed, const Part* part = nullptr) {
    const float loss_scale = state_->loss_scale().value();
    if (fixed_point_ != nullptr) fixed_point_->set_factor(state_->gradient_scale() / loss_scale);
    if (is_sharded()) does_any_rank_run(true);
    last_loss_ = run_pass({closure, is_last, /*is_user_closure=*/true, loss_scale, seed, part});
    // The last closure's late gradients wait for `finish` unless they are sharded, since all ranks
    // must take part in their reduction.
    if (has_late_gradients() && (is_sharded() || !is_last)) {
      if (is_sharded()) does_any_rank_run(true);
      run_late_pass(is_last);
    }
    return last_loss_;
  }

  /// Announces what the earlier passes of the running closure's micro-batch have announced.
  void repeat_announcements() {
    for (const auto& [tensor, is_used] : std::exchange(*announced_, {}))
      announcements_.add_again(tensor, is_used, [&](auto... whole) { note_whole(whole...); });
    submit_due_buckets();
  }

  /// Collective, after this rank's closures. Later compute sees the gradients summed over all
  /// ranks.
  void finish(bool has_run_last) {
    const auto nothing = [](Backward& /*pass*/) { return Loss{}; };
    if (is_sharded()) {
      while (does_any_rank_run(false)) run_pass({nothing});
    } else if (!has_run_last) {
      run_pass({nothing});
    }
    bool is_any_late = false;
    if (!context_.table->hooks().empty()) {
      timeline().time(StepEvent::Kind::waiting, [&] {
        is_any_late = order_.agree(*context_.world, context_.call("step"), has_late_gradients());
      });
    }
    supervisor_of(*context_.world).enter(context_.call("step"));
    if (is_any_late) reduce_late_gradients(has_run_last);
    timeline().time(StepEvent::Kind::waiting, [&] {
      gradients_->complete();
      if (is_any_late) earlier_sums_.add_back(context_, *gradients_);
      if (fixed_point_ != nullptr) fixed_point_->sum_faults();
    });
    if (!is_sharded()) verify_after_reduction(has_run_last && !is_any_late);
  }

 private:
  /// One call of a closure. The defaults describe an empty one that the reducer runs by itself.
  struct Pass {  // NOLINT(cppcoreguidelines-pro-type-member-init): a closure has no default.
    Closure closure;
    bool is_last = true;
    bool is_user_closure = false;
    float loss_scale = 1;
    FrameworkHook::Seed seed{};
    const Part* part = nullptr;
  };

  /// `Backward::ready` and `Backward::unused` arrive here, one thread at a time.
  void mark_ready(const TensorRef& gradient, bool is_used) override {
    announcements_.add(gradient, is_used, [&](auto... whole) { note_whole(whole...); });
    submit_due_buckets();
  }

  void note_whole(std::size_t tensor, bool is_used) {
    const TensorInfo& announced = context_.table->tensors()[tensor];
    if (announced_ != nullptr && announced.hook == nullptr)
      announced_->emplace_back(tensor, is_used);
    if (!is_used) state_->unused().mark_unused(tensor);
    if (announced.is_tied()) return;
    const std::size_t bucket = context_.layout->slot_of(tensor).bucket;
    if (--pending_[bucket] == 0 && notes_order_) order_.note_complete(bucket);
    timeline().note_ready(tensor);
    check_.note_ready(tensor);
  }

  void submit_due_buckets() {
    while (reduces_ && is_next_bucket_due()) submit_next_bucket();
  }

  /// Returns whether the next bucket is complete, and so are any that a full check waits for.
  [[nodiscard]] bool is_next_bucket_due() const {
    const bool holds_back = check_.holds_buckets_back();
    if (holds_back && !is_sharded()) return false;
    // A full check delays a sharded bucket only until the next is complete, since there is no
    // memory for all of them.
    const std::size_t count = holds_back ? 2 : 1;
    if (count > pending_.size() - next_bucket_) return false;
    return pending_[order_[next_bucket_]] == 0 && pending_[order_[next_bucket_ + count - 1]] == 0;
  }

  void submit_next_bucket() {
    const Bucket& bucket = context_.buckets()[order_[next_bucket_++]];
    check_.note_final(bucket, gradients_->local(bucket));
    if (reduces_ && !store_->defer_reduction(bucket)) start_reduction(bucket);
  }

  /// Every bucket's reduction starts here. This enqueues it, and it then runs on the communication
  /// stream, beside the closure.
  void start_reduction(const Bucket& bucket) {
    const Array wire = gradients_->pack(bucket);
    note_packed(bucket, wire);
    gradients_->on_started(bucket, context_.queue->start({.kind = Collective::Kind::reduce,
                                                          .data = wire.bytes(),
                                                          .type = wire.type,
                                                          .bucket = bucket.index,
                                                          .names = bucket.names,
                                                          .chunks = gradients_->chunks_of(bucket),
                                                          .listener = listener_}));
  }

  void note_packed(const Bucket& bucket, const Array& wire) {
    if (bucket.format.is_fixed_point()) check_.note_integers(bucket, wire);
    if (!first_norm_.is_measuring()) return;
    if (wire.size > 0 && !state_->frozen().is_in_use() && context_.tensor_group == nullptr)
      return first_norm_.add(wire);
    for (const Slot& slot : bucket.slots) {
      if (state_->frozen().is_frozen(slot.tensor)) continue;
      const TensorInfo& tensor = context_.tensor(slot);
      const Array own = wire.size > 0 ? wire.part(slot.offset, round_up(slot.size, granule))
                                      : Array{tensor.grad.data(), slot.size, wire.type};
      if (tensor.partition.is_partial && context_.tensor_group != nullptr) {
        first_norm_.keep(slot.tensor, own);
      } else if (context_.counts(slot)) {
        first_norm_.add(own);
      }
    }
  }

  /// The model is walked before and after the closure, to find storage that has moved.
  Loss run_pass(const Pass& pass) {
    const auto start = [&](const Bucket& bucket) { start_reduction(bucket); };
    context_.table->require_unmoved();
    begin_pass(pass);
    Backward backward{*this, store_->begin_pass(start), pass.loss_scale};
    Loss loss;
    timeline().time(StepEvent::Kind::compute,
                    [&] { loss = call(pass, backward, context_.table->hooks()); });
    if (pass.loss_scale != 1 && loss.count > 0 && !backward.is_scale_read_ &&
        !state_->unused().are_all_marked()) {
      throw_error("the loss scale is ", pass.loss_scale,
                  ", but a closure has not read it; multiply its loss or its gradient by "
                  "pass.loss_scale()");
    }
    if (pass.part != nullptr) pass.part->on_written();
    check_.note_returned(loss, state_->unused());
    // What a micro-batch has used is known only after its last pass.
    if (pass.part != nullptr && !pass.part->ends_micro_batch) mark_own_tensors_unused();
    state_->unused().end_closure(loss);
    context_.table->require_unmoved();
    end_pass(pass);
    // Without its late gradients, the norm of this closure would be wrong, so it is not reported.
    first_norm_.end_pass(has_late_gradients() ? Loss{} : loss);
    return loss;
  }

  [[nodiscard]] bool has_late_gradients() const {
    const std::span<FrameworkHook* const> hooks = context_.table->hooks();
    return std::any_of(hooks.begin(), hooks.end(),
                       [](const FrameworkHook* hook) { return hook->has_late_gradients(); });
  }

  /// Runs a pass in which only the frameworks add gradients, for the closure that has just
  /// returned.
  void run_late_pass(bool is_last) {
    const bool has_any = has_late_gradients();
    if (has_any) state_->add_late_pass();
    const auto only_frameworks = [&](Backward& /*pass*/) {
      mark_own_tensors_unused();
      return has_any ? last_loss_ : Loss{};
    };
    run_pass({only_frameworks, is_last});
  }

  /// Marks the tensors whose gradients the program's own code writes, and not a framework.
  void mark_own_tensors_unused() {
    for (std::size_t index = 0; const TensorInfo& tensor : context_.table->tensors()) {
      while (tensor.hook == nullptr && !state_->unused().is_marked(index))
        state_->unused().mark_unused(index);
      ++index;
    }
  }

  /// Collective. Sets the sums of the whole gradients aside, and starts to reduce the late ones.
  void reduce_late_gradients(bool has_run_last) {
    timeline().time(StepEvent::Kind::waiting, [&] { gradients_->complete(); });
    verify_after_reduction(has_run_last);
    check_.forget_gradients();
    earlier_sums_.take(context_, *gradients_);
    run_late_pass(/*is_last=*/true);
  }

  void begin_pass(const Pass& pass) {
    reduces_ = pass.is_last || is_sharded();
    announcements_.begin_pass();
    announced_ = pass.part != nullptr ? pass.part->announced : nullptr;
    pending_ = gradient_counts_;
    next_bucket_ = 0;
    notes_order_ = pass.is_user_closure && !context_.table->hooks().empty();
    order_.begin_pass();
    for (std::size_t bucket = 0; notes_order_ && bucket < pending_.size(); ++bucket) {
      if (pending_[bucket] == 0) order_.note_complete(bucket);
    }
    check_.before_zeroing();
    gradients_->begin_pass(check_.holds_buckets_back());
    for (const Bucket& bucket : context_.buckets()) {
      if (gradients_->accumulates_in_place(bucket))
        check_.note_kept(bucket, gradients_->local(bucket));
    }
  }

  /// Calls the closure inside each of the model's framework hooks.
  // NOLINTNEXTLINE(misc-no-recursion)
  Loss call(const Pass& pass, Backward& backward, std::span<FrameworkHook* const> hooks) const {
    if (hooks.empty()) return pass.closure(backward);
    Loss loss;
    hooks.front()->run_closure(
        backward, pass.seed,
        [&](auto stream, auto task) { context_.backend->compute_on(stream, task); },
        [&] { loss = call(pass, backward, hooks.subspan(1)); });
    return loss;
  }

  /// All gradients are final once the closure has returned, announced or not.
  void end_pass(const Pass& pass) {
    // This logs a call, so that a peer that is blocked in another collective shows as a mismatch.
    if (is_sharded() && !context_.stage.shards_values)
      supervisor_of(*context_.world).enter(context_.call("the end of a closure"));
    while (next_bucket_ < pending_.size()) submit_next_bucket();
    if (is_sharded()) {
      timeline().time(StepEvent::Kind::waiting, [&] {
        store_->end_pass();
        gradients_->end_pass();
        context_.queue->await_all();
      });
      verify_after_reduction(pass.is_user_closure);
    } else if (!pass.is_last) {  // The last pass's buckets are in flight, so `finish` verifies it.
      for (const Bucket& bucket : context_.buckets())
        note_packed(bucket, gradients_->accumulate(bucket, first_norm_.is_measuring()));
      gradients_->end_pass();
      check_.verify(pass.is_user_closure);
      if (gradients_->is_cleared()) check_.note_cleared();
    }
  }

  /// Collective. The check reads from the device, so it waits through the queue, which has a
  /// deadline.
  void verify_after_reduction(bool is_user_closure) {
    if (check_.is_full_check()) context_.queue->await_decision();
    check_.verify(is_user_closure);
  }

  /// Collective.
  bool does_any_rank_run(bool does_this_one) const {  // NOLINT(modernize-use-nodiscard)
    return control_plane_of(*context_.world)
               .any(context_.call("accumulate or step"), does_this_one ? 1 : 0) != 0;
  }

  [[nodiscard]] bool is_sharded() const { return context_.stage.shards_gradients; }
  [[nodiscard]] Timeline& timeline() const { return context_.queue->timeline(); }

  StepContext context_;
  ParameterStore* store_;
  GradientStore* gradients_;
  StepState* state_;
  FixedPointSum* fixed_point_;
  ReductionListener* listener_;
  GradientCheck check_{*context_.backend, *context_.table, *context_.layout};
  FirstNorm first_norm_{*context_.backend};
  Announcements announcements_{*context_.table, *gradients_};
  // For each bucket, the number of its gradients that are not empty.
  std::vector<std::size_t> gradient_counts_;
  std::vector<std::size_t> pending_;  // How many of those this pass has yet to announce.
  BucketOrder order_{context_};
  std::size_t next_bucket_ = 0;  // It is a position in `order_`.
  bool notes_order_ = false;
  Announced* announced_ = nullptr;
  Loss last_loss_;
  SavedSums earlier_sums_;
  bool reduces_ = false;  // Whether this pass reduces its gradients.
};

}  // namespace ddp::detail
