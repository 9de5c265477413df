#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// A dotted name such as `blocks.0.w`, kept as a chain of parts on the stack. Every step walks the
/// model, and only an error needs a name spelled out.
struct Name {
  const Name* parent = nullptr;
  std::string_view text{};
  std::int64_t index = -1;  // Stands in for `text` in a range.
};

inline void append(std::string& text, const Name& name) {  // NOLINT(misc-no-recursion)
  const std::size_t start = text.size();
  if (name.parent != nullptr) append(text, *name.parent);
  const std::string part = name.index >= 0 ? concat(name.index) : std::string{name.text};
  if (text.size() > start && !part.empty()) text += '.';
  text += part;
}

}  // namespace ddp::detail
