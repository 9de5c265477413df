#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "examples/common/batch.hpp"
#include "examples/common/dataset.hpp"

namespace common {

/// A text whose distinct bytes are the tokens. Its last tenth is held out.
class Corpus final : public Dataset {
 public:
  static constexpr std::int64_t max_bytes = std::int64_t{1} << 30U;

  /// An empty path selects the project's own text. Throws, naming the file, if the file cannot be
  /// read, is too short for `context` or is too long.
  Corpus(const std::filesystem::path& file, std::int64_t context);

  [[nodiscard]] std::int64_t size() const { return std::ssize(tokens_); }
  [[nodiscard]] std::string alphabet() const override;
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::int64_t vocabulary() const override { return std::ssize(alphabet_); }

  /// A training sample starts at every token that has a whole context and a target after it.
  [[nodiscard]] std::int64_t training_samples() const override {
    return held_out_start_ - context_;
  }
  [[nodiscard]] Batch training_batch(std::span<const std::int64_t> samples) const override;

  /// The windows together predict every held-out token but the first. The last window may be short.
  [[nodiscard]] std::int64_t held_out_windows() const override;
  [[nodiscard]] Batch held_out_window(std::int64_t number) const override;

  [[nodiscard]] std::string decode(std::span<const Token> tokens) const override;

 private:
  void append_sequence(std::int64_t start, Batch& batch) const;

  std::int64_t context_;
  std::vector<unsigned char> tokens_;
  std::string alphabet_;
  std::int64_t held_out_start_;
};

}  // namespace common
