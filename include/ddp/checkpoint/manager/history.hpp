#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The checkpoints of one run: a directory for each, named after its step.
class History {
 public:
  explicit History(std::string directory) : directory_{std::move(directory)} {}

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
      if (step >= 0 && name == name_for(step) &&
          (managed_.contains(step) || kind_of(path_of(step)) != PathKind::file))
        found.push_back(step);
    }
    std::sort(found.rbegin(), found.rend());
    return found;
  }

  /// It then does not count as one of those that are kept.
  void mark_damaged(std::int64_t step) { damaged_.insert(step); }
  void mark_rewritten(std::int64_t step) { damaged_.erase(step); }

  /// Whether its save never got as far as the commit.
  [[nodiscard]] bool is_torn(std::int64_t step) const {
    return kind_of(path_of(step)) == PathKind::directory && !Folder{path_of(step)}.has_files();
  }

  /// Before a save that does not continue the checkpoint of its step, if there is one. That is from
  /// a branch of the run that was left by going back.
  void make_way_for(std::int64_t step) {
    if (kind_of(path_of(step)) == PathKind::directory && !damaged_.contains(step) &&
        path_exists(Folder{path_of(step)}.locate(Manifest::file_name)))
      set_aside(step);
  }

  /// After a save of step `saved`, keeps `keep` checkpoints up to it. A failure is only a warning.
  /// `require_right` is called before each change.
  void tidy(std::int64_t saved, std::int64_t keep, FunctionRef<void()> require_right) {
    try {
      std::vector<std::int64_t> abandoned;
      std::int64_t kept = 1;
      for (const std::int64_t step : steps()) {
        const bool is_sound = !damaged_.contains(step);
        if (step > saved && is_sound && is_managed(step)) abandoned.push_back(step);
        if (step >= saved) continue;
        if (kept < keep && is_sound && managed_.contains(step)) {
          ++kept;
        } else if (is_torn(step) || (kept == keep && is_managed(step))) {
          require_right();
          managed_.erase(step);
          Folder{path_of(step)}.remove();
        } else if (is_sound && is_managed(step)) {
          managed_.insert(step);
          ++kept;
        }
      }
      // The newest goes last, so that a kill leaves one branch of the run or the other.
      for (; !abandoned.empty(); abandoned.pop_back()) {
        require_right();
        set_aside(abandoned.back());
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

  /// The run has gone back, and saved. What it had saved at later steps must not be resumed from.
  void set_aside(std::int64_t step) {
    managed_.erase(step);
    std::string aside = path_of(step) + "-abandoned";
    for (int count = 2; path_exists(aside); ++count)
      aside = concat(path_of(step), "-abandoned-", count);
    rename_path(path_of(step), aside);
    sync_directory(directory_);
    warn(concat("the run has gone back before step ", step, ", whose checkpoint is now ",
                Quoted{aside}));
  }

  [[nodiscard]] bool is_managed(std::int64_t step) const {
    if (kind_of(path_of(step)) != PathKind::directory) return false;
    try {
      return Manifest::parse(Manifest::read_json(Folder{path_of(step)}.locate(Manifest::file_name)))
          .is_managed;
    } catch (const Error&) {
      return false;
    }
  }

  std::string directory_;
  std::set<std::int64_t> damaged_;
  /// Those that an earlier `tidy` has kept. It reads a manifest again only before it deletes.
  std::set<std::int64_t> managed_;
};

}  // namespace ddp::detail
