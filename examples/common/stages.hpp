/// The GPT and the Llama share this way to make a pipeline.
#pragma once

#include <algorithm>
#include <cstdint>

namespace common {

/// Deals layers to stages so that the stages have about equal work. The last has the output head.
struct Stages {
  int count = 1;
  std::int64_t layers = 0;
  /// The work of the head, as a multiple of that of a layer.
  double head = 0;

  /// A layer goes to the stage that has the middle of its work.
  [[nodiscard]] int stage_of(std::int64_t layer) const {
    const double place = (static_cast<double>(layer) + 0.5) / (static_cast<double>(layers) + head);
    return std::min(count - 1, static_cast<int>(place * count));
  }
};

}  // namespace common
