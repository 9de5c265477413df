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
  /// A place in `common::precisions`.
  [[nodiscard]] std::size_t precision_of_weights() const { return autocast ? 0 : precision; }

  /// A place in `devices`.
  std::size_t device = 0;
  /// Whether the weights stay `float`, and only the products have the type of `precision`.
  bool autocast = false;
  /// 0 stands for the cores, divided by the ranks on a machine.
  std::int64_t threads = 0;
  /// What `--init` names. Without that flag, its path is empty.
  ModelFolder init;
  std::string export_to;
};

/// Empty if the user only asked for help. Throws an error of one line.
std::optional<Flags> parse_flags(common::Arguments arguments);

}  // namespace llama
