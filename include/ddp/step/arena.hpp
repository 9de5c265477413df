#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/memory_space.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/step/placement.hpp"
#include "ddp/step/segment_table.hpp"

namespace ddp::detail {

/// The flat memory that a step works on: one array of all gradients, and one of the values of the
/// `Parameter`s. Values that the model owns stay where they are.
template <class T>
class Arena {
 public:
  /// Moves the layout's `Parameter`s in. `gradients` has `placement.size()` zeroed elements.
  Arena(const MemorySpace& space, Layout& layout, const Placement& placement, Memory gradients)
      : gradients_{std::move(gradients)},
        buckets_(placement.buckets().begin(), placement.buckets().end()) {
    adopt_parameters(space, layout, placement);
    for (const Placement::Bucket& bucket : buckets_) {
      for (const auto& slot : placement.slots().subspan(bucket.first_slot, bucket.slots)) {
        list(layout.tensors()[slot.tensor], slot);
      }
      packing_.end_part();
    }
    for (SegmentTable* table : {&zeroing_, &packing_, &updating_}) table->upload(space);
  }

  /// Each gradient, where the closure adds to it.
  [[nodiscard]] Segments zeroing() const { return zeroing_.all(); }
  /// From the gradients that the model owns to their places in a bucket.
  [[nodiscard]] Segments packing(std::size_t bucket) const { return packing_.part(bucket); }
  /// From the reduced gradients to the values.
  [[nodiscard]] Segments updating() const { return updating_.all(); }

  [[nodiscard]] GradientBucket<T> bucket(std::size_t index) const {
    return {index, part(gradients_, buckets_[index].offset, buckets_[index].size)};
  }

  [[nodiscard]] std::span<std::byte> parameter_values() const { return values_.as<std::byte>(); }

 private:
  static std::span<T> part(const Memory& array, std::int64_t offset, std::int64_t size) {
    return array.as<T>().subspan(static_cast<std::size_t>(offset), static_cast<std::size_t>(size));
  }

  void adopt_parameters(const MemorySpace& space, Layout& layout, const Placement& placement) {
    std::int64_t total = 0;
    for (const Descriptor& tensor : layout.tensors()) {
      if (tensor.movable != nullptr) total += round_up(tensor.shape.size(), granule);
    }
    values_ = space.allocate(static_cast<std::size_t>(total) * sizeof(T));

    std::int64_t offset = 0;
    for (const Placement::Slot& slot : placement.slots()) {
      const Descriptor& tensor = layout.tensors()[slot.tensor];
      if (tensor.movable == nullptr) continue;
      const std::int64_t size = tensor.shape.size();
      const std::span<T> value = part(values_, offset, size);
      space.copy(tensor.value, value.data(), tensor.movable->space);
      layout.rehome(slot.tensor, {values_.share(value),
                                  gradients_.share(part(gradients_, slot.offset, size)), space});
      offset += round_up(size, granule);
    }
  }

  void list(const Descriptor& tensor, const Placement::Slot& slot) {
    const std::int64_t size = tensor.shape.size();
    T* reduced = part(gradients_, slot.offset, size).data();
    zeroing_.add({.target = tensor.grad.data(), .size = size});
    if (tensor.movable == nullptr) packing_.add({reduced, tensor.grad.data(), size});
    updating_.add({tensor.value.data(), reduced, size, static_cast<std::int64_t>(slot.group)});
  }

  Memory gradients_;
  Memory values_;
  std::vector<Placement::Bucket> buckets_;
  SegmentTable zeroing_;
  SegmentTable packing_;
  SegmentTable updating_;
};

}  // namespace ddp::detail
