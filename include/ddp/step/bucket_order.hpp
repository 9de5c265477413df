#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/step/context.hpp"
#include "ddp/world/control_plane.hpp"

namespace ddp::detail {

/// The order in which a pass reduces the buckets.
///
/// A hand-written model keeps the planned order. Autograd need not follow the order in which the
/// parameters were registered, so a framework's buckets take the order in which rank 0 completed
/// them in the last step. No tensor changes its bucket, so the order changes no bit of the result.
/// Under `Zero3` the ranks agree on each reduction anyway, and there the order is each rank's own.
class BucketOrder {
 public:
  explicit BucketOrder(const StepContext& context)
      : is_own_{context.stage.shards_values && !context.table->hooks().empty()},
        agreed_(context.buckets().size()),
        own_(agreed_.size()) {
    std::iota(agreed_.begin(), agreed_.end(), 0);
    std::iota(own_.begin(), own_.end(), 0);
  }

  [[nodiscard]] std::size_t operator[](std::size_t position) const {
    return is_own_ ? own_[position] : agreed_[position];
  }

  void begin_pass() { complete_ = 0; }

  /// Call it at most once for each bucket in a pass.
  void note_complete(std::size_t bucket) {
    const std::span<std::size_t> rest = std::span{own_}.subspan(complete_++);
    const auto place = std::find(rest.begin(), rest.end(), bucket);
    std::copy_backward(rest.begin(), place, place + 1);
    rest.front() = bucket;
  }

  /// Collective. Takes rank 0's order for the next step. The message also carries a flag, and the
  /// result says whether any rank has set it.
  bool agree(World& world, const Call& call, bool flag) {
    own_.push_back(flag ? 1 : 0);
    const std::size_t last = agreed_.size();
    const std::span<const std::byte> all = control_plane_of(world).combine(
        call, std::as_bytes(std::span{own_}),
        [&](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
          if (read_as<std::size_t>(part, last) != 0) total.back() = std::byte{1};
        });
    own_.pop_back();
    copy_bytes(all.first(std::span{agreed_}.size_bytes()), agreed_.data());
    return read_as<std::size_t>(all, last) != 0;
  }

 private:
  bool is_own_;
  std::vector<std::size_t> agreed_;
  std::vector<std::size_t> own_;  // The buckets that this pass has completed come first.
  std::size_t complete_ = 0;
};

}  // namespace ddp::detail
