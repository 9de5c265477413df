#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "examples/common/command_line.hpp"
#include "examples/gpt/sizes.hpp"

namespace gpt {

/// The cores that this process may run on, but at most 4.
std::int64_t default_ranks();

struct Flags {
  /// Empty for the project's own text.
  std::filesystem::path data{};
  std::int64_t ranks = default_ranks();
  std::int64_t steps = 2000;
  std::int64_t seed = 0;
  std::int64_t batch = 12;
  double lr = 1e-3;
  std::int64_t sample = 400;
  Sizes sizes{};
  /// Places among the words of their flags.
  std::size_t precision = 0;
  std::size_t sharding = 0;
};

/// Empty if the user only asked for help. Throws a `UsageError` of one line.
std::optional<Flags> parse_flags(common::Arguments arguments);

}  // namespace gpt
