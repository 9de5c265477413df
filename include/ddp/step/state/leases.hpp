#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ddp/model/layout.hpp"
#include "ddp/model/lease.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/site.hpp"

namespace ddp::detail {

/// A trainer's side of its `Parameter`s' leases. They end with it. An empty tensor has none.
class Leases {
 public:
  Leases(const Site& site, bool cover_values) : by_tensor_(site.layout->tensors().size()) {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const Descriptor& tensor = site.tensor(slot);
        if (slot.size > 0)
          by_tensor_[slot.tensor] =
              std::make_shared<Lease>(tensor.name, slot.tensor, tensor.bytes(), cover_values);
      }
    }
  }

  Leases(const Leases&) = delete;
  Leases& operator=(const Leases&) = delete;

  ~Leases() {
    for (const std::shared_ptr<Lease>& lease : by_tensor_) {
      if (lease) lease->end();
    }
  }

  [[nodiscard]] const std::shared_ptr<Lease>& operator[](std::size_t tensor) const {
    return by_tensor_[tensor];
  }

  /// Whether it is one of these, and not another trainer's.
  [[nodiscard]] bool contains(const Lease& lease) const {
    return lease.tensor() < by_tensor_.size() && by_tensor_[lease.tensor()].get() == &lease;
  }

 private:
  std::vector<std::shared_ptr<Lease>> by_tensor_;
};

}  // namespace ddp::detail
