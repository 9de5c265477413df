#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace ddp {

/// A stretch of one rank's step, as its device went through it.
struct StepEvent {
  enum class Kind : std::uint8_t {
    /// One closure.
    compute,
    /// For buckets or for other ranks, outside closures.
    waiting,
    /// The norm and the optimizer.
    update,
    /// A bucket of gradients is summed, beside the three above.
    reduce,
    /// A bucket of sharded values is made whole, likewise.
    gather,
  };

  Kind kind = Kind::compute;
  std::chrono::steady_clock::time_point start{};
  std::chrono::steady_clock::time_point end{};

  /// These are for `reduce` and `gather`.
  std::size_t bucket = 0;
  std::int64_t bytes = 0;
  std::span<const std::string_view> names{};  // Of its tensors.
};

}  // namespace ddp
