#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/setup/placement.hpp"

namespace ddp::detail {

/// What `Reproducible` adds to a step: gradients become integers, and the device keeps a exact_sum
/// of their norm and of the elements that no integer can stand for.
class FixedPointSum {
 public:
  FixedPointSum(Backend& backend, const Placement& placement)
      : backend_{&backend}, exact_sum_{backend.space().allocate(sizeof(ExactSum))} {
    for (const Bucket& bucket : placement.buckets()) stride_ = std::max(stride_, bucket.size);
  }

  /// What the coming gradients are multiplied by.
  void set_factor(double factor) { factor_ = factor; }

  /// `segments` lead from a bucket's gradients to its integers, and are laid out as it is.
  void encode(const Bucket& bucket, const Segments& segments, Store how) const {
    backend_->encode(segments, bucket.format.value, how,
                     {factor_, exact_sum(), static_cast<std::int64_t>(bucket.index) * stride_});
  }

  /// Collective, after the step's last `encode`. The sum of two NaNs' integers could be anything.
  void share_faults() const { sum(writable_bytes_of(exact_sum()->faults)); }

  void measure(const Segments& reduced) const { backend_->measure_exactly(reduced, exact_sum()); }

  /// Collective, if each rank has measured only its part.
  void share_squares() const { sum(writable_bytes_of(exact_sum()->squares)); }

  void close(double* sum_of_squares) const { backend_->close(exact_sum(), sum_of_squares); }

  /// After a step without a finite norm: the tensor that was out of range on this rank, if any. A
  /// step that is not finite anyway may hold any numbers, and blames none.
  [[nodiscard]] const Slot* find_culprit(const Placement& placement) const {
    ExactSum copy;
    MemorySpace{}.copy(exact_sum_.as<std::byte>(), &copy, backend_->space());
    if (copy.last_overflow_place == 0 || copy.last_faults.non_finite > 0) return nullptr;
    const auto place = static_cast<std::int64_t>(copy.last_overflow_place - 1);
    const std::span<const Slot> slots =
        placement.buckets()[static_cast<std::size_t>(place / stride_)].slots;
    return &std::partition_point(slots.begin(), slots.end(), [&](const Slot& slot) {
      return slot.offset <= place % stride_;
    })[-1];
  }

 private:
  [[nodiscard]] ExactSum* exact_sum() const { return exact_sum_.as<ExactSum>().data(); }

  void sum(std::span<std::byte> integers) const { backend_->run({Exchange::Kind::sum, integers}); }

  Backend* backend_;
  Memory exact_sum_;
  std::int64_t stride_ = 1;  // From one bucket's places to the next's.
  double factor_ = 1;
};

}  // namespace ddp::detail
