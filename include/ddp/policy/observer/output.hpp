#pragma once

#include <memory>

#include "ddp/count.hpp"

namespace ddp {

/// The options of `JsonLines` and `TensorBoard`.
struct MetricsOptions {
  /// Metrics are written after every this many updates.
  Count every_steps = 1;
};

namespace detail {

class OutputFile;

/// Owns an `OutputFile` without needing its definition. It is null on all ranks but rank 0.
using OutputFilePointer = std::unique_ptr<OutputFile, void (*)(OutputFile*)>;

}  // namespace detail
}  // namespace ddp
