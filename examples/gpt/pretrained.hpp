#pragma once

#include <string>

#include "examples/gpt/sizes.hpp"

namespace gpt {

/// Describes a model from the header of a file of GPT-2 weights.
struct Pretrained {
  /// Throws, naming the file, if it holds something else.
  explicit Pretrained(const std::string& file);

  /// This has the format of `Dataset::alphabet`. It is empty unless the file stores an alphabet.
  std::string alphabet;
  /// `transformers` writes a prefix before every name, but the published file has none.
  std::string prefix;
  /// No tensor's shape reveals `heads`, so it is 0 unless the file's metadata gives it.
  Sizes sizes{.layers = 0, .heads = 0};
};

}  // namespace gpt
