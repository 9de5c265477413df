#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "ddp/error.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/step/placement.hpp"

namespace ddp::detail {

/// Follows one closure's announcements, and releases buckets strictly in their order: ranks may
/// finish gradients in any order, but must reduce them in the same one.
class Readiness {
 public:
  Readiness(const Layout& layout, const Placement& placement)
      : announced_(layout.tensors().size()), members_(placement.buckets().size()) {
    for (const Placement::Slot& slot : placement.slots()) {
      const Descriptor& tensor = layout.tensors()[slot.tensor];
      if (tensor.grad.empty()) continue;
      by_gradient_.emplace(tensor.grad.data(), slot);
      ++members_[slot.bucket];
    }
    restart();
  }

  /// Call before each closure.
  void restart() {
    std::fill(announced_.begin(), announced_.end(), false);
    missing_ = members_;
    next_bucket_ = 0;
  }

  void announce(std::span<const std::byte> gradient, const Layout& layout) {
    if (gradient.empty()) return;
    const auto found = by_gradient_.find(gradient.data());
    if (found == by_gradient_.end()) throw_unknown(gradient, layout);
    const Placement::Slot& slot = found->second;
    const Descriptor& tensor = layout.tensors()[slot.tensor];
    if (gradient.size() != tensor.grad.size()) throw_unknown(gradient, layout);
    if (tensor.is_tied) return;
    if (announced_[slot.tensor]) {
      throw_error("ready() was called twice for '", tensor.name, "' in one closure");
    }
    announced_[slot.tensor] = true;
    --missing_[slot.bucket];
  }

  /// Call when the closure has returned.
  void announce_all() { std::fill(missing_.begin(), missing_.end(), 0); }

  /// The next bucket, if it is complete. Each comes once.
  std::optional<std::size_t> release() {
    if (next_bucket_ == missing_.size() || missing_[next_bucket_] > 0) return std::nullopt;
    return next_bucket_++;
  }

 private:
  [[noreturn]] static void throw_unknown(std::span<const std::byte> given, const Layout& layout) {
    layout.require_unmoved();
    for (const Descriptor& tensor : layout.tensors()) {
      if (tensor.value.data() == given.data()) {
        throw_error("ready() takes gradients, but was given the value of '", tensor.name, "'");
      }
      if (tensor.grad.data() == given.data()) {
        throw_error("ready() takes whole gradients, but was given a part of '", tensor.name, "'");
      }
    }
    throw_error("ready() was given an unknown gradient: the model's visitor does not name it");
  }

  std::unordered_map<const std::byte*, Placement::Slot> by_gradient_;
  std::vector<bool> announced_;
  std::vector<std::size_t> members_;  // For each bucket, its gradients that are not empty.
  std::vector<std::size_t> missing_;
  std::size_t next_bucket_ = 0;
};

}  // namespace ddp::detail
