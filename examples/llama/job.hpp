#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "examples/common/dataset.hpp"
#include "examples/llama/flags.hpp"

namespace llama {

/// All that is read and checked before the ranks start.
struct Job {
  using Settings = std::vector<std::pair<std::string, std::int64_t>>;

  /// Throws an error of one line if the data does not fit the model, or an export could not work.
  explicit Job(Flags given);

  /// The model's folder always has a configuration here.
  Flags flags;
  std::unique_ptr<const common::Dataset> data;
  /// For an export. With `--data` it also holds the byte that each token stands for.
  std::map<std::string, std::string> metadata{{export_mark, "ddp"}};
  /// What a resumed run has to share with its checkpoint, and no tensor's shape shows.
  Settings fixed_settings;
};

}  // namespace llama
