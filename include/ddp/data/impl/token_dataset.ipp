#pragma once

#include <algorithm>
#include <cstddef>

#include "ddp/data/file_pattern.hpp"
#include "ddp/data/token_dataset.hpp"
#include "ddp/data/token_file.hpp"
#include "ddp/detail/quoted.hpp"

namespace ddp {

DDP_DECL TokenDataset::TokenDataset(const std::vector<std::string>& files,
                                    const TokenDatasetOptions& options)
    : options_{options} {
  if (options.stride == 0) options_.stride = options.length;
  detail::require_at_least(1, options_.length, "a token data set", "length");
  detail::require_at_least(1, options_.stride, "a token data set", "stride");
  detail::require_at_least(1, options_.vocabulary, "a token data set", "vocabulary");
  options_.vocabulary = std::min(options.vocabulary, TokenDatasetOptions{}.vocabulary);
  if (const std::int64_t width = options.token_bytes;
      width < 0 || width > 8 || (width & (width - 1)) != 0)
    detail::throw_error("for a token data set, 'token_bytes' must be 1, 2, 4 or 8, not ", width);
  if (files.empty()) detail::throw_error("a token data set needs at least one file");
  for (const std::string& pattern : files) add(detail::files_matching(pattern));
  if (tokens() <= options.length) {
    detail::throw_error("a sample of length ", options.length, " needs ",
                        static_cast<std::uint64_t>(options.length) + 1, " tokens, but there are ",
                        tokens(), " in ", detail::Quoted{files.front()},
                        files.size() > 1 ? " and the other files" : "");
  }
}

DDP_DECL TokenBatch TokenDataset::batch(std::span<const std::int64_t> ids) const {
  const auto length = static_cast<std::size_t>(options_.length);
  TokenBatch result{options_.length, std::vector<std::int32_t>(ids.size() * length),
                    std::vector<std::int32_t>(ids.size() * length)};
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= samples())
      detail::throw_error("there is no sample ", ids[i], " among ", samples());
    read(ids[i] * options_.stride, std::span{result.inputs}.subspan(i * length, length));
    read(ids[i] * options_.stride + 1, std::span{result.targets}.subspan(i * length, length));
  }
  return result;
}

DDP_DECL void TokenDataset::read(Count first, std::span<std::int32_t> out) const {
  if (first < 0 || first > tokens() - std::ssize(out)) {
    detail::throw_error("cannot read ", out.size(), " tokens from token ", first, " on: there are ",
                        tokens());
  }
  while (!out.empty()) {
    const auto file = static_cast<std::size_t>(
        std::upper_bound(starts_.begin(), starts_.end(), first) - starts_.begin() - 1);
    const auto count = std::min(out.size(), static_cast<std::size_t>(starts_[file + 1] - first));
    files_[file]->read(first - starts_[file], out.first(count), options_.vocabulary);
    first += count;
    out = out.subspan(count);
  }
}

DDP_DECL void TokenDataset::add(const std::vector<std::string>& paths) {
  // Each file takes one of a process's mappings, of which Linux allows 65,530 by default.
  constexpr std::size_t max_files = 50'000;
  if (files_.size() + paths.size() > max_files)
    detail::throw_error("a token data set has at most ", max_files, " files");
  const bool is_large =
      options_.vocabulary > 1 << 16 && options_.vocabulary < TokenDatasetOptions{}.vocabulary;
  const detail::BareTokens bare{options_.token_bytes, is_large};
  for (const std::string& path : paths) {
    files_.push_back(std::make_shared<const detail::TokenFile>(path, bare));
    starts_.push_back(tokens() + files_.back()->size());
  }
}

}  // namespace ddp
