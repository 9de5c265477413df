#include "examples/common/corpus.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "examples/common/batch.hpp"
#include "examples/common/printable.hpp"
#include "examples/common/program.hpp"

namespace common {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& file, const std::string& reason) {
  throw std::runtime_error{"cannot train on " + quoted_on_one_line(file.string()) + ": " + reason};
}

struct Close {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

/// Reads until the end of the file without asking for its size, so that a pipe works too.
std::vector<unsigned char> read_bytes(const std::filesystem::path& file) {
  const std::string too_long =
      "it is over the limit of " + std::to_string(Corpus::max_bytes) + " bytes";
  std::error_code no_size;
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(file, no_size));
  if (!no_size && size > Corpus::max_bytes) refuse(file, too_long);

  const std::unique_ptr<std::FILE, Close> stream{std::fopen(file.c_str(), "rb")};
  if (!stream) refuse(file, std::generic_category().message(errno));
  std::vector<unsigned char> bytes;
  bytes.reserve(no_size ? 0 : static_cast<std::size_t>(size));
  std::array<unsigned char, 1U << 16U> chunk{};
  while (std::feof(stream.get()) == 0) {
    const std::size_t count = std::fread(chunk.data(), 1, chunk.size(), stream.get());
    if (std::ferror(stream.get()) != 0) refuse(file, std::generic_category().message(errno));
    if (bytes.size() + count > Corpus::max_bytes) refuse(file, too_long);
    bytes.insert(bytes.end(), chunk.data(), chunk.data() + count);
  }
  return bytes;
}

std::int64_t training_part(std::int64_t size) { return size * 9 / 10; }

/// Training needs at least one context and its target. The held-out part needs at least one input
/// token and its target.
std::int64_t shortest_text(std::int64_t context) {
  std::int64_t size = context;
  while (training_part(size) <= context || size - training_part(size) < 2) ++size;
  return size;
}

}  // namespace

Corpus::Corpus(const std::filesystem::path& file, std::int64_t context)
    : context_{context},
      tokens_{read_bytes(file.empty() ? project_text() : file)},
      held_out_start_{training_part(size())} {
  if (tokens_.empty()) refuse(file, "it is empty");
  if (const std::int64_t needed = shortest_text(context); size() < needed) {
    refuse(file, "it has " + std::to_string(size()) + " bytes, and a context of " +
                     std::to_string(context) + " needs at least " + std::to_string(needed));
  }

  std::array<bool, 256> occurs{};
  for (const unsigned char byte : tokens_) occurs.at(byte) = true;
  std::array<unsigned char, 256> token_of{};
  for (std::size_t byte = 0; byte < occurs.size(); ++byte) {
    if (!occurs.at(byte)) continue;
    token_of.at(byte) = static_cast<unsigned char>(alphabet_.size());
    alphabet_ += static_cast<char>(byte);
  }
  for (unsigned char& byte : tokens_) byte = token_of.at(byte);
}

std::string Corpus::alphabet() const {
  std::string numbers;
  for (const char byte : alphabet_)
    numbers += std::to_string(static_cast<unsigned char>(byte)) + " ";
  return numbers;
}

std::string Corpus::describe() const {
  return std::to_string(size()) + " bytes of text (" + std::to_string(vocabulary()) + " distinct)";
}

Batch Corpus::training_batch(std::span<const std::int64_t> samples) const {
  Batch batch{.length = context_};
  for (const std::int64_t start : samples) append_sequence(start, batch);
  return batch;
}

std::int64_t Corpus::held_out_windows() const {
  const std::int64_t predictions = size() - held_out_start_ - 1;
  return (predictions + context_ - 1) / context_;
}

Batch Corpus::held_out_window(std::int64_t number) const {
  const std::int64_t start = held_out_start_ + number * context_;
  Batch batch{.length = std::min(context_, size() - 1 - start)};
  append_sequence(start, batch);
  return batch;
}

std::string Corpus::decode(std::span<const Token> tokens) const {
  std::string text;
  for (const Token token : tokens) text += alphabet_.at(static_cast<std::size_t>(token));
  return text;
}

void Corpus::append_sequence(std::int64_t start, Batch& batch) const {
  const auto first = tokens_.begin() + start;
  batch.inputs.insert(batch.inputs.end(), first, first + batch.length);
  batch.targets.insert(batch.targets.end(), first + 1, first + 1 + batch.length);
}

}  // namespace common
