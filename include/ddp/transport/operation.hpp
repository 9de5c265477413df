#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"
#include "ddp/world/call.hpp"

namespace ddp::detail {

/// Up to `limit` bytes from `offset` on. Empty if `bytes` ends before that.
inline std::span<std::byte> window(std::span<std::byte> bytes, std::size_t offset,
                                   std::size_t limit) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(limit, bytes.size() - offset));
}

/// Between 16-bit numbers and partial sums of them, for a transport that adds in several steps.
struct Widening {
  void (*widen)(const Segments&);
  void (*add)(const Segments&);
  void (*narrow)(const Segments&);
};

/// One collective on host memory, without its element type. All-reduce is reduce-scatter and then
/// all-gather, so two flags describe all three. With neither, it is a broadcast.
struct Operation {
  Call call;
  std::span<std::byte> data;
  std::size_t element_bytes = 1;
  /// If set, each rank's shard becomes the sum over all ranks.
  void (*sum)(const SumJob&) = nullptr;
  /// Set if 16-bit numbers are summed.
  const Widening* widening = nullptr;
  /// If set, each rank's shard is then copied to all ranks.
  bool gathers = false;
  /// Of a broadcast: its place in the group that runs this.
  int root = 0;

  template <class T>
  void sum_as() {
    sum = &sum_arrays<T>;
    if constexpr (Narrow<T>) {
      static constexpr Widening of_t{move_sources<float, T>, move_sources<float, T, Store::add>,
                                     move_sources<T, float>};
      widening = &of_t;
    }
  }

  [[nodiscard]] bool reduces() const { return sum != nullptr; }
  [[nodiscard]] bool is_broadcast() const { return !reduces() && !gathers; }

  /// A broadcast of `part`, as one stage of the same call.
  [[nodiscard]] Operation broadcast_of(std::span<std::byte> part, int from) const {
    return {.call = call, .data = part, .root = from};
  }

  /// `shard_of`, in bytes.
  [[nodiscard]] std::span<std::byte> shard(int rank, int ranks) const {
    const std::size_t full =
        divide_up(data.size() / element_bytes, static_cast<std::size_t>(ranks)) * element_bytes;
    return window(data, full * static_cast<std::size_t>(rank), full);
  }

  [[nodiscard]] std::size_t offset_of(std::span<const std::byte> part) const {
    return static_cast<std::size_t>(part.data() - data.data());
  }
};

}  // namespace ddp::detail
