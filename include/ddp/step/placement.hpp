#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/error.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/policy/bucket/concept.hpp"

namespace ddp::detail {

/// Where each trained tensor goes in the arena. The tensors of a bucket are adjacent, so a bucket
/// is one array, and the buckets lie in their order of travel.
class Placement {
 public:
  struct Slot {
    std::size_t tensor;  // In the layout.
    std::size_t bucket;
    std::size_t group;
    std::int64_t offset;
  };

  struct Bucket {
    std::size_t first_slot;
    std::size_t slots;
    std::int64_t offset;
    std::int64_t size;
  };

  template <BucketPolicy Policy>
  Placement(std::span<const Descriptor> tensors, const Policy& policy) {
    const std::vector<std::size_t> order = backward_order(tensors);
    std::vector<BucketContext::Gradient> gradients;
    gradients.reserve(order.size());
    for (const std::size_t i : order) {
      gradients.push_back({tensors[i].name, static_cast<std::int64_t>(tensors[i].grad.size())});
    }
    const BucketPlan plan = policy.plan(BucketContext{gradients});
    require_each_once(plan, gradients);
    place(plan, order, tensors);
  }

  [[nodiscard]] std::span<const Slot> slots() const { return slots_; }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  /// The distinct options among the parameters.
  [[nodiscard]] std::span<const ParameterOptions> groups() const { return groups_; }
  /// The elements of the whole arena, with padding.
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// One line for each slot, with all that must be alike on every rank.
  [[nodiscard]] std::string describe(std::span<const Descriptor> tensors) const {
    std::string text;
    for (const Slot& slot : slots_) {
      text += concat("'", tensors[slot.tensor].name, "' in bucket ", slot.bucket, "\n");
    }
    return text;
  }

 private:
  static std::vector<std::size_t> backward_order(std::span<const Descriptor> tensors) {
    std::vector<std::size_t> order;
    for (const bool tied : {false, true}) {
      for (std::size_t i = tensors.size(); i-- > 0;) {
        if (tensors[i].is_trained && tensors[i].is_tied == tied) order.push_back(i);
      }
    }
    if (order.empty()) throw_error("the model's visitor names no parameter to train");
    return order;
  }

  static void require_each_once(const BucketPlan& plan,
                                std::span<const BucketContext::Gradient> gradients) {
    std::vector<int> uses(gradients.size());
    for (const auto& bucket : plan) {
      for (const std::size_t i : bucket) {
        if (i >= uses.size()) {
          throw_error("the bucket policy names gradient ", i, ", but there are only ", uses.size());
        }
        ++uses[i];
      }
    }
    for (std::size_t i = 0; i < uses.size(); ++i) {
      if (uses[i] != 1) {
        throw_error("the bucket policy places '", gradients[i].name, "' ", uses[i],
                    " times, and must place it once");
      }
    }
  }

  void place(const BucketPlan& plan, std::span<const std::size_t> order,
             std::span<const Descriptor> tensors) {
    std::map<std::pair<bool, double>, std::size_t> known_groups;
    for (const auto& members : plan) {
      const std::int64_t start = size_;
      for (const std::size_t i : members) {
        const Descriptor& tensor = tensors[order[i]];
        const auto [group, is_new] = known_groups.try_emplace(
            {tensor.options.weight_decay, tensor.options.lr_scale}, groups_.size());
        if (is_new) groups_.push_back(tensor.options);
        slots_.push_back({order[i], buckets_.size(), group->second, size_});
        size_ += round_up(tensor.shape.size(), granule);
      }
      buckets_.push_back({slots_.size() - members.size(), members.size(), start, size_ - start});
    }
  }

  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  std::vector<ParameterOptions> groups_;
  std::int64_t size_ = 0;
};

}  // namespace ddp::detail
