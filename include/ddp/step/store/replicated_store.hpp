#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/parameter_store.hpp"

namespace ddp::detail {

/// Keeps the values under `Replicated`, where every rank updates all of them. The `Parameter`s' lie
/// in one block, and those that the model owns stay where they are.
class ReplicatedStore final : public ParameterStore {
 public:
  ReplicatedStore(const StepContext& context, std::unique_ptr<GradientStore> gradients)
      : ParameterStore{std::move(gradients)},
        context_{context},
        offsets_(context.table->tensors().size()) {
    parameters_ = context.allocate([&](const Bucket& bucket) {
      Array array{.type = bucket.format.value};
      for (const Slot& slot : bucket.slots) {
        if (context.tensor(slot).is_value_movable())
          offsets_[slot.tensor] =
              std::exchange(array.size, array.size + round_up(slot.size, granule));
      }
      return array;
    });
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (context.tensor(slot).is_value_movable()) context.copy_in(slot, array_of(slot));
      }
    }
  }

  [[nodiscard]] Memory value_memory(const Slot& slot) const override {
    return parameters_.share(array_of(slot));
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

  void free() override { parameters_ = {}; }

  void add_to(MemoryReport& report) const override {
    report.values +=
        std::ssize(parameters_.bytes()) +
        context_.trained_bytes([](const TensorInfo& own) { return !own.is_value_movable(); });
  }

 private:
  [[nodiscard]] Array array_of(const Slot& slot) const {
    const TensorInfo& tensor = context_.tensor(slot);
    if (!tensor.is_value_movable()) return {tensor.value.data(), slot.size, tensor.type};
    return parameters_[context_.buckets()[slot.bucket]].part(offsets_[slot.tensor], slot.size);
  }

  StepContext context_;
  std::vector<std::int64_t> offsets_;  // By tensor.
  BucketArrays parameters_;
};

}  // namespace ddp::detail
