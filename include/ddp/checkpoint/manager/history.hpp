#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline void warn(std::string_view message) { std::cerr << concat("ddp: warning: ", message, "\n"); }

/// The checkpoints of one run: a directory for each, named after its step.
class History {
 public:
  explicit History(std::string directory) : directory_{std::move(directory)} {}

  [[nodiscard]] const std::string& directory() const { return directory_; }
  [[nodiscard]] std::string path_of(std::int64_t step) const {
    return path_in(directory_, name_for(step));
  }

  /// The newest first.
  [[nodiscard]] std::vector<std::int64_t> steps() const {
    std::vector<std::int64_t> found;
    for (const std::string& name : list_directory(directory_)) {
      std::int64_t step = 0;
      std::from_chars(name.data() + std::min(name.size(), prefix.size()), name.data() + name.size(),
                      step);
      if (step >= 0 && name == name_for(step)) found.push_back(step);
    }
    std::sort(found.rbegin(), found.rend());
    return found;
  }

  /// It then does not count as one of those that are kept.
  void mark_damaged(std::int64_t step) { damaged_.insert(step); }
  void mark_rewritten(std::int64_t step) { damaged_.erase(step); }

  /// Of the checkpoints up to `newest` that a manager wrote, removes all but the last `keep`, and
  /// what is left of saves that were cut short. A failure is only a warning.
  void prune(std::int64_t newest, std::int64_t keep) const {
    try {
      std::int64_t kept = 1;
      for (const std::int64_t step : steps()) {
        const Folder folder{path_of(step)};
        if (step >= newest || kind_of(folder.path()) != PathKind::directory) continue;
        const bool is_torn = !folder.has_files();
        if (!is_torn && !is_managed(folder)) continue;
        if (is_torn || kept == keep) {
          folder.remove();
        } else if (!damaged_.contains(step)) {
          ++kept;
        }
      }
    } catch (const std::exception& error) {
      warn(error.what());
    }
  }

 private:
  static constexpr std::string_view prefix = "step-";

  static std::string name_for(std::int64_t step) {
    constexpr std::size_t width = 9;
    const std::string digits = concat(step);
    return concat(prefix, std::string(width - std::min(width, digits.size()), '0'), digits);
  }

  static bool is_managed(const Folder& folder) {
    try {
      return Manifest::parse(Manifest::read_json(folder.locate(Manifest::file_name))).is_managed;
    } catch (const Error&) {
      return false;
    }
  }

  std::string directory_;
  std::set<std::int64_t> damaged_;
};

}  // namespace ddp::detail
