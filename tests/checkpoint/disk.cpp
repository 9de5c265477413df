#include "tests/checkpoint/disk.hpp"

#include <sys/types.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

namespace test {
namespace {

std::atomic<const DiskHook*>& active_hook() {
  static std::atomic<const DiskHook*> hook = nullptr;
  return hook;
}

bool is_refused(std::string_view call, const std::string& path) {
  const DiskHook* hook = active_hook();
  const int code = hook != nullptr ? (*hook)(call, path) : 0;
  if (code != 0) errno = code;
  return code != 0;
}

bool is_refused(std::string_view call, int file) {
  std::array<char, PATH_MAX> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(file);
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 &&
         is_refused(call, path.data());
}

}  // namespace

WatchedDisk::WatchedDisk(DiskHook hook)
    : hook_{std::move(hook)}, outer_{active_hook().exchange(&hook_)} {}
WatchedDisk::WatchedDisk()
    : WatchedDisk{[](std::string_view /*call*/, const std::string& /*path*/) { return 0; }} {}
WatchedDisk::~WatchedDisk() { active_hook() = outer_; }

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming): the linker's --wrap sets these names.
extern "C" {
ssize_t __real_pwrite(int file, const void* bytes, std::size_t count, off_t offset);
int __real_fsync(int file);
int __real_mkdir(const char* path, mode_t mode);
int __real_rename(const char* from, const char* to);
int __real_unlink(const char* path);
int __real_rmdir(const char* path);

ssize_t __wrap_pwrite(int file, const void* bytes, std::size_t count, off_t offset) {
  return is_refused("pwrite", file) ? -1 : __real_pwrite(file, bytes, count, offset);
}
int __wrap_fsync(int file) {
  if (active_hook() == nullptr) return __real_fsync(file);
  return is_refused("fsync", file) ? -1 : 0;
}
int __wrap_mkdir(const char* path, mode_t mode) {
  return is_refused("mkdir", path) ? -1 : __real_mkdir(path, mode);
}
int __wrap_rename(const char* from, const char* to) {
  return is_refused("rename", to) ? -1 : __real_rename(from, to);
}
int __wrap_unlink(const char* path) {
  return is_refused("unlink", path) ? -1 : __real_unlink(path);
}
int __wrap_rmdir(const char* path) { return is_refused("rmdir", path) ? -1 : __real_rmdir(path); }
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming)

}  // namespace test
