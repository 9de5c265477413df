/// This header has the helpers that the examples and tools use in `main`.
#pragma once

#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>

namespace common {

/// Reports an invalid command line.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The command-line arguments, without the program's name.
using Arguments = std::span<const std::string>;

/// Resolves a path that the user typed. This is needed because `bazel run` changes the working
/// directory, and a shell does not expand the `~` in `--flag=~/file`.
std::filesystem::path locate(const std::string& path);

/// Returns the path of a text made of the project's docs and headers. Bazel puts it beside the
/// program's folder.
std::filesystem::path project_text();

/// Runs `program`, and turns an exception into a one-line message and an exit status.
int run_program(int argc, char** argv, int (*program)(Arguments));

}  // namespace common
