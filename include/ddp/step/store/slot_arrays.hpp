#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/store/bucket_arrays.hpp"

namespace ddp::detail {

/// Memory for the values or the gradients of some tensors. Those of a bucket lie end to end. So if
/// all of them are here, their array is laid out as the bucket is.
class SlotArrays {
 public:
  SlotArrays() = default;

  SlotArrays(const StepContext& context, FunctionRef<bool(const Slot&)> is_here,
             FunctionRef<Memory(std::size_t)> allocate)
      : buckets_{context.buckets()}, offsets_(context.table->tensors().size()) {
    const auto shape = [&](const Bucket& bucket) {
      Array array{.type = bucket.format.value};
      for (const Slot& slot : bucket.slots) {
        if (is_here(slot))
          offsets_[slot.tensor] =
              std::exchange(array.size, array.size + round_up(slot.size, granule));
      }
      if (std::all_of(bucket.slots.begin(), bucket.slots.end(), is_here)) array.size = bucket.size;
      return array;
    };
    arrays_ = {*context.layout, shape, allocate};
  }

  [[nodiscard]] const Array& operator[](const Bucket& bucket) const { return arrays_[bucket]; }
  /// This and `share` require a tensor that is here.
  [[nodiscard]] Array operator[](const Slot& slot) const {
    return arrays_[buckets_[slot.bucket]].part(offsets_[slot.tensor], slot.size);
  }
  [[nodiscard]] Memory share(const Slot& slot) const { return arrays_.share((*this)[slot]); }
  [[nodiscard]] std::span<std::byte> bytes() const { return arrays_.bytes(); }

 private:
  std::span<const Bucket> buckets_;
  std::vector<std::int64_t> offsets_;  // By tensor.
  BucketArrays arrays_;
};

}  // namespace ddp::detail
