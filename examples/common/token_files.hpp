#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <ddp/data/token_dataset.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/dataset.hpp"

namespace common {

/// Reads token files in the format of NumPy, nanoGPT or llm.c. Each sample is a window of tokens,
/// and the windows do not overlap.
class TokenFiles final : public Dataset {
 public:
  using Paths = std::vector<std::string>;

  /// Each path is a file or a pattern. If `held_out` is empty, the last tenth of `training` is held
  /// out. A file that both lists name is left out of training, unless no training file would
  /// remain.
  TokenFiles(const Paths& training, const Paths& held_out, const ddp::TokenDatasetOptions& options);

  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::int64_t vocabulary() const override { return vocabulary_; }

  [[nodiscard]] std::int64_t training_samples() const override { return training_samples_; }
  [[nodiscard]] Batch training_batch(std::span<const std::int64_t> samples) const override {
    return training_.batch(samples);
  }

  [[nodiscard]] std::int64_t held_out_windows() const override {
    return held_out_.samples() - first_held_out_;
  }
  [[nodiscard]] Batch held_out_window(std::int64_t number) const override;

  /// Returns the token ids as text, since the files have no tokenizer.
  [[nodiscard]] std::string decode(std::span<const Token> tokens) const override;

 private:
  std::int64_t vocabulary_;
  ddp::TokenDataset training_;
  ddp::TokenDataset held_out_;
  std::int64_t training_samples_;
  std::int64_t first_held_out_;
};

}  // namespace common
