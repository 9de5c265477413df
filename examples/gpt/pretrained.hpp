#pragma once

#include <string>

#include "examples/gpt/sizes.hpp"

namespace gpt {

/// What the header of a file of GPT-2's weights says about their model.
struct Pretrained {
  /// Throws, naming the file, if it holds something else.
  explicit Pretrained(const std::string& file);

  /// `transformers` writes one before every name, but the published file has none.
  /// As `Dataset::alphabet` gives it, if the file says.
  std::string alphabet;
  std::string prefix;
  /// No shape shows `heads`. It is 0 unless the file's metadata gives it.
  Sizes sizes{.layers = 0, .heads = 0};
};

}  // namespace gpt
