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

struct Suffix {
  std::string_view text;
  double factor;
};

/// Returns the suffixes of a unit, in lower case. `Unit::none` is for counts.
std::vector<Suffix> suffixes_of(Unit unit) {
  switch (unit) {
    case Unit::seconds:
      return {{"s", 1}, {"ms", 1e-3}, {"us", 1e-6}, {"m", 60}, {"min", 60}, {"h", 3600}};
    case Unit::bytes:
      return {{"kb", 1e3},  {"mb", 1e6},     {"gb", 1e9},     {"g", 1e9},
              {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}};
    case Unit::none:
      break;
  }
  return {{"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"g", 1e9}, {"t", 1e12}};
}

/// Parses a number such as `7B` or `80 GB`, in multiples of `scale`. Returns NaN if the text is not
/// such a number.
double quantity_in(const std::string& text, Scale scale) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc{}) return std::nan("");
  const std::string suffix = CLI::detail::to_lower(CLI::detail::trim_copy({stop, end}));
  if (suffix.empty()) return number;
  for (const Suffix& known : suffixes_of(scale.unit)) {
    if (suffix == known.text) return number * known.factor / scale.size;
  }
  return std::nan("");
}

/// Adds a flag with one value. `take` gets the value without surrounding spaces, and returns
/// whether it is valid. `needed` describes a valid value. If a flag is given twice, the last value
/// counts.
CLI::Option* add_value(CLI::App& app, const std::string& name, const std::string& meaning,
                       const std::string& needed,
                       const std::function<bool(const std::string&)>& take) {
  const auto take_or_throw = [=](const std::string& text) {
    if (take(CLI::detail::trim_copy(text))) return;
    throw UsageError{text_of(name, " needs ", needed, ", not ", quoted_on_one_line(text))};
  };
  return app.add_option_function<std::string>(name, take_or_throw, meaning)->take_last();
}

/// Rejects a path that looks like a flag. Otherwise a flag whose value was forgotten would take the
/// next flag as its path.
std::string path_in(const std::string& name, const std::string& text) {
  std::string path = CLI::detail::trim_copy(text);
  if (!path.empty() && !path.starts_with("--")) return path;
  throw UsageError{text_of(name, " needs a path, not ", quoted_on_one_line(text))};
}

CLI::Option* add_real_to(CLI::App& app, const std::string& name, auto& value, double lowest,
                         double highest, const std::string& meaning, Scale scale) {
  const auto take = [=, &value](const std::string& text) {
    const double number = quantity_in(text, scale);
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
    const double real = quantity_in(text, {});
    // A suffix may leave a rounding error, as in 1.1k.
    if (!number && std::abs(real - std::round(real)) <= 0x1p-51 * std::abs(real) &&
        std::abs(real) < 0x1p53)
      number = std::llround(real);
    value = number.value_or(0);
    return number && value >= lowest && value <= highest;
  };
  return add_value(app, name, meaning, text_of("a whole number from ", lowest, " to ", highest),
                   take)
      ->type_name("N")
      ->default_str(text_of(value));
}

CLI::Option* add_real(CLI::App& app, const std::string& name, double& value, double lowest,
                      double highest, const std::string& meaning, Scale scale) {
  return add_real_to(app, name, value, lowest, highest, meaning, scale)
      ->default_str(text_of(value));
}

CLI::Option* add_real(CLI::App& app, const std::string& name, std::optional<double>& value,
                      double lowest, double highest, const std::string& meaning, Scale scale) {
  return add_real_to(app, name, value, lowest, highest, meaning, scale);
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
