#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace cuda_model::ptx {

/// Removes the first word from `text`, and returns it. Empty if there is none.
inline std::string_view take_word(std::string_view& text, std::string_view separators = " \t") {
  text.remove_prefix(std::min(text.find_first_not_of(separators), text.size()));
  const std::string_view word = text.substr(0, text.find_first_of(separators));
  text.remove_prefix(word.size());
  return word;
}

inline std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (std::string_view word; !(word = take_word(text, separators)).empty();) words.push_back(word);
  return words;
}

inline bool is_among(std::string_view word, std::string_view list) {
  return std::ranges::count(split(list, " "), word) > 0;
}

}  // namespace cuda_model::ptx
