#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/error.hpp"

namespace ddp {

namespace detail {
class TokenFile;
}  // namespace detail

/// How a `TokenDataset` reads its files, and cuts them into samples.
struct TokenDatasetOptions {
  /// The number of tokens in a sample's input.
  Count length = 0;
  /// The distance between the starts of two samples. 0 means `length`, so that they do not overlap.
  Count stride = 0;
  /// Reading a token that is not below this is an error.
  Count vocabulary = std::int64_t{1} << 31U;
  /// The width of the tokens in files without a header: 1, 2, 4 or 8. 0 means 2, as in nanoGPT, but
  /// makes it an error if a file seems to have wider tokens.
  Count token_bytes = 0;
};

/// Samples of equal length, stored one after the other.
struct TokenBatch {
  std::int64_t length = 1;
  std::vector<std::int32_t> inputs{};
  /// For each input, the token that follows it.
  std::vector<std::int32_t> targets{};
};

/// Maps token files of NumPy, nanoGPT or llm.c into memory, and cuts their concatenation into
/// samples. Any thread may read it. The files must not shrink while it exists.
class TokenDataset {
 public:
  /// Each of `files` is a path, or a pattern with `*`, `?` or `[]` in its last part.
  DDP_DECL TokenDataset(const std::vector<std::string>& files, const TokenDatasetOptions& options);

  /// Takes the paths or patterns as any type that converts to a string.
  template <std::convertible_to<std::string> Path>
  TokenDataset(const std::vector<Path>& files, const TokenDatasetOptions& options)
      : TokenDataset{std::vector<std::string>(files.begin(), files.end()), options} {}

  /// Takes the paths or patterns as a braced list.
  TokenDataset(std::initializer_list<std::string> files, const TokenDatasetOptions& options)
      : TokenDataset{std::vector(files), options} {}
  /// Takes a single path or pattern.
  TokenDataset(const std::string& files, const TokenDatasetOptions& options)
      : TokenDataset{std::vector{files}, options} {}

  /// Returns the number of tokens in all files together.
  [[nodiscard]] std::int64_t tokens() const { return starts_.back(); }

  /// Returns the number of samples. Sample `i` starts at token `i * stride`, and may span files.
  [[nodiscard]] std::int64_t samples() const {
    return (tokens() - 1 - options_.length) / options_.stride + 1;
  }

  /// Reads the samples with these numbers.
  [[nodiscard]] DDP_DECL TokenBatch batch(std::span<const std::int64_t> ids) const;

  /// Fills `out` with the tokens from number `first` on.
  DDP_DECL void read(Count first, std::span<std::int32_t> out) const;

 private:
  DDP_DECL void add(const std::vector<std::string>& paths);

  TokenDatasetOptions options_;
  std::vector<std::shared_ptr<const detail::TokenFile>> files_;
  std::vector<std::int64_t> starts_{0};  // Each file's first token, and then the total.
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/data/impl/token_dataset.ipp"
#endif
