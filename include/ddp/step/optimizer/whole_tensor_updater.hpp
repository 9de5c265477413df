#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ddp/detail/function_ref.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/optimizer_set.hpp"
#include "ddp/step/store/parameter_store.hpp"

namespace ddp::detail {

/// Runs a `TensorOptimizer`, one bucket at a time.
///
/// Sharding cuts through tensors. A bucket's arrays are then gathered first. Each rank updates the
/// tensors of which it owns a piece, and keeps that piece.
class WholeTensorUpdater {
 public:
  WholeTensorUpdater(const StepContext& context, const OptimizerSet& optimizers,
                     const GradientStore& gradients, std::size_t coefficients)
      : context_{context},
        optimizers_{&optimizers},
        gradients_{&gradients},
        coefficients_{coefficients} {
    for (const Bucket& bucket : context.buckets())
      pitch_ = std::max(pitch_, bucket.format.wide.size_of(bucket.size));
    scratch_ = context.backend->space().allocate(pitch_ * (1 + (is_sharded() ? arrays() : 0)));
  }

  /// Call it after a decision to update. It is collective under sharding.
  void update(const CoefficientTable& table,
              FunctionRef<void(const AnyWholeTensor&)> update_tensor) const {
    for (const Bucket& bucket : context_.buckets()) {
      fetch(bucket);
      for (const Slot& slot : bucket.slots) {
        const std::int32_t row = table.rows[slot.tensor];
        if (row == CoefficientTable::untouched || context_.layout->owned_of(slot).size == 0)
          continue;
        const auto whole = [&](std::size_t array) {
          return (is_sharded() ? gathered(bucket, array).part(slot) : own(bucket, slot, array))
              .bytes();
        };
        const TensorInfo& tensor = context_.tensor(slot);
        update_tensor(
            {tensor.name, tensor.shape, tensor.order, mean_gradient(bucket).part(slot).bytes(),
             whole,
             table.numbers.subspan(static_cast<std::size_t>(row) * coefficients_, coefficients_),
             Stream{context_.backend->stream(StreamKind::compute)}});
        store(bucket, slot);
      }
    }
  }

  void add_to(MemoryReport& report) const {
    report.in_flight += std::ssize(scratch_.as<std::byte>());
  }

 private:
  [[nodiscard]] bool is_sharded() const { return context_.stage.shards_state; }

  /// Counts the optimizer's states, and then the master weights or, without any, the values.
  [[nodiscard]] std::size_t arrays() const { return optimizers_->masters() + 1; }

  /// Returns this rank's piece of one of those arrays.
  [[nodiscard]] Array own(const Bucket& bucket, const Slot& slot, std::size_t array) const {
    if (array == optimizers_->masters() && !bucket.format.has_master())
      array = optimizers_->values();
    const TensorSlice piece = optimizers_->slice_of(array, slot);
    return {piece.data, piece.size, bucket.format.wide};
  }

  [[nodiscard]] Array mean_gradient(const Bucket& bucket) const {
    return {scratch_.as<std::byte>().data(), bucket.size, bucket.format.wide};
  }

  [[nodiscard]] Array gathered(const Bucket& bucket, std::size_t array) const {
    return {scratch_.as<std::byte>().data() + pitch_ * (1 + array), bucket.size,
            bucket.format.wide};
  }

  [[nodiscard]] Array own_within(const Array& whole_bucket, const Slot& slot) const {
    const auto [start, size] = context_.layout->owned_of(slot);
    return whole_bucket.part(slot.offset + start, size);
  }

  /// Writes out the clipped mean gradient, and under sharding gathers it and the other arrays.
  void fetch(const Bucket& bucket) const {
    const Array mean = mean_gradient(bucket).own_part(bucket);
    optimizers_->run_kernel(bucket.kind,
                            Segments::of(mean.data, gradients_->reduced(bucket).data, mean.size));
    if (!is_sharded()) return;

    const auto gather = [&](const Array& whole) {
      context_.queue->start(
          {Collective::Kind::all_gather, whole.bytes(), whole.type, bucket.index});
    };
    gather(mean_gradient(bucket));
    for (std::size_t array = 0; array < arrays(); ++array) {
      const Array whole = gathered(bucket, array);
      for (const Slot& slot : bucket.slots)
        transfer(*context_.backend, own(bucket, slot, array), own_within(whole, slot));
      gather(whole);
    }
    context_.queue->await_all();
  }

  /// Keeps this rank's piece of an updated tensor, and rounds its master weights to the values.
  void store(const Bucket& bucket, const Slot& slot) const {
    for (std::size_t array = 0; is_sharded() && array < arrays(); ++array)
      transfer(*context_.backend, own_within(gathered(bucket, array), slot),
               own(bucket, slot, array));
    if (!bucket.format.has_master()) return;
    const TensorSlice values = optimizers_->slice_of(optimizers_->values(), slot);
    transfer(*context_.backend, own(bucket, slot, optimizers_->masters()),
             {values.data, values.size, bucket.format.value});
  }

  StepContext context_;
  const OptimizerSet* optimizers_;
  const GradientStore* gradients_;
  std::size_t coefficients_;  // The number that each row has.
  std::size_t pitch_ = 0;     // The bytes from one array in `scratch_` to the next.
  Memory scratch_;
};

}  // namespace ddp::detail
