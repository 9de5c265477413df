#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ddp/model/parameter_table.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/site.hpp"

namespace ddp::detail {

/// A trainer's side of its `Parameter`s' handles. They end with it. An empty tensor has none.
class ShardHandles {
 public:
  ShardHandles(const Site& site, bool cover_values) : by_tensor_(site.layout->tensors().size()) {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const TensorInfo& tensor = site.tensor(slot);
        if (slot.size > 0)
          by_tensor_[slot.tensor] =
              std::make_shared<ShardHandle>(tensor.name, slot.tensor, tensor.bytes(), cover_values);
      }
    }
  }

  ShardHandles(const ShardHandles&) = delete;
  ShardHandles& operator=(const ShardHandles&) = delete;

  ~ShardHandles() {
    for (const std::shared_ptr<ShardHandle>& shard : by_tensor_) {
      if (shard) shard->detach();
    }
  }

  [[nodiscard]] const std::shared_ptr<ShardHandle>& operator[](std::size_t tensor) const {
    return by_tensor_[tensor];
  }

  /// Whether it is one of these, and not another trainer's.
  [[nodiscard]] bool contains(const ShardHandle& shard) const {
    return shard.tensor() < by_tensor_.size() && by_tensor_[shard.tensor()].get() == &shard;
  }

 private:
  std::vector<std::shared_ptr<ShardHandle>> by_tensor_;
};

}  // namespace ddp::detail
