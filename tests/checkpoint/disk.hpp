#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace test {

/// Is told the name of a call and the path that it is about to change: for `rename`, the new one.
/// It returns an `errno` to make the call fail, or 0.
using DiskHook = std::function<int(std::string_view call, const std::string& path)>;

/// While it lives, every thread's `pwrite`, `fsync`, `mkdir`, `rename`, `unlink` and `rmdir` asks
/// the hook first, and so do those of forked processes. Hooks may run at the same time. An `fsync`
/// that passes does nothing, which no test can tell short of a power cut.
class WatchedDisk {
 public:
  /// With a hook that lets everything pass.
  WatchedDisk();
  explicit WatchedDisk(DiskHook hook);
  WatchedDisk(const WatchedDisk&) = delete;
  WatchedDisk& operator=(const WatchedDisk&) = delete;
  ~WatchedDisk();

 private:
  DiskHook hook_;
  const DiskHook* outer_;
};

/// While it lives, each thread writes as a Linux NFS client of its own would, which has found each
/// file empty: a write to a page beyond the size that it knows is padded back to the page's start.
class EmulatedNfs {
 public:
  /// A client that `forgets_sizes` does so even after it has set the size, and so damages files.
  explicit EmulatedNfs(bool forgets_sizes = false);
  EmulatedNfs(const EmulatedNfs&) = delete;
  EmulatedNfs& operator=(const EmulatedNfs&) = delete;
  ~EmulatedNfs();
};

/// How often this process has called `pread`.
long count_reads();

}  // namespace test
