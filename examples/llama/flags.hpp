#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "examples/common/program.hpp"
#include "examples/common/training_flags.hpp"
#include "examples/llama/model_folder.hpp"

namespace llama {

inline constexpr std::array<std::string_view, 2> devices{"cpu", "cuda"};

struct Flags : common::TrainingFlags {
  [[nodiscard]] bool is_on_cuda() const { return devices.at(device) == "cuda"; }
  /// Returns an index into `common::precisions`.
  [[nodiscard]] std::size_t precision_of_weights() const { return autocast ? 0 : precision; }

  /// This is an index into `devices`.
  std::size_t device = 0;
  /// With autocast, the weights stay `float`, and only the matrix products use `precision`.
  bool autocast = false;
  bool recompute = false;
  bool sequence_parallel = false;
  /// A value of 0 divides a machine's cores among its ranks.
  std::int64_t threads = 0;
  /// This is the folder that `--init` names. Without that flag, its path is empty.
  ModelFolder init;
  std::string export_to;
};

/// Returns nothing if the user only asked for help. Throws a one-line error for bad flags.
std::optional<Flags> parse_flags(common::Arguments arguments);

}  // namespace llama
