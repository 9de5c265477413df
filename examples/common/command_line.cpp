#include "examples/common/command_line.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "examples/common/printable.hpp"

namespace common {
namespace {

std::string text_of(const auto&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class T>
std::optional<T> number_in(const std::string& text) {
  T number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc{} && stop == end ? std::optional{number} : std::nullopt;
}

/// `take` gets the value without surrounding spaces, and returns whether it is what is `needed`.
/// If a flag is given twice, the last counts.
CLI::Option* add_value(CLI::App& app, const std::string& name, const std::string& meaning,
                       const std::string& needed,
                       const std::function<bool(const std::string&)>& take) {
  const auto take_or_throw = [=](const std::string& text) {
    if (take(CLI::detail::trim_copy(text))) return;
    throw UsageError{text_of(name, " needs ", needed, ", not ", quoted_on_one_line(text))};
  };
  return app.add_option_function<std::string>(name, take_or_throw, meaning)->take_last();
}

/// A flag whose value was forgotten would otherwise take the next flag for a path.
std::string path_in(const std::string& name, const std::string& text) {
  std::string path = CLI::detail::trim_copy(text);
  if (!path.empty() && !path.starts_with("--")) return path;
  throw UsageError{text_of(name, " needs a path, not ", quoted_on_one_line(text))};
}

CLI::Option* add_real_to(CLI::App& app, const std::string& name, auto& value, double lowest,
                         double highest, const std::string& meaning) {
  const auto take = [=, &value](const std::string& text) {
    const double number = number_in<double>(text).value_or(std::nan(""));
    value = number;
    return number >= lowest && number <= highest;
  };
  return add_value(app, name, meaning, text_of("a number from ", lowest, " to ", highest), take)
      ->type_name("X");
}

}  // namespace

CLI::Option* add_integer(CLI::App& app, const std::string& name, std::int64_t& value,
                         std::int64_t lowest, std::int64_t highest, const std::string& meaning) {
  const auto take = [=, &value](const std::string& text) {
    std::optional<std::int64_t> number = number_in<std::int64_t>(text);
    const double real = number_in<double>(text).value_or(std::nan(""));
    if (!number && real == std::trunc(real) && std::abs(real) < 0x1p53) number = std::llround(real);
    value = number.value_or(0);
    return number && value >= lowest && value <= highest;
  };
  return add_value(app, name, meaning, text_of("a whole number from ", lowest, " to ", highest),
                   take)
      ->type_name("N")
      ->default_str(text_of(value));
}

CLI::Option* add_real(CLI::App& app, const std::string& name, double& value, double lowest,
                      double highest, const std::string& meaning) {
  return add_real_to(app, name, value, lowest, highest, meaning)->default_str(text_of(value));
}

CLI::Option* add_real(CLI::App& app, const std::string& name, std::optional<double>& value,
                      double lowest, double highest, const std::string& meaning) {
  return add_real_to(app, name, value, lowest, highest, meaning);
}

CLI::Option* add_choice(CLI::App& app, const std::string& name, std::size_t& index,
                        std::span<const std::string_view> words, const std::string& meaning) {
  const auto take = [=, &index](const std::string& text) {
    index = static_cast<std::size_t>(std::ranges::find(words, CLI::detail::to_lower(text)) -
                                     words.begin());
    return index < words.size();
  };
  std::string list;
  for (const std::string_view word : words) list += text_of(list.empty() ? "" : ", ", word);
  return add_value(app, name, text_of(meaning, ": ", list), "one of " + list, take)
      ->type_name("WORD")
      ->default_str(std::string{words[index]});
}

CLI::Option* add_path(CLI::App& app, const std::string& name, const std::string& kind,
                      std::string& path, const std::string& meaning) {
  const auto take = [=, &path](const std::string& text) { path = locate(path_in(name, text)); };
  return app.add_option_function<std::string>(name, take, meaning)->type_name(kind);
}

CLI::Option* add_paths(CLI::App& app, const std::string& name, std::vector<std::string>& paths,
                       const std::string& meaning) {
  const auto take = [=, &paths](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) paths.push_back(locate(path_in(name, text)));
  };
  return app.add_option_function<std::vector<std::string>>(name, take, meaning)->type_name("FILES");
}

bool parse(CLI::App& app, Arguments arguments) {
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
    return true;
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return false;
  } catch (const CLI::ParseError& error) {
    throw UsageError{on_one_line(error.what()) + "; see --help"};
  }
}

}  // namespace common
