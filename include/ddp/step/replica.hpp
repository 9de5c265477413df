#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/model/attendant.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/model/lease.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/sharding/concept.hpp"
#include "ddp/step/backend.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/checksums.hpp"
#include "ddp/step/finished_step.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/memory_report.hpp"
#include "ddp/step/named.hpp"
#include "ddp/step/pass.hpp"
#include "ddp/step/placement.hpp"
#include "ddp/step/readiness.hpp"
#include "ddp/step/residence.hpp"
#include "ddp/step/state/first_norm.hpp"
#include "ddp/step/state/fixed_point_sum.hpp"
#include "ddp/step/state/luggage.hpp"
#include "ddp/step/state/saved_tensors.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/stores.hpp"
#include "ddp/step/state/tensor_updater.hpp"
#include "ddp/step/state/updater.hpp"
#include "ddp/step/step_event.hpp"
#include "ddp/step/step_plan.hpp"
#include "ddp/step/timeline.hpp"
#include "ddp/step/usage.hpp"
#include "ddp/step/value_guard.hpp"
#include "ddp/world/star.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One rank's training state, and the moves of data that a step makes on it. The trainer says
/// when; this says how, at one stage of sharding.
template <Sharding S>
class Replica {
 public:
  /// Collective. It only allocates, so nothing is in flight if it throws.
  Replica(const Site& site, RuleSize rule)
      : first_norm_{*site.backend},
        site_{completed(site)},
        stores_{site_},
        updater_{site_, rule, value_at_, reduced_} {
    if (rule.sees_whole_tensors) tensor_updater_.emplace(site_, updater_, S::shards_state);
  }

  /// Collective. Moves the layout's `Parameter`s in, and gives all ranks rank 0's values and
  /// buffers.
  void adopt(Layout& layout) {
    if constexpr (S::shards_values) stores_.values.take_from_model();
    move_in(layout);
    broadcast_buffers(*site_.world, *site_.backend, layout);
    values_changed();
  }

  /// Collective, between steps. Gives up the state to a replica with another placement, which goes
  /// on where this one was. The state waits on the host, so that a GPU needs no room for both.
  std::unique_ptr<Replica> hand_over(Layout& layout, const Placement& placement) {
    std::deque<Luggage> luggage;
    for_each_array([&](Luggage::TypeOf type_of, Luggage::PieceOf piece_of) {
      luggage.emplace_back(site_, placement, S::shards_state, type_of, piece_of);
    });
    updater_.free();
    tensor_updater_.reset();
    if constexpr (!S::shards_gradients) stores_.gradients.free();
    if constexpr (!S::shards_values) {
      layout.move_to_host();
      stores_.values.free();
    }

    auto next = std::make_unique<Replica>(
        Site{site_.world, site_.object, site_.backend, &layout, &placement}, updater_.rule());
    next->move_in(layout);
    next->for_each_array([&](Luggage::TypeOf /*type_of*/, Luggage::PieceOf piece_of) {
      luggage.front().unpack(next->site_, piece_of);
      luggage.pop_front();
    });
    next->stores_.values.publish();
    await_device();
    return next;
  }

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
        event.tensors = site_.buckets()[event.bucket].names;
    }
    return record;
  }

  /// Collective. All ranks take rank 0's values, and the master weights follow.
  void values_changed() {
    if constexpr (S::shards_gradients) stores_.gradients.drop_strays();
    stores_.values.broadcast();
    updater_.adopt_values();
    await_device();
  }

  /// Collective if gradients are sharded.
  Loss run(const Pass& pass) {
    if (fixed_point_) fixed_point_->set_factor(pass.gradient_scale / pass.loss_scale);
    if constexpr (S::shards_gradients) does_any_rank_run(true);
    return run_here(pass);
  }

  /// Collective. After this rank's last closure, which may not have been known to be the last.
  /// Where every pass communicates, the rank goes along with those that its peers have left.
  void complete_gradients(bool has_run_last, Usage& usage) {
    const auto nothing = [](Backward& /*pass*/) { return Loss{}; };
    if constexpr (S::shards_gradients) {
      while (does_any_rank_run(false)) run_here({nothing, &usage});
    } else if (!has_run_last) {
      run_here({nothing, &usage});
    }
    supervisor_of(*site_.world).enter(site_.call("step"));
    timeline().time({StepEvent::Kind::waiting}, [&] {
      stores_.gradients.complete();
      if (fixed_point_) fixed_point_->share_faults();
    });
  }

  /// Collective. One pass over memory for the norm of the reduced gradient, and one for the rest.
  /// `T` is the type that it computes in, and `groups` is by tensor.
  template <class T, Optimizer O>
  Decision update(O& optimizer, const StepPlan& plan, std::span<const std::int32_t> groups,
                  double gradient_scale) {
    const CoefficientTable table{plan.coefficients(), groups};
    timeline().time({StepEvent::Kind::update}, [&] {
      updater_.measure(S::shards_state);
      if constexpr (TensorOptimizer<O>) {
        updater_.decide(plan, {table.numbers}, gradient_scale);
        if (site_.backend->await_decision().update)
          tensor_updater_->template update<T>(optimizer, table, value_at_, reduced_);
      } else {
        updater_.decide(plan, table, gradient_scale);
        updater_.update();
      }
    });
    if constexpr (S::shards_state && !S::shards_values)
      timeline().time({StepEvent::Kind::waiting}, [&] { stores_.values.publish(); });
    return site_.backend->finish();
  }

  /// After an update without a finite norm: the tensor that this rank could not make integers of.
  [[nodiscard]] const std::string* out_of_range() const {
    const Slot* slot = fixed_point_ ? fixed_point_->find_culprit(*site_.placement) : nullptr;
    return slot != nullptr ? &site_.tensor(*slot).name : nullptr;
  }

  /// Collective. Runs `body` while the listed values exist, and keeps what rank 0 wrote to them.
  void with_values(ValueLender::List list, FunctionRef<void()> body)
    requires(S::shards_values)
  {
    {
      const ValueGuard guard{stores_.lockstep, list};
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
  void for_each_own_lease(FunctionRef<void(const Lease&)> action) const {
    for (const Descriptor& tensor : site_.layout->tensors()) {
      if (tensor.lease != nullptr) action(*tensor.lease);
    }
  }

  /// The tensors that a checkpoint keeps, with these names for the optimizer's arrays. Collective
  /// if the scope fills them: each rank reads only the elements that it updates, and gets the other
  /// values as after an update.
  void emit_tensors(const Scope& scope, std::span<const std::string_view> state_names) {
    site_.layout->require_unmoved();
    SavedTensors{site_, updater_, value_at_, S::shards_state}.emit(scope, state_names);
    if (!scope.is_filling()) return;
    stores_.values.publish();
    await_device();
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
    if (site.placement->formats().front().is_fixed_point())
      site.fixed_point = &fixed_point_.emplace(*site.backend, *site.placement);
    return site;
  }

  [[nodiscard]] Timeline& timeline() const { return site_.backend->timeline(); }

  void move_in(Layout& layout) {
    for (const Bucket& bucket : site_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (site_.is_parameter(slot)) layout.rehome(slot.tensor, memory_for(bucket, slot));
      }
    }
    for (Attendant* attendant : layout.attendants()) attendant->follow_memory();
    readiness_ = {layout, *site_.placement};
  }

  /// The optimizer's states, the master weights, and the values unless a new replica finds them in
  /// the model.
  void for_each_array(FunctionRef<void(Luggage::TypeOf, Luggage::PieceOf)> use) const {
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

  [[nodiscard]] ParameterMemory memory_for(const Bucket& bucket, const Slot& slot) const {
    ParameterMemory memory{
        .value = stores_.values.memory_of(slot), .grad = {}, .space = site_.backend->space()};
    if constexpr (S::shards_gradients) {
      memory.lease = stores_.leases[slot.tensor];
    } else {
      memory.grad = stores_.gradients.memory_of(bucket, slot);
    }
    return memory;
  }

  void await_device() {
    site_.backend->await_all();
    site_.backend->finish();
  }

  bool does_any_rank_run(bool does_this_one) {
    const auto either = [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
      total.front() |= part.front();
    };
    return read_as<bool>(
        star_of(*site_.world)
            .combine(site_.call("accumulate or step"), bytes_of(does_this_one), either));
  }

  /// The model's storage is looked at before each time that it is touched.
  Loss run_here(const Pass& pass) {
    const bool sends = pass.is_last || S::shards_gradients;
    const auto on_ready = [&](const Named& gradient, bool is_used) {
      if (const auto tensor = readiness_.find(gradient, locate(gradient))) {
        if (readiness_.announce(*tensor)) timeline().note_ready(*tensor);
        if (!is_used) pass.usage->mention(*tensor);
      }
      if (sends) send_complete_buckets();
    };
    site_.layout->require_unmoved();
    Backward backward{on_ready, begin_pass(), pass.loss_scale};
    Loss loss;
    timeline().time({StepEvent::Kind::compute}, [&] {
      loss = pass.call(backward, site_.layout->attendants(), *site_.backend);
    });
    pass.usage->end_closure(loss);
    site_.layout->require_unmoved();
    if constexpr (S::shards_gradients && !S::shards_values) {
      // Sending may wait for a peer that is in a call of the world, which must then be noticed.
      supervisor_of(*site_.world).enter(site_.call("the end of a closure"));
    }
    readiness_.announce_all();
    if (sends) send_complete_buckets();
    end_pass(pass);
    first_norm_.end_pass(loss);
    return loss;
  }

  [[nodiscard]] std::optional<std::size_t> locate(const Named& gradient) const {
    if constexpr (S::shards_gradients) {
      if (!gradient.memory.empty()) return stores_.gradients.tensor_at(gradient.memory.data());
    }
    return std::nullopt;
  }

  ValueLender* begin_pass() {
    readiness_.restart();
    stores_.gradients.begin_pass();
    if constexpr (S::shards_values) {
      stores_.lockstep.begin_pass();
      return &stores_.lockstep;
    } else {
      return nullptr;
    }
  }

  void send_complete_buckets() {
    while (const Bucket* bucket = readiness_.release()) {
      if constexpr (S::shards_values) {
        stores_.lockstep.mark_sendable();
      } else {
        stores_.gradients.send(*bucket);
      }
    }
  }

  void end_pass(const Pass& pass) {
    if constexpr (S::shards_gradients) {
      timeline().time({StepEvent::Kind::waiting}, [&] {
        if constexpr (S::shards_values) stores_.lockstep.end_pass();
        stores_.gradients.end_pass();
        site_.backend->await_all();
      });
    } else if (!pass.is_last) {
      stores_.gradients.hold();
    }
  }

  std::optional<FixedPointSum> fixed_point_;
  FirstNorm first_norm_;
  Site site_;
  Stores<S> stores_;
  ValueAt value_at_{&stores_};
  Reduced reduced_{&stores_};
  Updater updater_;
  std::optional<TensorUpdater> tensor_updater_;
  Readiness readiness_;
};

}  // namespace ddp::detail
