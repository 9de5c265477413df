#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backend/residence.hpp"
#include "ddp/step/backend/timeline.hpp"
#include "ddp/step/books/step_plan.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/checks/gradient_check.hpp"
#include "ddp/step/checks/value_check.hpp"
#include "ddp/step/passes.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/first_norm.hpp"
#include "ddp/step/state/fixed_point_sum.hpp"
#include "ddp/step/state/saved_tensors.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/stores.hpp"
#include "ddp/step/state/tensor_updater.hpp"
#include "ddp/step/state/updater.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/value_guard.hpp"
#include "ddp/step/watch/checksums.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One rank's training state, at one stage of sharding: the values, the gradients that its
/// `Passes` fill, and the optimizer's state.
template <Sharding S>
class Replica {
 public:
  /// Collective. It only allocates, so nothing is in flight if it throws.
  Replica(const Site& site, RuleSize rule)
      : first_norm_{*site.backend},
        gradient_check_{*site.backend, *site.layout, *site.placement},
        site_{completed(site)},
        stores_{site_},
        updater_{site_, rule, value_at_, reduced_} {
    if (rule.sees_whole_tensors) tensor_updater_.emplace(site_, updater_, S::shards_state);
  }

  /// Collective. Moves the layout's `Parameter`s in, and gives all ranks rank 0's values and
  /// buffers.
  void adopt(ParameterTable& layout) {
    if constexpr (S::shards_values) stores_.values.take_from_model();
    move_in(layout);
    values_changed();
  }

  [[nodiscard]] const Site& site() const { return site_; }
  [[nodiscard]] RuleSize rule() const { return updater_.rule(); }
  [[nodiscard]] Passes<S>& passes() { return passes_; }
  [[nodiscard]] GradientCheck& gradient_check() { return gradient_check_; }
  [[nodiscard]] ValueCheck& value_check() { return *value_check_; }

  /// Before a step's first closure.
  void watch(const StepNeeds& needs) {
    if (needs.first_gradient) first_norm_.start();
    if (needs.events) timeline().start();
  }

  /// After the step.
  std::optional<FirstGradient> take_first_gradient(double gradient_scale) {
    return first_norm_.take(gradient_scale);
  }

  StepRecord take_record() {
    StepRecord record = timeline().stop();
    for (StepEvent& event : record.events) {
      if (event.kind == StepEvent::Kind::reduce || event.kind == StepEvent::Kind::gather)
        event.names = site_.buckets()[event.bucket].names;
    }
    return record;
  }

  /// Collective. All ranks take rank 0's values and buffers, and the master weights follow.
  void values_changed() {
    if constexpr (S::shards_gradients) stores_.gradients.drop_strays();
    broadcast_buffers(*site_.world, *site_.backend, *site_.layout);
    stores_.values.broadcast();
    updater_.adopt_values();
    await_device();
  }

  /// Collective. One pass over memory for the norm of the reduced gradient, and one for the rest.
  /// `T` is the type that it computes in, and `groups` is by tensor.
  template <class T, Optimizer O>
  void update(O& optimizer, const StepPlan& plan, std::span<const std::int32_t> groups,
              double gradient_scale) {
    const CoefficientTable table{plan.coefficients(), groups};
    timeline().time({StepEvent::Kind::update}, [&] {
      stores_.values.refresh();
      updater_.measure(S::shards_state);
      if constexpr (TensorOptimizer<O>) {
        updater_.adopt_values();
        updater_.decide(plan, {table.numbers}, gradient_scale);
        if (site_.backend->await_decision().update)
          tensor_updater_->template update<T>(optimizer, table, value_at_, reduced_);
      } else {
        updater_.decide(plan, table, gradient_scale);
        updater_.update();
      }
    });
  }

  /// Collective. Gathers the updated values if the stage does that, and waits for the device.
  Decision finish_update() {
    if constexpr (S::shards_state && !S::shards_values)
      timeline().time({StepEvent::Kind::waiting}, [&] { stores_.values.publish(); });
    if constexpr (S::shards_values) stores_.values.publish();
    return site_.backend->finish();
  }

  /// After an update without a finite norm: the tensor that this rank could not make integers of.
  [[nodiscard]] const std::string* out_of_range() const {
    const Slot* slot = fixed_point_ ? fixed_point_->find_culprit(*site_.placement) : nullptr;
    return slot != nullptr ? &site_.tensor(*slot).name : nullptr;
  }

  /// After such an update: a tensor whose sum is not finite in this rank's part.
  [[nodiscard]] std::optional<std::size_t> find_non_finite_sum() {
    for (const Bucket& bucket : site_.buckets())
      gradient_check_.note_reduced(bucket, reduced_(bucket));
    return gradient_check_.find_non_finite();
  }

  /// Collective. Runs `body` while the listed values exist, and keeps what rank 0 wrote to them.
  void with_values(ValueLender::List list, FunctionRef<void()> body)
    requires(S::shards_values)
  {
    {
      const ValueGuard guard = borrow_values(stores_.lockstep, list);
      stores_.values.await_whole();
      await_device();
      body();
      stores_.values.broadcast();
      await_device();
    }
    stores_.lockstep.tidy();
    stores_.gradients.drop_strays();
  }

  /// The same for all values, at any stage.
  void with_all_values(FunctionRef<void()> body) {
    if constexpr (S::shards_values) {
      with_values([&](auto action) { for_each_own_lease(action); }, body);
    } else {
      body();
    }
  }

  /// Lists every tensor, for `with_values`.
  void for_each_own_lease(FunctionRef<void(const ShardHandle&)> action) const {
    for (const TensorInfo& tensor : site_.layout->tensors()) {
      if (tensor.shard != nullptr) action(*tensor.shard);
    }
  }

  /// The tensors that a checkpoint keeps, with these names for the optimizer's arrays. Collective
  /// if the scope fills them: each rank reads only the elements that it updates, and gets the other
  /// values as after an update.
  void emit_tensors(const Scope& scope, std::span<const std::string_view> state_names) {
    site_.layout->require_unmoved();
    stores_.values.refresh();
    SavedTensors{site_, updater_, value_at_, S::shards_state}.emit(scope, state_names);
    if (scope.is_loading()) publish_values();
  }

  /// Of the values that every rank has a copy of.
  [[nodiscard]] std::vector<TensorChecksum> checksums() const {
    return S::shards_values ? std::vector<TensorChecksum>{}
                            : checksums_of(*site_.layout, site_.backend->space());
  }

  [[nodiscard]] MemoryReport memory() const {
    MemoryReport report;
    stores_.values.add_to(report);
    stores_.gradients.add_to(report);
    updater_.add_to(report);
    if (tensor_updater_) tensor_updater_->add_to(report);
    return report;
  }

  // These four are for `hand_over`.

  /// The optimizer's states, the master weights, and the values unless a new replica finds them in
  /// the model.
  void for_each_array(FunctionRef<void(TypeOf, PieceOf)> use) const {
    for (std::size_t i = 0; i < updater_.rule().states; ++i) {
      use([](const Format& format) { return format.wide; },
          [&](const Slot& slot) { return updater_.piece_of(slot.tensor, i); });
    }
    use(
        [](const Format& format) {
          return format.has_master() ? format.wide : DataType{.bytes = 0};
        },
        [&](const Slot& slot) { return updater_.masters_of(slot.tensor); });
    if constexpr (S::shards_state) {
      use([](const Format& format) { return format.value; },
          [&](const Slot& slot) { return updater_.values_of(slot, value_at_); });
    }
  }

  /// Frees all but what `Zero2` and `Zero3` still lend. The values wait on the host.
  void vacate(ParameterTable& layout) {
    updater_.free();
    tensor_updater_.reset();
    if constexpr (!S::shards_gradients) stores_.gradients.free();
    if constexpr (!S::shards_values) {
      layout.move_to_host();
      stores_.values.free();
    }
  }

  void move_in(ParameterTable& layout) {
    for (const Bucket& bucket : site_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (site_.is_parameter(slot)) layout.set_memory(slot.tensor, memory_for(bucket, slot));
      }
    }
    for (FrameworkHook* hook : layout.hooks()) hook->rebind(lifetime_);
    passes_.find_gradients();
    value_check_ = std::make_unique<ValueCheck>(site_);
  }

  /// Collective. After each rank has written the values that it updates.
  void publish_values() {
    stores_.values.publish();
    await_device();
  }

 private:
  struct ValueAt {
    Stores<S>* stores;
    void* operator()(const Slot& slot, std::int64_t index) const {
      return stores->values.at(slot, index);
    }
  };

  struct Reduced {
    Stores<S>* stores;
    Array operator()(const Bucket& bucket) const { return stores->gradients.reduced(bucket); }
  };

  Site completed(Site site) {
    site.first_norm = &first_norm_;
    site.check = &gradient_check_;
    if (site.placement->formats().front().is_fixed_point())
      site.fixed_point = &fixed_point_.emplace(*site.backend, *site.placement);
    return site;
  }

  [[nodiscard]] Timeline& timeline() const { return site_.backend->timeline(); }

  [[nodiscard]] ParameterMemory memory_for(const Bucket& bucket, const Slot& slot) const {
    ParameterMemory memory{.value = stores_.values.memory_of(slot),
                           .grad = {},
                           .space = site_.backend->space(),
                           .trainer = lifetime_};
    if constexpr (S::shards_gradients) {
      memory.shard = stores_.handles[slot.tensor];
    } else {
      memory.grad = stores_.gradients.memory_of(bucket, slot);
    }
    return memory;
  }

  void await_device() {
    site_.backend->await_all();
    site_.backend->finish();
  }

  std::optional<FixedPointSum> fixed_point_;
  FirstNorm first_norm_;
  GradientCheck gradient_check_;
  Site site_;
  Stores<S> stores_;
  ValueAt value_at_{&stores_};
  Reduced reduced_{&stores_};
  Updater updater_;
  std::optional<TensorUpdater> tensor_updater_;
  Passes<S> passes_{site_, stores_};
  std::unique_ptr<ValueCheck> value_check_;
  std::shared_ptr<const void> lifetime_ = std::make_shared<char>();
};

}  // namespace ddp::detail
