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

namespace ddp::detail {

/// The device's part of `Reproducible`. It turns gradients into integers, sums their squares
/// exactly, and counts the elements that no integer can stand for.
class FixedPointSum {
 public:
  explicit FixedPointSum(const StepContext& context)
      : backend_{context.backend},
        queue_{context.queue},
        exact_sum_{backend_->space().allocate(sizeof(ExactSum))} {
    for (const Bucket& bucket : context.buckets()) stride_ = std::max(stride_, bucket.size);
  }

  /// Sets the factor by which later gradients are multiplied before they are rounded.
  void set_factor(double factor) { factor_ = factor; }

  /// Turns a bucket's gradients into integers. `segments` must be laid out as the bucket is.
  void encode(const Bucket& bucket, const Segments& segments, Store how) const {
    backend_->encode(segments, bucket.format.value, how,
                     {factor_, exact_sum(), static_cast<std::int64_t>(bucket.index) * stride_});
  }

  /// Collective, after the step's last `encode`. The ranks must add their counts of faults, since
  /// the sum of two integers that stand for NaNs could be anything.
  void sum_faults() const { sum(writable_bytes_of(exact_sum()->faults)); }

  void add_squares(const Segments& reduced) const {
    backend_->sum_squares_exactly(reduced, exact_sum());
  }

  /// Collective. Call it if each rank has added the squares of its shard alone.
  void sum_squares_over_ranks() const { sum(writable_bytes_of(exact_sum()->squares)); }

  void close(double* sum_of_squares) const { backend_->close(exact_sum(), sum_of_squares); }

  /// After a step without a finite norm, returns the tensor that was out of range on this rank, if
  /// any. It returns none if a gradient was not finite, since the others may then hold any numbers.
  [[nodiscard]] const Slot* find_out_of_range(const BucketLayout& layout) const {
    ExactSum copy;
    MemorySpace{}.copy(exact_sum_.as<std::byte>(), &copy, backend_->space());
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

  void sum(std::span<std::byte> integers) const {
    queue_->run({Collective::Kind::sum_norm, integers});
  }

  Backend* backend_;
  CollectiveQueue* queue_;
  Memory exact_sum_;
  std::int64_t stride_ =
      1;  // An element's place is its bucket's index times this, plus its offset.
  double factor_ = 1;
};

}  // namespace ddp::detail
