#include "examples/common/token_files.hpp"

#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include "examples/common/batch.hpp"
#include "examples/common/printable.hpp"

namespace common {

TokenFiles::TokenFiles(const std::string& training, const std::string& held_out,
                       std::int64_t context, std::int64_t vocabulary)
    : vocabulary_{vocabulary},
      training_{training, {.length = context, .vocabulary = vocabulary}},
      held_out_{held_out.empty()
                    ? training_
                    : ddp::TokenDataset{held_out, {.length = context, .vocabulary = vocabulary}}},
      training_samples_{held_out.empty() ? training_.samples() * 9 / 10 : training_.samples()},
      first_held_out_{held_out.empty() ? training_samples_ : 0} {
  if (training_samples_ > 0) return;
  throw std::runtime_error{"cannot train on " + quoted_on_one_line(training) + ": it has " +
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
