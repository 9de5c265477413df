/// The header of NumPy's `.npy` format: a magic string, a version, a length, and a Python dict.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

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

/// `file` starts with the magic string, and has at least 12 bytes.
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

}  // namespace ddp::detail
