#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/checkpoint/format/directory.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Keeps a second job out of a directory of checkpoints. The system releases the lock when its
/// holder ends, however that ends.
class DirectoryLock {
 public:
  DirectoryLock(const std::string& directory, std::uint64_t job_id)
      : path_{path_in(directory, ".ddp-lock")}, job_{concat(job_id, "\n")} {}

  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;

  ~DirectoryLock() {
    if (file_ && is_in_place(*file_)) ::unlink(path_.c_str());
  }

  /// Takes the lock, or throws if another job holds it. Call it before each save, since a frozen
  /// rank of this job may have held the lock at the previous call.
  void claim() {
    constexpr Seconds patience = std::chrono::seconds{2};  // A job that was killed may be ending.
    for (const Stopwatch watch; !file_;) {
      File file = File::for_writing(path_);
      if (file.try_to_lock(0, 1)) {
        if (is_in_place(file)) keep(std::move(file));
      } else if (is_held_by_this_job()) {
        return;
      } else if (watch.elapsed() > patience) {
        throw_error(
            "another job is using it; stop that job, or choose another directory. If none is "
            "running, remove ",
            Quoted{path_});
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds{50});
      }
    }
  }

 private:
  /// Returns whether `path_` still names `file`. The last holder may have removed it meanwhile.
  [[nodiscard]] bool is_in_place(const File& file) const noexcept {
    struct stat named{};
    struct stat held{};
    return ::stat(path_.c_str(), &named) == 0 && ::fstat(file.descriptor().number(), &held) == 0 &&
           named.st_ino == held.st_ino;
  }

  [[nodiscard]] bool is_held_by_this_job() const {
    try {
      return File::for_reading(path_).read_text(0, std::ssize(job_)) == job_;
    } catch (const Error&) {
      return false;
    }
  }

  void keep(File file) {
    CloseOnFork::add(file.descriptor().number());
    file.write(0, std::as_bytes(std::span{job_}));
    file_ = std::move(file);
  }

  std::string path_;
  std::string job_;
  std::optional<File> file_;
};

/// The checkpoints of one run: a directory for each, named after its step.
class History {
 public:
  explicit History(std::string directory) : directory_{std::move(directory)} {}

  [[nodiscard]] std::string path_of(std::int64_t step) const {
    return path_in(directory_, name_for(step));
  }

  /// Returns the steps that have a checkpoint, the newest first.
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

  /// A damaged checkpoint does not count toward `keep`.
  void mark_damaged(std::int64_t step) { damaged_.insert(step); }
  void mark_rewritten(std::int64_t step) { damaged_.erase(step); }

  /// Returns whether the save of that step never reached its commit.
  [[nodiscard]] bool is_torn(std::int64_t step) const {
    return kind_of(path_of(step)) == PathKind::directory && !Folder{path_of(step)}.has_files();
  }

  /// Renames the checkpoint of `step`, if there is one, so that a save does not overwrite it. It
  /// belongs to a branch of the run that a load of an earlier step has abandoned.
  void abandon_if_present(std::int64_t step) {
    if (kind_of(path_of(step)) == PathKind::directory && !damaged_.contains(step) &&
        path_exists(Folder{path_of(step)}.locate(Manifest::file_name)))
      set_aside(step);
  }

  /// After a save of step `saved`, keeps the newest `keep` checkpoints up to that step, and removes
  /// older ones. It calls `require_membership` before each change. A failure is only a warning.
  void prune(std::int64_t saved, std::int64_t keep, FunctionRef<void()> require_membership) {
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
          require_membership();
          managed_.erase(step);
          Folder{path_of(step)}.remove();
        } else if (is_sound && is_managed(step)) {
          managed_.insert(step);
          ++kept;
        }
      }
      // The newest is renamed last, so that a kill leaves one branch of the run or the other.
      for (; !abandoned.empty(); abandoned.pop_back()) {
        require_membership();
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

  /// Renames a checkpoint of an abandoned branch of the run, so that `resume` does not find it.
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
  /// Caches the steps that `prune` has kept, so that it rereads a manifest only before it deletes.
  std::set<std::int64_t> managed_;
};

}  // namespace ddp::detail
