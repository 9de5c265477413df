// Keeps the manual true: its code is quoted from the examples, which are built and run.
#include <algorithm>
#include <cctype>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

#include <doctest/doctest.h>

namespace {

namespace fs = std::filesystem;

/// Without indentation, so that a page can quote from the middle of a function.
std::string read_flush_left(const fs::path& file) {
  std::ifstream stream{file};
  std::string text;
  for (std::string line; std::getline(stream, line);) {
    text += line.substr(std::min(line.find_first_not_of(' '), line.size())) + '\n';
  }
  return text;
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator{folder}) {
    if (entry.is_regular_file()) files.push_back(entry.path());
  }
  return files;
}

std::vector<fs::path> pages() {
  std::vector<fs::path> all = files_in("docs");
  all.emplace_back("README.md");
  return all;
}

/// What stands between each `open` and the `close` after it.
std::vector<std::string> between(const std::string& text, const std::string& open,
                                 const std::string& close) {
  std::vector<std::string> found;
  for (std::size_t at = text.find(open); at != std::string::npos; at = text.find(open, at)) {
    at += open.size();
    found.push_back(text.substr(at, text.find(close, at) - at));
  }
  return found;
}

/// Returns the anchor that GitHub gives a heading with this text.
std::string anchor_of(const std::string& heading) {
  std::string anchor;
  for (const char character : heading) {
    const int code = static_cast<unsigned char>(character);
    if (character == ' ') {
      anchor += '-';
    } else if (std::isalnum(code) != 0 || character == '-' || character == '_') {
      anchor += static_cast<char>(std::tolower(code));
    }
  }
  return anchor;
}

/// Returns the anchors of a page's headings. A comment in a block of code is not a heading.
std::set<std::string> anchors_in(const fs::path& page) {
  std::ifstream stream{page};
  std::set<std::string> anchors;
  bool is_code = false;
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with("```")) is_code = !is_code;
    if (!is_code && line.starts_with('#'))
      anchors.insert(anchor_of(line.substr(line.find(' ') + 1)));
  }
  return anchors;
}

TEST_CASE("each block of C++ stands, line for line, in an example") {
  std::string examples;
  for (const fs::path& file : files_in("examples")) examples += "\n" + read_flush_left(file);
  int blocks = 0;
  for (const fs::path& page : pages()) {
    for (const std::string& block : between(read_flush_left(page), "```cpp", "```")) {
      ++blocks;
      CHECK_MESSAGE(examples.find(block) != std::string::npos, page, " has:", block);
    }
  }
  CHECK(blocks > 0);
}

TEST_CASE("each link to a page leads to one, and the README lists every page") {
  const std::string readme = read_flush_left("README.md");
  for (const fs::path& page : pages()) {
    CHECK_MESSAGE((page == "README.md" || readme.find(page.string()) != std::string::npos), page);
    for (const std::string& link : between(read_flush_left(page), "](", ")")) {
      const fs::path target = link.substr(0, link.find('#'));
      if (target.extension() != ".md") continue;
      CHECK_MESSAGE(fs::exists(page.parent_path() / target), page, " links to ", link);
    }
  }
}

TEST_CASE("each link to a section leads to a heading") {
  std::vector<fs::path> sources = pages();
  sources.emplace_back("CHANGELOG.md");
  for (const fs::path& page : sources) {
    for (const std::string& link : between(read_flush_left(page), "](", ")")) {
      const std::size_t hash = link.find('#');
      if (hash == std::string::npos || link.starts_with("http")) continue;
      const fs::path target = hash == 0 ? page : page.parent_path() / link.substr(0, hash);
      if (target.extension() != ".md") continue;
      const bool has_heading = anchors_in(target).contains(link.substr(hash + 1));
      CHECK_MESSAGE(has_heading, page, " links to ", link);
    }
  }
}

}  // namespace
