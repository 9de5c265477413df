#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/arena_view.hpp"
#include "ddp/device/concept.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/step/placement.hpp"

namespace ddp::detail {

/// The flat memory that a step works on: one array of all gradients, and the values of the
/// `Parameter`s. Values that the model owns stay where they are.
template <class T>
class Arena {
 public:
  /// Moves the layout's `Parameter`s in. `gradients` has `placement.size()` zeroed elements.
  template <Device D>
  Arena(D& device, Layout& layout, const Placement& placement, Memory gradients)
      : gradients_{std::move(gradients)},
        buckets_(placement.buckets().begin(), placement.buckets().end()) {
    adopt_parameters(device, layout, placement);
    segments_.reserve(placement.slots().size());
    for (const Placement::Slot& slot : placement.slots()) {
      const Descriptor& tensor = layout.tensors()[slot.tensor];
      segments_.push_back(
          {.value = reinterpret_cast<T*>(tensor.value.data()),
           .model_grad = tensor.movable ? nullptr : reinterpret_cast<T*>(tensor.grad.data()),
           .offset = slot.offset,
           .size = tensor.shape.size(),
           .group = static_cast<std::int64_t>(slot.group)});
    }
    table_ = device.allocate(std::span{segments_}.size_bytes());
    device.copy(std::as_bytes(std::span{segments_}), table_.as<std::byte>().data());
  }

  [[nodiscard]] std::span<T> gradients() const { return gradients_.as<T>(); }

  [[nodiscard]] ArenaView<T> view() const { return {table_.as<Segment<T>>(), gradients().data()}; }

  [[nodiscard]] ArenaView<T> view(std::size_t bucket) const {
    return {view().segments.subspan(buckets_[bucket].first_slot, buckets_[bucket].slots),
            gradients().data()};
  }

  [[nodiscard]] GradientBucket<T> bucket(std::size_t index) const {
    return {index, part(gradients(), buckets_[index].offset, buckets_[index].size)};
  }

  /// Copies all values into the array of gradients, which is idle between steps, so that they can
  /// travel as one message.
  template <Device D>
  void stage_values(D& device) const {
    for (const Segment<T>& segment : segments_) {
      device.copy(std::as_bytes(values_of(segment)), gradients().data() + segment.offset);
    }
  }

  template <Device D>
  void unstage_values(D& device) const {
    for (const Segment<T>& segment : segments_) {
      device.copy(std::as_bytes(part(gradients(), segment.offset, segment.size)), segment.value);
    }
  }

 private:
  static std::span<T> part(std::span<T> array, std::int64_t offset, std::int64_t size) {
    return array.subspan(static_cast<std::size_t>(offset), static_cast<std::size_t>(size));
  }

  static std::span<T> values_of(const Segment<T>& segment) {
    return {segment.value, static_cast<std::size_t>(segment.size)};
  }

  template <Device D>
  void adopt_parameters(D& device, Layout& layout, const Placement& placement) {
    std::int64_t total = 0;
    for (const Descriptor& tensor : layout.tensors()) {
      if (tensor.movable) total += round_up(tensor.shape.size(), granule);
    }
    values_ = device.allocate(static_cast<std::size_t>(total) * sizeof(T));

    std::int64_t offset = 0;
    for (const Placement::Slot& slot : placement.slots()) {
      const Descriptor& tensor = layout.tensors()[slot.tensor];
      if (!tensor.movable) continue;
      const std::int64_t size = tensor.shape.size();
      const std::span<T> value = part(values_.as<T>(), offset, size);
      device.copy(tensor.value, value.data());
      layout.rehome(slot.tensor,
                    {values_.share(value), gradients_.share(part(gradients(), slot.offset, size))});
      offset += round_up(size, granule);
    }
  }

  Memory gradients_;
  Memory values_;
  std::vector<Placement::Bucket> buckets_;
  std::vector<Segment<T>> segments_;
  Memory table_;  // `segments_`, where kernels can read them.
};

}  // namespace ddp::detail
