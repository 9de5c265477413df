#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace ddp {

/// An interval of one rank's step, timed on its device.
struct StepEvent {
  /// Says what the rank does during the interval.
  enum class Kind : std::uint8_t {
    /// One closure runs.
    compute,
    /// The rank waits for buckets or for other ranks, outside closures.
    waiting,
    /// The norm is taken and the optimizer runs.
    update,
    /// A bucket of gradients is summed. This may overlap the three kinds above.
    reduce,
    /// A bucket of sharded values is gathered. This may overlap them too.
    gather,
    /// A closure calls a communicator of its tensor group. This lies within `compute`.
    exchange,
    /// These three are the passes of a pipeline with several stages. They lie within `compute`, the
    /// rest of which is mostly spent waiting for another stage.
    forward,
    backward,
    weights,
  };

  Kind kind = Kind::compute;
  std::chrono::steady_clock::time_point start{};
  std::chrono::steady_clock::time_point end{};

  /// The next three fields are set only for `reduce` and `gather`, and `bytes` for `exchange` too.
  std::size_t bucket = 0;
  std::int64_t bytes = 0;
  std::span<const std::string_view> names{};  // These name the bucket's tensors.
  /// These two are set only for the passes of a pipeline.
  int stage = 0;
  std::int64_t micro_batch = 0;
};

}  // namespace ddp
