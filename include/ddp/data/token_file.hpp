#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The header of NumPy's `.npy` format: a magic string, a version, a length, and a Python dict.
struct NpyHeader {
  /// The element type as NumPy spells it, such as `<u2`.
  std::string descr;
  bool is_fortran_order = false;
  std::vector<std::int64_t> shape{};
  /// The header's own length, which is where the elements start.
  std::int64_t bytes = 0;
};

inline constexpr std::string_view npy_magic = "\x93NUMPY";

/// Returns what follows `key` in a dict that has no spaces, and only single quotes.
inline std::string_view npy_value(std::string_view dict, std::string_view key) {
  const std::string start = concat("'", key, "':");
  const std::size_t place = dict.find(start);
  if (place == std::string_view::npos) throw_error("its .npy header has no '", key, "'");
  return dict.substr(place + start.size());
}

inline std::vector<std::int64_t> parse_npy_shape(std::string_view text) {
  std::vector<std::int64_t> shape;
  bool is_sound = text.starts_with('(');
  for (text.remove_prefix(is_sound ? 1 : 0); is_sound && !text.starts_with(')');) {
    const char* start = text.data();
    const auto [stop, error] = std::from_chars(start, start + text.size(), shape.emplace_back());
    is_sound = error == std::errc{} && shape.back() >= 0;
    text.remove_prefix(static_cast<std::size_t>(stop - start));
    if (text.starts_with(',')) text.remove_prefix(1);
  }
  if (!is_sound) throw_error("its .npy header has no valid shape");
  return shape;
}

/// `file` must start with the magic string, and have at least 12 bytes.
inline NpyHeader parse_npy_header(std::span<const std::byte> file) {
  constexpr std::size_t longest = 1U << 16U;
  const auto version = std::to_integer<int>(file[npy_magic.size()]);
  if (version < 1 || version > 3) throw_error("it has version ", version, " of the .npy format");
  const std::size_t start = version == 1 ? 10 : 12;
  const std::size_t length =
      version == 1 ? read_as<std::uint16_t>(file, 4) : read_as<std::uint32_t>(file, 2);
  if (length > std::min(longest, file.size() - start))
    throw_error("its .npy header is cut short, or is over the limit of ", longest, " bytes");

  std::string dict{reinterpret_cast<const char*>(file.data() + start), length};
  std::erase(dict, ' ');
  std::replace(dict.begin(), dict.end(), '"', '\'');
  const std::string_view descr = npy_value(dict, "descr");
  if (!descr.starts_with('\'')) throw_error("it holds records, and not plain numbers");
  return {.descr = std::string{descr.substr(1, descr.find('\'', 1) - 1)},
          .is_fortran_order = npy_value(dict, "fortran_order").starts_with("True"),
          .shape = parse_npy_shape(npy_value(dict, "shape")),
          .bytes = static_cast<std::int64_t>(start + length)};
}

static_assert(std::endian::native == std::endian::little, "ddp: its files are little-endian");

/// Describes where a file's tokens are, and how they are stored.
struct TokenLayout {
  std::int64_t offset = 0;
  std::int64_t token_bytes = 2;
  std::int64_t tokens = 0;
  bool is_signed = false;
  bool is_big_endian = false;
};

/// The tokens are the array's elements, row after row.
inline TokenLayout parse_npy_tokens(std::span<const std::byte> file) {
  const NpyHeader header = parse_npy_header(file);
  const std::string& type = header.descr;
  const auto has = [&](std::size_t place, std::string_view choices) {
    return choices.find(type[place]) != std::string_view::npos;
  };
  if (type.size() != 3 || !has(0, "<>|=") || !has(1, "iu") || !has(2, "1248"))
    throw_error("it holds NumPy's type ", Quoted{type}, ", but tokens are integers");
  const auto is_long = [](std::int64_t extent) { return extent > 1; };
  if (header.is_fortran_order &&
      std::count_if(header.shape.begin(), header.shape.end(), is_long) > 1)
    throw_error("it is in Fortran order; save numpy.ascontiguousarray(tokens) instead");

  const std::int64_t token_bytes = type[2] - '0';
  std::int64_t bytes = token_bytes;
  bool overflows = false;
  for (const std::int64_t extent : header.shape)
    overflows |= __builtin_mul_overflow(bytes, extent, &bytes);
  if (const std::int64_t found = std::ssize(file) - header.bytes; overflows || bytes != found)
    throw_error("the shape in its header does not fit the ", found, " bytes that follow");
  return {header.bytes, token_bytes, bytes / token_bytes, type[1] == 'i', type[0] == '>'};
}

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

/// Detects a text, whose pairs of letters would be valid tokens in a large vocabulary. Real tokens
/// soon have a control character, since the high byte of every number below 2304 is one.
inline bool starts_as_text(std::span<const std::byte> file) {
  const auto is_control = [](std::byte byte) {
    const auto code = std::to_integer<int>(byte);
    return code < ' ' && code != '\t' && code != '\n' && code != '\r';
  };
  const auto start = file.first(std::min<std::size_t>(file.size(), 4096));
  return start.size() >= 256 && std::none_of(start.begin(), start.end(), is_control);
}

/// Detects 32-bit tokens. If they were read as 16-bit tokens, every second one would be below 4.
inline bool starts_as_32_bit_tokens(std::span<const std::byte> file) {
  const std::size_t words = std::min<std::size_t>(file.size() / 4, 4096);
  std::uint32_t all = 0;
  for (std::size_t i = 0; i < words; ++i) all |= read_as<std::uint32_t>(file, i);
  return words >= 32 && file.size() % 4 == 0 && all < 1U << 18U && (all & 0xffffU) >= 4;
}

/// What is known of the tokens in a file without a header.
struct BareTokens {
  /// It is 0 if the program has not given the width.
  std::int64_t token_bytes = 0;
  bool may_need_32_bits = false;
};

/// Assumes nanoGPT's 16-bit tokens, unless the width is given or they seem to be wider.
inline TokenLayout parse_bare_tokens(std::span<const std::byte> file, BareTokens known) {
  if (starts_as_text(file)) throw_error("it is a text, and has to be turned into tokens first");
  if (known.token_bytes == 0 && (known.may_need_32_bits || starts_as_32_bit_tokens(file))) {
    throw_error("it has no header, and ",
                known.may_need_32_bits ? "the vocabulary is too large for 16 bits"
                                       : "looks like 32-bit tokens",
                "; give their width as 'token_bytes'");
  }
  const std::int64_t width = known.token_bytes > 0 ? known.token_bytes : 2;
  if (std::ssize(file) % width != 0)
    throw_error("it has ", file.size(), " bytes, which are not whole ", 8 * width, "-bit tokens");
  return {.token_bytes = width, .tokens = std::ssize(file) / width};
}

/// Tells the formats apart by their first bytes.
inline TokenLayout parse_token_file(std::span<const std::byte> file, BareTokens bare = {}) {
  const auto word = [&](std::size_t index) { return read_as<std::uint32_t>(file, index); };
  if (file.size() >= 12) {
    if (word(0) / 1'00'00 == 2024 && word(1) < 100) return parse_llm_c_header(file);
    if (std::memcmp(file.data(), npy_magic.data(), npy_magic.size()) == 0)
      return parse_npy_tokens(file);
    if (std::memcmp(file.data(), "PK\3\4", 4) == 0 && word(1) % 0x1'0000 < 64)
      throw_error("it is a zip archive, such as .npz or .pt; save the tokens with numpy.save");
  }
  return parse_bare_tokens(file, bare);
}

/// One file of tokens, mapped into memory.
class TokenFile {
 public:
  explicit TokenFile(const std::string& path, BareTokens bare = {}) : path_{path} {
    const File file = File::for_reading(path);
    if (file.size() == 0) throw_error("cannot read ", Quoted{path}, ": it is empty");
    bytes_ = file.map();
    layout_ = reading(path, [&] {
      return parse_token_file({bytes_.get(), static_cast<std::size_t>(file.size())}, bare);
    });
  }

  [[nodiscard]] std::int64_t size() const { return layout_.tokens; }

  /// Requires that the file has these tokens. Throws if one is negative, or not below `vocabulary`.
  void read(std::int64_t first, std::span<std::int32_t> tokens, std::int64_t vocabulary) const {
    const auto read_width = [&]<class Unsigned>(Unsigned /*type*/) {
      layout_.is_signed ? read_from<std::make_signed_t<Unsigned>>(first, tokens, vocabulary)
                        : read_from<Unsigned>(first, tokens, vocabulary);
    };
    if (layout_.token_bytes == 1) return read_width(std::uint8_t{});
    if (layout_.token_bytes == 2) return read_width(std::uint16_t{});
    layout_.token_bytes == 4 ? read_width(std::uint32_t{}) : read_width(std::uint64_t{});
  }

 private:
  template <class Stored>
  void read_from(std::int64_t first, std::span<std::int32_t> tokens,
                 std::int64_t vocabulary) const {
    const std::byte* start = bytes_.get() + layout_.offset;
    for (std::int64_t index = first; std::int32_t& token : tokens) {
      std::array<std::byte, sizeof(Stored)> bytes{};
      std::memcpy(bytes.data(), start + index * std::ssize(bytes), bytes.size());
      if (layout_.is_big_endian) std::reverse(bytes.begin(), bytes.end());
      const auto stored = +std::bit_cast<Stored>(bytes);
      if (std::cmp_less(stored, 0) || std::cmp_greater_equal(stored, vocabulary)) {
        throw_error("token ", index, " of ", Quoted{path_}, " is ", stored,
                    ", but the vocabulary has only ", vocabulary, ", numbered from 0");
      }
      token = static_cast<std::int32_t>(stored);
      ++index;
    }
  }

  std::string path_;
  std::shared_ptr<const std::byte> bytes_;
  TokenLayout layout_;
};

}  // namespace ddp::detail
