#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "examples/gpt/sizes.hpp"

namespace gpt {

/// The cores that this process may run on, but at most 4.
std::int64_t default_ranks();

struct Flags {
  bool help = false;
  /// Empty for the project's own text.
  std::filesystem::path data{};
  std::int64_t ranks = default_ranks();
  std::int64_t steps = 2000;
  std::int64_t seed = 0;
  std::int64_t batch = 12;
  double lr = 1e-3;
  std::int64_t sample = 400;
  Sizes sizes{};
};

/// A command line that makes no sense.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Takes `--name value` and `--name=value`. Throws a `UsageError` of one line.
Flags parse_flags(std::span<const std::string_view> arguments);

std::string help_text();

}  // namespace gpt
