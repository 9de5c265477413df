/// Patterns for the names of tensors. A `*` stands for any text, dots included.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ddp::detail {

/// The text that each `*` stands for.
using Wildcards = std::vector<std::string_view>;

/// Matches the whole of `name`. Where there is a choice, an earlier `*` takes as little as it can.
inline std::optional<Wildcards> match_pattern(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos)
    return pattern == name ? std::optional{Wildcards{}} : std::nullopt;
  if (!name.starts_with(pattern.substr(0, star))) return std::nullopt;
  name.remove_prefix(star);

  Wildcards wildcards;
  while (star != std::string_view::npos) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    const std::string_view literal = pattern.substr(0, star);
    const bool is_last = star == std::string_view::npos;
    if (is_last && !name.ends_with(literal)) return std::nullopt;
    const std::size_t start = is_last ? name.size() - literal.size() : name.find(literal);
    if (start == std::string_view::npos) return std::nullopt;
    wildcards.push_back(name.substr(0, start));
    name.remove_prefix(start + literal.size());
  }
  return wildcards;
}

/// Puts the wildcards in place of the stars of `pattern`, which must have as many.
inline std::string fill_pattern(std::string_view pattern, const Wildcards& wildcards) {
  std::string name;
  auto next = wildcards.begin();
  for (const char& character : pattern)
    name += character == '*' ? *next++ : std::string_view{&character, 1};
  return name;
}

}  // namespace ddp::detail
