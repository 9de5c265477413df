#include "examples/common/token_files.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <ddp/data/file_pattern.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/printable.hpp"

namespace common {
namespace {

TokenFiles::Paths without(const TokenFiles::Paths& unwanted, const TokenFiles::Paths& patterns) {
  std::set<std::filesystem::path> excluded;
  for (const std::string& pattern : unwanted) {
    for (const std::string& file : ddp::detail::files_matching(pattern))
      excluded.insert(std::filesystem::weakly_canonical(file));
  }
  TokenFiles::Paths kept;
  for (const std::string& pattern : patterns) {
    for (const std::string& file : ddp::detail::files_matching(pattern)) {
      if (!excluded.contains(std::filesystem::weakly_canonical(file))) kept.push_back(file);
    }
  }
  return kept.empty() ? patterns : kept;
}

/// Reads the first tokens, which checks their range, so that files from another tokenizer stop a
/// run before it starts.
void check_first_tokens(const ddp::TokenDataset& data) {
  std::vector<Token> tokens(
      static_cast<std::size_t>(std::min<std::int64_t>(data.tokens(), 1 << 22)));
  data.read(0, tokens);
}

}  // namespace

TokenFiles::TokenFiles(const Paths& training, const Paths& held_out,
                       const ddp::TokenDatasetOptions& options)
    : vocabulary_{options.vocabulary},
      training_{without(held_out, training), options},
      held_out_{held_out.empty() ? training_ : ddp::TokenDataset{held_out, options}},
      training_samples_{held_out.empty() ? training_.samples() * 9 / 10 : training_.samples()},
      first_held_out_{held_out.empty() ? training_samples_ : 0} {
  check_first_tokens(training_);
  if (!held_out.empty()) check_first_tokens(held_out_);
  if (training_samples_ > 0) return;
  const std::int64_t context = options.length;
  throw std::runtime_error{"cannot train on " + quoted_on_one_line(training.front()) + ": it has " +
                           std::to_string(training_.tokens()) + " tokens, and a context of " +
                           std::to_string(context) + " needs at least " +
                           std::to_string(2 * context + 1)};
}

std::string TokenFiles::describe() const { return std::to_string(training_.tokens()) + " tokens"; }

Batch TokenFiles::held_out_window(std::int64_t number) const {
  return held_out_.batch(std::array{first_held_out_ + number});
}

std::string TokenFiles::decode(std::span<const Token> tokens) const {
  std::string text;
  for (const Token token : tokens) text += (text.empty() ? "" : " ") + std::to_string(token);
  return text;
}

}  // namespace common
