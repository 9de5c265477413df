/// What every example and tool needs around its `main`.
#pragma once

#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>

namespace common {

/// A command line that makes no sense.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The words after the program's name.
using Arguments = std::span<const std::string>;

/// Returns where to open a path that the user typed. `bazel run` starts a program in another folder
/// than the user's, and a shell does not expand the `~` in `--flag=~/file`.
std::filesystem::path locate(const std::string& path);

/// The project's docs and headers as one text, which Bazel puts beside the program's folder.
std::filesystem::path project_text();

/// A `main` that turns an exception into one line and an exit status.
int run_program(int argc, char** argv, int (*program)(Arguments));

}  // namespace common
