#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/shared_update.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/overlapped_gather.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/slot_arrays.hpp"
#include "ddp/step/store/staging.hpp"

namespace ddp::detail {

/// Keeps all values on every rank, as each stage but `Zero3` does. The `Parameter`s' lie in one
/// block, and those that the model owns stay where they are. Under `Zero1` and `Zero2`, each rank
/// updates its shard and then gathers the rest.
class WholeStore final : public ParameterStore {
 public:
  /// Collective.
  WholeStore(const StepContext& context, std::unique_ptr<GradientStore> gradients)
      : ParameterStore{std::move(gradients)},
        context_{context},
        parameters_{context, [&](const Slot& slot) { return is_moved(slot); },
                    [&](std::size_t bytes) { return allocate(bytes); }},
        staging_{context, Collective::Kind::all_gather,
                 [&](const Bucket& bucket) {
                   return is_gathered() &&
                          !std::all_of(bucket.slots.begin(), bucket.slots.end(),
                                       [&](const Slot& slot) { return is_moved(slot); });
                 },
                 [&](const Slot& slot) { return array_of(slot).data; }} {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (is_moved(slot)) context.copy_in(slot, parameters_[slot]);
      }
    }
    if (OverlappedGather::is_possible(context)) overlapped_.emplace(context);
  }

  [[nodiscard]] Memory value_memory(const Slot& slot) const override {
    return is_moved(slot) ? parameters_.share(slot) : Memory{};
  }

  [[nodiscard]] void* value_at(const Slot& slot, std::int64_t index) const override {
    return array_of(slot).part(index, 1).data;
  }

  void broadcast() override {
    context_.queue->start({Collective::Kind::broadcast, parameters_.bytes()});
    for (const TensorInfo& tensor : context_.table->tensors()) {
      if (tensor.is_trained && !tensor.is_value_movable())
        context_.queue->start({Collective::Kind::broadcast, tensor.value});
    }
    context_.queue->await_all();
  }

  /// It also runs after a skipped update, since a GPU's host does not yet know of the skip. The
  /// last bucket goes first, since the forward pass needs it first.
  void sync_values() override {
    if (!is_gathered()) return;
    context_.queue->timeline().time(StepEvent::Kind::waiting, [&] {
      for (std::size_t index = context_.buckets().size(); index-- > 0;)
        context_.queue->start(gather_of(context_.buckets()[index]));
      context_.queue->await_all();
    });
  }

  [[nodiscard]] std::shared_ptr<ValueGate> gate_of(const Slot& slot) const override {
    return overlapped_ ? overlapped_->gate_of(slot) : nullptr;
  }

  void begin_step() override {
    if (overlapped_) overlapped_->forget_requests();
  }

  void start_syncing_values() override {
    if (!overlapped_) return sync_values();
    overlapped_->start([&](const Bucket& bucket) { return gather_of(bucket); });
  }

  void await_values() override {
    if (overlapped_) overlapped_->finish();
  }

  void free() override {
    parameters_ = {};
    staging_ = {};
  }

  void add_to(MemoryReport& report) const override {
    report.values +=
        std::ssize(parameters_.bytes()) +
        context_.trained_bytes([](const TensorInfo& own) { return !own.is_value_movable(); });
    report.in_flight += staging_.bytes();
  }

 private:
  [[nodiscard]] bool is_gathered() const { return context_.stage.shards_state; }
  /// Collective.
  [[nodiscard]] Memory allocate(std::size_t bytes) const {
    if (context_.shared_update != nullptr) return context_.shared_update->allocate(bytes);
    return is_gathered() ? context_.queue->communicator().allocate(bytes)
                         : context_.backend->space().allocate(bytes);
  }

  [[nodiscard]] bool is_moved(const Slot& slot) const {
    return context_.tensor(slot).is_value_movable();
  }

  [[nodiscard]] Collective gather_of(const Bucket& bucket) const {
    return {.kind = Collective::Kind::all_gather,
            .data = parameters_[bucket].bytes(),
            .type = bucket.format.value,
            .bucket = bucket.index,
            .chunks = staging_.chunks_of(bucket)};
  }

  [[nodiscard]] Array array_of(const Slot& slot) const {
    const TensorInfo& tensor = context_.tensor(slot);
    return is_moved(slot) ? parameters_[slot] : Array{tensor.value.data(), slot.size, tensor.type};
  }

  StepContext context_;
  SlotArrays parameters_;
  Staging staging_;
  std::optional<OverlappedGather> overlapped_;  // It is last, since it waits for users of the rest.
};

}  // namespace ddp::detail
