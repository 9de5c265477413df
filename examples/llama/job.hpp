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

/// Holds everything that is read and checked before the ranks start.
struct Job {
  using Settings = std::vector<std::pair<std::string, std::int64_t>>;

  /// Throws a one-line error if the data does not fit the model, or if the export would fail.
  explicit Job(Flags given);

  /// `flags.init` always has a configuration here, even without `--init`.
  Flags flags;
  std::unique_ptr<const common::Dataset> data;
  /// An export stores this metadata. With `--data`, it includes the byte that each token stands
  /// for.
  std::map<std::string, std::string> metadata{{export_mark, "ddp"}};
  /// A resumed run must match its checkpoint in these settings, which no tensor's shape reveals.
  Settings fixed_settings;
};

}  // namespace llama
