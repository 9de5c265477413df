#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// Values that every rank updates whole: `Replicated`. The `Parameter`s' lie in one block, and
/// those that the model owns stay where they are.
class ReplicatedValues {
 public:
  explicit ReplicatedValues(const Site& site)
      : site_{site}, offsets_(site.layout->tensors().size()) {
    parameters_ = site.allocate([&](const Bucket& bucket) {
      Array array{.type = bucket.format.value};
      for (const Slot& slot : bucket.slots) {
        if (site.tensor(slot).is_value_movable())
          offsets_[slot.tensor] =
              std::exchange(array.size, array.size + round_up(slot.size, granule));
      }
      return array;
    });
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (site.tensor(slot).is_value_movable()) site.copy_in(slot, array_of(slot));
      }
    }
  }

  /// For a `Parameter`.
  [[nodiscard]] Memory memory_of(const Slot& slot) const {
    return parameters_.share(array_of(slot));
  }

  /// Where the update writes an element.
  [[nodiscard]] void* at(const Slot& slot, std::int64_t index) const {
    return array_of(slot).part(index, 1).data;
  }

  /// Collective. All ranks take rank 0's.
  void broadcast() {
    site_.backend->start({Exchange::Kind::broadcast, parameters_.bytes()});
    for (const TensorInfo& tensor : site_.layout->tensors()) {
      if (tensor.is_trained && !tensor.is_value_movable())
        site_.backend->start({Exchange::Kind::broadcast, tensor.value});
    }
    site_.backend->await_all();
  }

  /// Before and after an update.
  static void refresh() {}
  static void publish() {}

  /// For one that is about to be replaced.
  void free() { parameters_ = {}; }

  void add_to(MemoryReport& report) const {
    report.values += std::ssize(parameters_.bytes()) + site_.model_owned_value_bytes();
  }

 private:
  [[nodiscard]] Array array_of(const Slot& slot) const {
    const TensorInfo& tensor = site_.tensor(slot);
    if (!tensor.is_value_movable()) return {tensor.value.data(), slot.size, tensor.type};
    return parameters_[site_.buckets()[slot.bucket]].part(offsets_[slot.tensor], slot.size);
  }

  Site site_;
  std::vector<std::int64_t> offsets_;  // By tensor.
  Regions parameters_;
};

}  // namespace ddp::detail
