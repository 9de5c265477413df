#pragma once

#include <algorithm>
#include <cstddef>

#include "ddp/detail/quoted.hpp"
#include "ddp/detail/utf8.hpp"

namespace ddp::detail {

DDP_DECL std::string printable(std::string_view rest) {
  std::string text;
  while (!rest.empty()) {
    const std::string_view character = rest.substr(0, std::max<std::size_t>(1, utf8_length(rest)));
    const bool is_printable = (character >= " " && character < "\x7f") ||
                              (character.size() > 1 && character >= "\xc2\xa0");
    if (is_printable) {
      text += character;
    } else {
      for (const char byte : character) append_hex(text += "\\x", static_cast<unsigned char>(byte));
    }
    rest.remove_prefix(character.size());
  }
  return text;
}

DDP_DECL void append(std::string& text, Quoted quoted) {
  constexpr std::size_t longest = 1024;
  text += '\'';
  text += printable(quoted.text.substr(0, longest));
  text += quoted.text.size() > longest ? "...'" : "'";
}

}  // namespace ddp::detail
