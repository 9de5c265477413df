/// The kinds of flag that the examples and tools add to CLI11's parser. Each variable holds its
/// default until `parse`. CLI11 is slow to compile, so only the files that declare flags include
/// it.
#pragma once

#include <CLI/CLI.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "examples/common/program.hpp"

namespace common {

enum class Unit : std::uint8_t { none, seconds, bytes };

/// The unit of a flag's bare number, such as milliseconds. A number with a suffix is converted to
/// this unit.
struct Scale {
  Unit unit = Unit::none;
  double size = 1;
};

/// Adds a flag that takes a whole number in any notation, such as `1e3` or `1k`. Unlike CLI11's
/// parser, it reads `010` as ten.
CLI::Option* add_integer(CLI::App& app, const std::string& name, std::int64_t& value,
                         std::int64_t lowest, std::int64_t highest, const std::string& meaning);

/// Adds a flag that takes a real number in a range. Unlike CLI11's range check, it rejects NaN.
CLI::Option* add_real(CLI::App& app, const std::string& name, double& value, double lowest,
                      double highest, const std::string& meaning, Scale scale = {});
CLI::Option* add_real(CLI::App& app, const std::string& name, std::optional<double>& value,
                      double lowest, double highest, const std::string& meaning, Scale scale = {});

/// Adds a flag that takes one of `words`, ignoring case, and stores the index of that word.
CLI::Option* add_choice(CLI::App& app, const std::string& name, std::size_t& index,
                        std::span<const std::string_view> words, const std::string& meaning);

/// Adds a flag that takes a path, and stores what `locate` returns for it. `kind` is the
/// placeholder in the help, such as `FILE`.
CLI::Option* add_path(CLI::App& app, const std::string& name, const std::string& kind,
                      std::string& path, const std::string& meaning);

/// Adds a flag that takes any number of paths. The flag may be repeated.
CLI::Option* add_paths(CLI::App& app, const std::string& name, std::vector<std::string>& paths,
                       const std::string& meaning);

/// Throws a one-line `UsageError` for bad arguments. For `--help`, it prints the help and returns
/// false.
[[nodiscard]] bool parse(CLI::App& app, Arguments arguments);

}  // namespace common
