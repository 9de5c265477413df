#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "examples/common/program.hpp"
#include "examples/common/training_flags.hpp"
#include "examples/gpt/sizes.hpp"

namespace gpt {

struct Flags : common::TrainingFlags {
  std::int64_t sample = 400;
  /// A model from `init` may have room for a longer context than it trains with.
  Sizes sizes{.vocabulary = 50'257};
  bool reproducible = false;
  bool noise_scale = false;
  /// 0 for a batch that stays as it is.
  std::int64_t max_batch = 0;
  bool tune_buckets = false;
  /// Each is empty for none.
  std::string init;
  std::string export_to;
};

/// With `--init`, the sizes are those of its file. Empty if the user only asked for help. Throws a
/// `UsageError` of one line.
std::optional<Flags> parse_flags(common::Arguments arguments);

}  // namespace gpt
