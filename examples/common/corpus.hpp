#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "examples/common/batch.hpp"

namespace common {

/// A text whose distinct bytes are the tokens. Its last tenth is held out.
class Corpus {
 public:
  static constexpr std::int64_t max_bytes = std::int64_t{1} << 30U;

  /// Throws, naming the file, if it cannot be read, or is too short for `context` or too long.
  Corpus(const std::filesystem::path& file, std::int64_t context);

  [[nodiscard]] std::int64_t size() const { return std::ssize(tokens_); }
  [[nodiscard]] std::int64_t vocabulary() const { return std::ssize(alphabet_); }

  /// A training sample starts at every token that has a whole context and a target after it.
  [[nodiscard]] std::int64_t training_samples() const { return held_out_start_ - context_; }
  [[nodiscard]] Batch training_batch(std::span<const std::int64_t> samples) const;

  /// Held-out windows do not overlap, and together predict every held-out token but the first.
  /// The last may be short.
  [[nodiscard]] std::int64_t held_out_windows() const;
  [[nodiscard]] Batch held_out_window(std::int64_t number) const;

  [[nodiscard]] std::string decode(std::span<const Token> tokens) const;

 private:
  void append_sequence(std::int64_t start, Batch& batch) const;

  std::int64_t context_;
  std::vector<unsigned char> tokens_;
  std::string alphabet_;  // The byte that each token stands for.
  std::int64_t held_out_start_;
};

}  // namespace common
