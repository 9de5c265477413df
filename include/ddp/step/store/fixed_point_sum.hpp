#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"

namespace ddp::detail {

/// The device's part of `Reproducible`. It turns gradients into integers, sums their squares
/// exactly, and counts the elements that no integer can stand for.
class FixedPointSum {
 public:
  FixedPointSum(const StepContext& context, const FrozenTensors& frozen)
      : context_{context},
        backend_{context.backend},
        frozen_{&frozen},
        exact_sum_{backend_->space().allocate(sizeof(ExactSum))} {
    for (const Bucket& bucket : context.buckets()) stride_ = std::max(stride_, bucket.size);
  }

  /// Sets the factor by which later gradients are multiplied before they are rounded.
  void set_factor(double factor) { factor_ = factor; }

  [[nodiscard]] bool reads_all_gradients() const { return !frozen_->is_in_use(); }

  /// Turns a bucket's gradients into the integers of `wire`. `all` leads there from them, and is
  /// laid out as the bucket is. A frozen gradient counts as zero, whatever it holds. With `clears`,
  /// the other gradients become zero.
  void encode(const Bucket& bucket, const Segments& all, const Array& wire, Store how,
              FunctionRef<std::byte*(const Slot&)> gradient_of, bool clears = false) const {
    const auto run = [&](const Segments& segments, std::int64_t offset) {
      const std::int64_t place = static_cast<std::int64_t>(bucket.index) * stride_ + offset;
      backend_->encode(segments, bucket.format.value, how, {factor_, exact_sum(), place, clears});
    };
    const auto is_frozen = [&](const Slot& slot) { return frozen_->is_frozen(slot.tensor); };
    if (!frozen_->is_in_use() || std::none_of(bucket.slots.begin(), bucket.slots.end(), is_frozen))
      return run(all, 0);
    const DataType wide = bucket.format.wide;
    if (how == Store::assign)
      clear(*backend_, {wire.data, std::ssize(wire.bytes()) / wide.bytes, wide});
    for (const Slot& slot : bucket.slots) {
      if (!is_frozen(slot))
        run(Segments::of(wire.part(slot).data, gradient_of(slot), slot.size), slot.offset);
    }
  }

  /// Collective, after the step's last `encode`. The ranks must add their counts of faults, since
  /// the sum of two integers that stand for NaNs could be anything.
  void sum_faults() const {
    const std::span<std::byte> faults = writable_bytes_of(exact_sum()->faults);
    context_.queue->run({Collective::Kind::sum_norm, faults});
    context_.run_on_tensor_group(Collective::Kind::sum_norm, faults);
    context_.sum_over_stages(faults, /*are_integers=*/true);
  }

  /// Returns whether `sum_faults` has found any in this step. The device must be idle.
  [[nodiscard]] bool has_faults() const {
    const Faults faults = copy_on_host().faults;
    return faults.non_finite + faults.out_of_range > 0;
  }

  void add_squares(const Segments& reduced) const {
    backend_->sum_squares_exactly(reduced, exact_sum());
  }

  /// Returns the integers that the ranks must sum if each has added only some of the squares.
  [[nodiscard]] std::span<std::byte> squares() const {
    return writable_bytes_of(exact_sum()->squares);
  }

  void close(double* sum_of_squares) const { backend_->close(exact_sum(), sum_of_squares); }

  /// After a step without a finite norm, returns the tensor that was out of range on this rank, if
  /// any. It returns none if a gradient was not finite, since the others may then hold any numbers.
  [[nodiscard]] const Slot* find_out_of_range(const BucketLayout& layout) const {
    const ExactSum copy = copy_on_host();
    if (copy.last_overflow_place == 0 || copy.last_faults.non_finite > 0) return nullptr;
    const auto place = static_cast<std::int64_t>(copy.last_overflow_place - 1);
    const std::span<const Slot> slots =
        layout.buckets()[static_cast<std::size_t>(place / stride_)].slots;
    return &std::partition_point(slots.begin(), slots.end(), [&](const Slot& slot) {
      return slot.offset <= place % stride_;
    })[-1];
  }

 private:
  [[nodiscard]] ExactSum* exact_sum() const { return exact_sum_.as<ExactSum>().data(); }

  [[nodiscard]] ExactSum copy_on_host() const {
    ExactSum copy;
    MemorySpace{}.copy(exact_sum_.as<std::byte>(), &copy, backend_->space());
    return copy;
  }

  StepContext context_;
  Backend* backend_;
  const FrozenTensors* frozen_;
  Memory exact_sum_;
  // An element's place is its bucket's index times this, plus its offset.
  std::int64_t stride_ = 1;
  double factor_ = 1;
};

}  // namespace ddp::detail
