#include "examples/common/program.hpp"

#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

namespace common {

std::filesystem::path locate(const std::string& path) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread changes the environment.
  const char* home = std::getenv("HOME");
  const char* origin = std::getenv("BUILD_WORKING_DIRECTORY");
  // NOLINTEND(concurrency-mt-unsafe)
  if (home != nullptr && (path == "~" || path.starts_with("~/"))) return home + path.substr(1);
  return std::filesystem::path{origin != nullptr ? origin : ""} / path;
}

std::filesystem::path project_text() {
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
  std::filesystem::path text = program.parent_path().parent_path() / "common/project_text.txt";
  if (!exists(text)) throw UsageError{"name something to train on with --data; see --help"};
  return text;
}

int run_program(int argc, char** argv, int (*program)(Arguments)) {
  const std::string name = std::filesystem::path{argc > 0 ? *argv : ""}.filename();
  try {
    return program(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const UsageError& error) {
    std::cerr << name << ": " << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << name << ": " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace common
