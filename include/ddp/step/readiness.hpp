#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/named.hpp"
#include "ddp/step/setup/placement.hpp"

namespace ddp::detail {

/// Follows one closure's announcements, and releases buckets strictly in their order: ranks may
/// finish gradients in any order, but must reduce them in the same one.
class Readiness {
 public:
  Readiness() = default;

  /// The layout's `Parameter`s must have moved already.
  Readiness(const ParameterTable& layout, const Placement& placement)
      : layout_{&layout},
        placement_{&placement},
        announced_(layout.tensors().size()),
        members_(placement.buckets().size()) {
    for (const Bucket& bucket : placement.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const std::span<const std::byte> gradient = layout.tensors()[slot.tensor].grad;
        if (!gradient.empty()) by_gradient_.emplace(gradient.data(), slot.tensor);
        if (slot.size > 0) ++members_[slot.bucket];
      }
    }
  }

  /// Call before each closure.
  void restart() {
    std::fill(announced_.begin(), announced_.end(), false);
    missing_ = members_;
    next_bucket_ = 0;
  }

  /// The tensor that `gradient` stands for, unless that is empty. `found` is the tensor, if the
  /// caller knows it from a gradient that has no fixed place.
  [[nodiscard]] std::optional<std::size_t> find(const TensorRef& gradient,
                                                std::optional<std::size_t> found) const {
    if (gradient.memory.empty() && gradient.shard == nullptr) return std::nullopt;
    return identify(gradient, found);
  }

  /// Returns whether the tensor is now ready, which a tied one is not.
  bool announce(std::size_t index) {
    const TensorInfo& tensor = layout_->tensors()[index];
    if (tensor.is_tied()) return false;
    if (announced_[index])
      throw_error("ready() or unused() was called twice for '", tensor.name, "' in one closure");
    announced_[index] = true;
    --missing_[placement_->slot_of(index).bucket];
    return true;
  }

  /// Call when the closure has returned.
  void announce_all() { std::fill(missing_.begin(), missing_.end(), 0); }

  /// The next bucket, if it is complete, and so are `held_back` more. Each comes once.
  const Bucket* release(std::size_t held_back) {
    if (held_back >= missing_.size() - next_bucket_) return nullptr;
    const auto waiting = std::span{missing_}.subspan(next_bucket_, held_back + 1);
    if (std::any_of(waiting.begin(), waiting.end(), [](std::size_t count) { return count > 0; }))
      return nullptr;
    return &placement_->buckets()[next_bucket_++];
  }

 private:
  [[nodiscard]] std::size_t identify(const TensorRef& gradient,
                                     std::optional<std::size_t> found) const {
    const std::span<const TensorInfo> tensors = layout_->tensors();
    if (gradient.shard != nullptr) {
      const std::size_t index = gradient.shard->tensor();
      if (index < tensors.size() && tensors[index].shard == gradient.shard) return index;
    } else if (const auto known = by_gradient_.find(gradient.memory.data());
               known != by_gradient_.end()) {
      found = known->second;
    }
    if (found && gradient.memory.size() == tensors[*found].bytes()) return *found;

    layout_->require_unmoved();
    if (found)
      throw_error("ready() takes whole gradients, but was given a part of '", tensors[*found].name,
                  "'");
    for (const TensorInfo& tensor : tensors) {
      if (!tensor.value.empty() && tensor.value.data() == gradient.memory.data()) {
        throw_error("ready() takes gradients, but was given the value of '", tensor.name, "'");
      }
    }
    throw_error("ready() was given an unknown gradient: the model's visitor does not name it");
  }

  const ParameterTable* layout_ = nullptr;
  const Placement* placement_ = nullptr;
  std::unordered_map<const std::byte*, std::size_t> by_gradient_;
  std::vector<bool> announced_;
  std::vector<std::size_t> members_;  // For each bucket, its gradients that are not empty.
  std::vector<std::size_t> missing_;
  std::size_t next_bucket_ = 0;
};

}  // namespace ddp::detail
