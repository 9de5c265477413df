#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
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

  /// Throws if another job holds the lock. It may stay with a rank of this job that is frozen, so
  /// call this again before each save.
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
  /// The last holder may have removed the file after this one had opened it.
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

}  // namespace ddp::detail
