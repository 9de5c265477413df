#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

static_assert(std::endian::native == std::endian::little, "ddp: its files are little-endian");

/// Where the tokens of a file are.
struct TokenLayout {
  std::int64_t offset = 0;
  std::int64_t token_bytes = 2;
  std::int64_t tokens = 0;
};

/// llm.c's header is 256 words: a date that names the format, a version, and the number of tokens.
inline TokenLayout parse_llm_c_header(std::span<const std::byte> file) {
  constexpr std::int64_t header_bytes = 1024;
  const auto word = [&](std::size_t index) { return read_as<std::uint32_t>(file, index); };
  const bool is_gpt2 = word(0) == 2024'05'20 && word(1) == 1;
  const bool is_llama3 = word(0) == 2024'08'01 && word(1) == 7;
  if (!is_gpt2 && !is_llama3) {
    throw_error("it has llm.c's format ", word(0), ", version ", word(1),
                ", but token files have 20240520, version 1, or 20240801, version 7");
  }
  const TokenLayout layout{header_bytes, is_gpt2 ? 2 : 4, word(2)};
  if (const std::int64_t needed = header_bytes + layout.tokens * layout.token_bytes;
      needed != std::ssize(file)) {
    throw_error("its header promises ", layout.tokens, " tokens, which make ", needed,
                " bytes, but it has ", file.size());
  }
  return layout;
}

/// Tells llm.c's files from nanoGPT's, which are bare 16-bit tokens. It reads only the first bytes.
inline TokenLayout parse_token_file(std::span<const std::byte> file) {
  const auto word = [&](std::size_t index) { return read_as<std::uint32_t>(file, index); };
  if (file.size() >= 12) {
    if (word(0) / 1'00'00 == 2024 && word(1) < 100) return parse_llm_c_header(file);
    if (std::memcmp(file.data(), "\x93NUMPY", 6) == 0) {
      throw_error(
          "it is in NumPy's .npy format; write the tokens with array.astype('uint16').tofile(...)");
    }
  }
  if (file.size() % 2 != 0)
    throw_error("it has ", file.size(), " bytes, which are not whole 16-bit tokens");
  return {.tokens = std::ssize(file) / 2};
}

/// One file of tokens, mapped into memory.
class TokenFile {
 public:
  explicit TokenFile(const std::string& path) : path_{path} {
    const File file = File::for_reading(path);
    if (file.size() == 0) throw_error("cannot read ", Quoted{path}, ": it is empty");
    bytes_ = file.map();
    layout_ = reading(path, [&] {
      return parse_token_file({bytes_.get(), static_cast<std::size_t>(file.size())});
    });
  }

  [[nodiscard]] std::int64_t size() const { return layout_.tokens; }

  /// Requires that the file has these tokens. Throws if one is not below `vocabulary`.
  void read(std::int64_t first, std::span<std::int32_t> tokens, std::int64_t vocabulary) const {
    layout_.token_bytes == 2 ? read_from<std::uint16_t>(first, tokens, vocabulary)
                             : read_from<std::uint32_t>(first, tokens, vocabulary);
  }

 private:
  template <class Stored>
  void read_from(std::int64_t first, std::span<std::int32_t> tokens,
                 std::int64_t vocabulary) const {
    const auto* stored = reinterpret_cast<const Stored*>(bytes_.get() + layout_.offset);
    for (std::int64_t index = first; std::int32_t& token : tokens) {
      if (stored[index] >= vocabulary) {
        throw_error("token ", index, " of ", Quoted{path_}, " is ", stored[index],
                    ", but the vocabulary has only ", vocabulary);
      }
      token = static_cast<std::int32_t>(stored[index++]);
    }
  }

  std::string path_;
  std::shared_ptr<const std::byte> bytes_;
  TokenLayout layout_;
};

}  // namespace ddp::detail
