#pragma once

#include <cstdint>
#include <vector>

namespace common {

using Token = std::int32_t;

/// Sequences of one length, one after the other. It may hold none.
struct Batch {
  std::int64_t length = 1;
  std::vector<Token> inputs{};
  /// For each input, the token that follows it.
  std::vector<Token> targets{};
};

}  // namespace common
