#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "examples/common/dataset.hpp"
#include "examples/llama/flags.hpp"

namespace llama {

/// All that is read and checked before the ranks start.
struct Job {
  /// Throws an error of one line if the data does not fit the model, or an export could not work.
  explicit Job(Flags given);

  /// The model's folder always has a configuration here.
  Flags flags;
  std::unique_ptr<const common::Dataset> data;
  /// For an export. With `--data` it holds the byte that each token stands for.
  std::map<std::string, std::string> metadata;
  /// A hash of the settings that a resumed run must share, and that no tensor's shape shows.
  std::int64_t settings_hash = 0;
};

}  // namespace llama
