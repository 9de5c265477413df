#pragma once

#include <algorithm>
#include <array>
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
#include "ddp/step/formats.hpp"

namespace ddp::detail {

/// This rank's trained tensors as a bucket policy sees them, in the order in which a `BucketPlan`
/// numbers them.
struct GradientList {
  GradientList(std::span<const TensorInfo> all, std::span<const Format> formats) {
    for (const bool tied : {false, true}) {
      for (std::size_t i = all.size(); i-- > 0;) {
        if (!all[i].is_trained || !all[i].is_held || all[i].is_tied() != tied) continue;
        const Format& format =
            all[i].type == formats.front().value ? formats.front() : formats.back();
        tensors.push_back(i);
        described.push_back({.name = all[i].name,
                             .bytes = all[i].largest_part() * format.value.bytes,
                             .wire_bytes = all[i].largest_part() * format.wire.bytes});
      }
    }
    if (std::none_of(all.begin(), all.end(), [](const TensorInfo& any) { return any.is_trained; }))
      throw_error("the model's visitor names no parameter to train");
  }

  void require_each_once(const BucketPlan& plan) const {
    std::vector<int> uses(described.size());
    for (const auto& bucket : plan) {
      for (const std::size_t i : bucket) {
        if (i >= uses.size())
          throw_error("the bucket policy names gradient ", i, ", but there are only ", uses.size());
        ++uses[i];
      }
    }
    for (std::size_t i = 0; i < uses.size(); ++i) {
      if (uses[i] != 1)
        throw_error("the bucket policy places '", described[i].name, "' ", uses[i],
                    " times, and must place it once");
    }
  }

  std::vector<BucketContext::Gradient> described;
  /// The index of each in the `ParameterTable`.
  std::vector<std::size_t> tensors;
};

/// The place of one tensor in its bucket. Offsets and sizes count elements.
struct Slot {
  std::size_t tensor;  // The index in the `ParameterTable`.
  std::size_t bucket;
  std::int64_t offset;
  std::int64_t size;
};

/// Tensors of one kind that lie end to end, and are reduced as one array.
struct Bucket {
  std::size_t index;
  std::size_t kind;
  Format format;
  std::vector<Slot> slots{};
  std::vector<std::string_view> names{};
  /// The size is padded, so that each rank's shard is a whole number of granules.
  std::int64_t size = 0;
  /// These two give this rank's shard, which is the whole bucket under `Replicated`.
  std::int64_t own_start = 0;
  std::int64_t own_size = 0;
};

/// Says which of the equal shards of every bucket a rank owns.
struct ShardIndex {
  int index = 0;
  int shards = 1;
};

/// The bucket and the offset of each trained tensor. The buckets are in the order in which they
/// are reduced.
///
/// The split tensors of a bucket come last, and its size leaves room for their largest parts. So an
/// unsplit tensor has the same place and the same shards on all ranks of a tensor group. A tensor
/// with copies has a bucket of its own, so that all copies have the same shards. Those of other
/// stages follow in empty buckets.
class BucketLayout {
 public:
  /// Consecutive elements of a tensor.
  struct Range {
    std::int64_t start = 0;
    std::int64_t size = 0;
  };

  /// A planned bucket that mixes kinds of tensor becomes one bucket for each kind. With
  /// `separates_marked`, marked tensors get buckets of their own too, so that a communicator which
  /// compresses a bucket treats the unmarked ones alike on all ranks of a tensor group.
  BucketLayout(std::span<const TensorInfo> tensors, const BucketPlan& plan,
               std::span<const Format> formats, ShardIndex shard, bool separates_marked)
      : formats_{formats},
        shard_{shard},
        separates_marked_{separates_marked},
        slots_(tensors.size()) {
    const GradientList gradients{tensors, formats};
    gradients.require_each_once(plan);
    for (const auto& members : plan) {
      std::array<PerKind<std::vector<std::size_t>>, 2> by_mark;
      for (const std::size_t i : members) {
        const TensorInfo& tensor = tensors[gradients.tensors[i]];
        const bool is_marked = tensor.partition.is_split() || tensor.partition.is_partial;
        if (!tensor.has_copies)
          by_mark[separates_marked && is_marked ? 1 : 0][kind_of(tensor)].push_back(
              gradients.tensors[i]);
      }
      for (const auto& by_kind : by_mark) {
        for (std::size_t kind = 0; kind < formats.size(); ++kind)
          add_bucket(kind, by_kind[kind], tensors);
      }
    }
    add_unplanned_buckets(tensors);
  }

  /// Returns the layout of the same trainer for another plan.
  [[nodiscard]] BucketLayout with_plan(std::span<const TensorInfo> tensors,
                                       const BucketPlan& plan) const {
    return {tensors, plan, formats_, shard_, separates_marked_};
  }

  [[nodiscard]] std::span<const Format> formats() const { return formats_; }
  [[nodiscard]] ShardIndex shard() const { return shard_; }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  /// Requires a trained tensor.
  [[nodiscard]] const Slot& slot_of(std::size_t tensor) const { return slots_[tensor]; }

  /// Returns the elements of a tensor that lie in this rank's shard, which may be none.
  [[nodiscard]] Range owned_of(const Slot& slot) const {
    const Bucket& bucket = buckets_[slot.bucket];
    const std::int64_t start = std::max(slot.offset, bucket.own_start);
    const std::int64_t stop = std::min(slot.offset + slot.size, bucket.own_start + bucket.own_size);
    return start < stop ? Range{start - slot.offset, stop - start} : Range{};
  }

  /// Returns one line for each slot, with all that must be alike on every rank.
  [[nodiscard]] std::string describe() const {
    std::string text;
    for (const Bucket& bucket : buckets_) {
      for (const std::string_view name : bucket.names)
        text += concat(Quoted{name}, " in bucket ", bucket.index, "\n");
    }
    return text;
  }

 private:
  [[nodiscard]] std::size_t kind_of(const TensorInfo& tensor) const {
    return tensor.type == formats_.front().value ? 0 : 1;
  }

  /// Adds the buckets of the tensors that have copies, and then those of other stages' tensors.
  void add_unplanned_buckets(std::span<const TensorInfo> tensors) {
    PerKind<std::vector<std::size_t>> of_other_stages;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const TensorInfo& tensor = tensors[index];
      if (!tensor.is_trained) continue;
      if (!tensor.is_held) {
        of_other_stages[kind_of(tensor)].push_back(index);
      } else if (tensor.has_copies) {
        add_bucket(kind_of(tensor), {&index, 1}, tensors);
      }
    }
    for (std::size_t kind = 0; kind < formats_.size(); ++kind)
      add_bucket(kind, of_other_stages[kind], tensors);
  }

  void add_bucket(std::size_t kind, std::span<const std::size_t> members,
                  std::span<const TensorInfo> tensors) {
    if (members.empty()) return;
    Bucket& bucket = buckets_.emplace_back(Bucket{buckets_.size(), kind, formats_[kind]});
    std::int64_t offset = 0;
    std::int64_t room = 0;
    for (const bool is_split : {false, true}) {
      for (const std::size_t index : members) {
        const TensorInfo& tensor = tensors[index];
        if (tensor.partition.is_split() != is_split) continue;
        slots_[index] = {index, bucket.index, offset, tensor.shape.size()};
        bucket.slots.push_back(slots_[index]);
        bucket.names.emplace_back(tensor.name);
        offset += round_up(tensor.shape.size(), granule);
        room += round_up(tensor.largest_part(), granule);
      }
    }
    bucket.own_size = round_up(divide_up<std::int64_t>(room, shard_.shards), granule);
    bucket.own_start = bucket.own_size * shard_.index;
    bucket.size = bucket.own_size * shard_.shards;
  }

  std::span<const Format> formats_;
  ShardIndex shard_;
  bool separates_marked_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
};

}  // namespace ddp::detail
