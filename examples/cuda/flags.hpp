#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "examples/common/program.hpp"
#include "examples/cuda/model.hpp"

namespace mlp {

struct Flags {
  /// An empty path selects the project's own text.
  std::string data{};
  std::int64_t ranks = 1;
  std::int64_t steps = 3000;
  std::int64_t seed = 0;
  std::int64_t batch = 1024;
  double lr = 3e-3;
  Sizes sizes{};
};

/// Returns nothing if the user only asked for help. Throws a one-line `UsageError` for bad flags.
std::optional<Flags> parse_flags(common::Arguments arguments);

}  // namespace mlp
