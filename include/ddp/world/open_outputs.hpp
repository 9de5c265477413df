#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <string>
#include <vector>

#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The files that a program has open for writing when it forks its ranks. A rank ends without
/// destroying the caller's objects, so what it leaves in the buffer of such a `std::ofstream` is
/// never written. Nothing can reach that buffer, but the loss can be named.
class OpenOutputs {
 public:
  OpenOutputs() {
    for (const int descriptor : open_descriptors()) {
      struct stat status{};
      if ((::fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY &&
          ::fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink > 0 &&
          !is_open_as(STDOUT_FILENO, status) && !is_open_as(STDERR_FILENO, status))
        files_.push_back({concat("/proc/self/fd/", descriptor), status.st_size});
    }
  }

  /// Call it when the ranks have ended. A file that has grown by whole lines was flushed.
  void warn_of_unflushed() const {
    for (const auto& [link, size] : files_) {
      try {
        const File file = File::for_reading(link);
        if (file.size() > size && file.read_text(file.size() - 1, 1) == "\n") continue;
        warn(
            concat(Quoted{follow_links(link)},
                   " was open before launch, and lacks whatever a rank wrote to its stream without "
                   "a flush; open it in the rank's function, or after launch"));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it may be closed, or unreadable.
      }
    }
  }

 private:
  struct Output {
    std::string link;
    std::int64_t size;
  };

  static bool is_open_as(int descriptor, const struct stat& file) {
    struct stat open{};
    return ::fstat(descriptor, &open) == 0 && open.st_dev == file.st_dev &&
           open.st_ino == file.st_ino;
  }

  std::vector<Output> files_;
};

}  // namespace ddp::detail
