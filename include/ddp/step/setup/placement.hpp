#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/gradients.hpp"

namespace ddp::detail {

/// Which of the equal parts of every bucket a rank owns.
struct Share {
  int index = 0;
  int parts = 1;
};

/// Where each trained tensor goes. The tensors of a bucket are of one kind and lie end to end, so a
/// bucket is one array. The buckets are in their order of travel.
class Placement {
 public:
  struct Slot {
    std::size_t tensor;  // In the layout.
    std::size_t bucket;
    std::int64_t offset;  // In the bucket.
    std::int64_t size;
  };

  struct Bucket {
    std::size_t index;
    std::size_t kind;
    Format format;
    std::vector<Slot> slots{};
    /// Of their tensors.
    std::vector<std::string_view> names{};
    /// In elements, padded so that each part is a whole number of granules.
    std::int64_t size = 0;
    std::int64_t own_start = 0;
    std::int64_t own_size = 0;
  };

  /// Consecutive elements of a tensor.
  struct Owned {
    std::int64_t start = 0;
    std::int64_t size = 0;
  };

  Placement(std::span<const TensorInfo> tensors, const Gradients& gradients, const BucketPlan& plan,
            std::span<const Format> formats, Share share)
      : formats_{formats}, slots_(tensors.size()) {
    gradients.require_each_once(plan);
    place(plan, gradients.tensors, tensors, share);
  }

  [[nodiscard]] std::span<const Format> formats() const { return formats_; }
  /// Requires a trained tensor.
  [[nodiscard]] const Slot& slot_of(std::size_t tensor) const { return slots_[tensor]; }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  /// What this rank owns of a tensor, which may be nothing.
  [[nodiscard]] Owned owned_of(const Slot& slot) const {
    const Bucket& bucket = buckets_[slot.bucket];
    const std::int64_t start = std::max(slot.offset, bucket.own_start);
    const std::int64_t stop = std::min(slot.offset + slot.size, bucket.own_start + bucket.own_size);
    return start < stop ? Owned{start - slot.offset, stop - start} : Owned{};
  }

  /// One line for each slot, with all that must be alike on every rank.
  [[nodiscard]] std::string describe(std::span<const TensorInfo> tensors) const {
    std::string text;
    for (const Bucket& bucket : buckets_) {
      for (const Slot& slot : bucket.slots)
        text += concat(Quoted{tensors[slot.tensor].name}, " in bucket ", slot.bucket, "\n");
    }
    return text;
  }

 private:
  /// A planned bucket that mixes kinds becomes one for each.
  void place(const BucketPlan& plan, std::span<const std::size_t> order,
             std::span<const TensorInfo> tensors, Share share) {
    for (const auto& members : plan) {
      for (std::size_t kind = 0; kind < formats_.size(); ++kind) {
        Bucket bucket{buckets_.size(), kind, formats_[kind]};
        for (const std::size_t i : members) {
          if (tensors[order[i]].type == bucket.format.value)
            add_slot(order[i], tensors[order[i]], bucket);
        }
        bucket.own_size =
            round_up<std::int64_t>(divide_up<std::int64_t>(bucket.size, share.parts), granule);
        bucket.own_start = bucket.own_size * share.index;
        bucket.size = bucket.own_size * share.parts;
        if (!bucket.slots.empty()) buckets_.push_back(std::move(bucket));
      }
    }
  }

  void add_slot(std::size_t index, const TensorInfo& tensor, Bucket& bucket) {
    slots_[index] = {index, bucket.index, bucket.size, tensor.shape.size()};
    bucket.slots.push_back(slots_[index]);
    bucket.names.emplace_back(tensor.name);
    bucket.size += round_up(tensor.shape.size(), granule);
  }

  std::span<const Format> formats_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
};

using Slot = Placement::Slot;
using Bucket = Placement::Bucket;

}  // namespace ddp::detail
