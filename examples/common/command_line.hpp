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

/// What a flag's bare number counts, such as milliseconds. One with a suffix is converted to that.
struct Scale {
  Unit unit = Unit::none;
  double size = 1;
};

/// Takes any spelling of a whole number, such as `1e3` or `1k`. Unlike CLI11's own, it reads `010`
/// as ten.
CLI::Option* add_integer(CLI::App& app, const std::string& name, std::int64_t& value,
                         std::int64_t lowest, std::int64_t highest, const std::string& meaning);

/// Unlike CLI11's own range, it refuses NaN.
CLI::Option* add_real(CLI::App& app, const std::string& name, double& value, double lowest,
                      double highest, const std::string& meaning, Scale scale = {});
CLI::Option* add_real(CLI::App& app, const std::string& name, std::optional<double>& value,
                      double lowest, double highest, const std::string& meaning, Scale scale = {});

/// Takes one of `words`, in any letter case, and stores its place among them.
CLI::Option* add_choice(CLI::App& app, const std::string& name, std::size_t& index,
                        std::span<const std::string_view> words, const std::string& meaning);

/// Stores the path as `locate` gives it. `kind` is the placeholder in the help, such as `FILE`.
CLI::Option* add_path(CLI::App& app, const std::string& name, const std::string& kind,
                      std::string& path, const std::string& meaning);

/// The same for any number of paths, after one flag or after several.
CLI::Option* add_paths(CLI::App& app, const std::string& name, std::vector<std::string>& paths,
                       const std::string& meaning);

/// Throws a `UsageError` of one line. For `--help` it prints the help, and returns false.
[[nodiscard]] bool parse(CLI::App& app, Arguments arguments);

}  // namespace common
