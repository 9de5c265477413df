#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "examples/common/batch.hpp"

namespace common {

/// A source of training tokens and held-out tokens. Any thread may read it.
class Dataset {
 public:
  Dataset() = default;
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  virtual ~Dataset() = default;

  /// Returns the dataset's kind and size, for use in a message.
  [[nodiscard]] virtual std::string describe() const = 0;
  /// For a text, returns the byte that each token stands for, as numbers with a space after each.
  [[nodiscard]] virtual std::string alphabet() const { return {}; }
  [[nodiscard]] virtual std::int64_t vocabulary() const = 0;

  [[nodiscard]] virtual std::int64_t training_samples() const = 0;
  [[nodiscard]] virtual Batch training_batch(std::span<const std::int64_t> samples) const = 0;

  /// There is at least one held-out window, and the windows do not overlap.
  [[nodiscard]] virtual std::int64_t held_out_windows() const = 0;
  [[nodiscard]] virtual Batch held_out_window(std::int64_t number) const = 0;

  [[nodiscard]] virtual std::string decode(std::span<const Token> tokens) const = 0;
};

}  // namespace common
