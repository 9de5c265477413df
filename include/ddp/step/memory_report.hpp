#pragma once

#include <cstdint>

namespace ddp {

/// The bytes of one rank's training state, on the trainer's device. Storage that the model owns
/// counts too, but not its buffers or its activations.
struct MemoryReport {
  std::int64_t values = 0;
  std::int64_t gradients = 0;
  std::int64_t master_weights = 0;
  std::int64_t optimizer_state = 0;
  /// The `float` sums of 16-bit gradients over micro-batches.
  std::int64_t accumulator = 0;
  /// Whole buckets on their way, under `Zero2` and `Zero3`.
  std::int64_t in_flight = 0;

  [[nodiscard]] std::int64_t total() const {
    return values + gradients + master_weights + optimizer_state + accumulator + in_flight;
  }
};

}  // namespace ddp
