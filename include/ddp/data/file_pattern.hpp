#pragma once

#include <fnmatch.h>
#include <string.h>  // NOLINT(modernize-deprecated-headers): <cstring> need not declare strverscmp.

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Returns the pattern itself if that file exists, or else the files that match its last part as in
/// a shell. Numbers in their names order them, so `shard_9` comes before `shard_10`.
inline std::vector<std::string> files_matching(const std::string& pattern) {
  require_path(pattern);
  const std::size_t name_start = pattern.rfind('/') + 1;
  const std::string wanted = pattern.substr(name_start);
  if (wanted.find_first_of("*?[") == std::string::npos || path_exists(pattern)) return {pattern};

  std::vector<std::string> files;
  for (const std::string& name : list_directory(parent_of(pattern))) {
    if (::fnmatch(wanted.c_str(), name.c_str(), FNM_PERIOD) == 0)
      files.push_back(pattern.substr(0, name_start) + name);
  }
  if (files.empty()) throw_error("no file matches ", Quoted{pattern});
  std::sort(files.begin(), files.end(), [](const std::string& a, const std::string& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return files;
}

}  // namespace ddp::detail
