#include "tests/checkpoint/disk.hpp"

#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <map>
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

std::string path_of(int file) {
  std::array<char, PATH_MAX> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(file);
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 ? path.data() : "";
}

bool is_refused(std::string_view call, int file) { return is_refused(call, path_of(file)); }

enum class Nfs : std::uint8_t { off, on, forgetful };

std::atomic<Nfs>& nfs() {
  static std::atomic<Nfs> mode = Nfs::off;
  return mode;
}

off_t& known_size(int file) {
  thread_local std::map<std::string, off_t> sizes;
  return sizes[path_of(file)];
}

std::atomic<long>& reads() {
  static std::atomic<long> count = 0;
  return count;
}

}  // namespace

WatchedDisk::WatchedDisk(DiskHook hook)
    : hook_{std::move(hook)}, outer_{active_hook().exchange(&hook_)} {}
WatchedDisk::WatchedDisk()
    : WatchedDisk{[](std::string_view /*call*/, const std::string& /*path*/) { return 0; }} {}
WatchedDisk::~WatchedDisk() { active_hook() = outer_; }

EmulatedNfs::EmulatedNfs(bool forgets_sizes) { nfs() = forgets_sizes ? Nfs::forgetful : Nfs::on; }
EmulatedNfs::~EmulatedNfs() { nfs() = Nfs::off; }

long count_reads() { return reads(); }

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming): the linker's --wrap sets these names.
extern "C" {
ssize_t __real_pwrite(int file, const void* bytes, std::size_t count, off_t offset);
ssize_t __real_pread(int file, void* bytes, std::size_t count, off_t offset);
int __real_ftruncate(int file, off_t size);
int __real_fsync(int file);
int __real_mkdir(const char* path, mode_t mode);
int __real_rename(const char* from, const char* to);
int __real_unlink(const char* path);
int __real_rmdir(const char* path);

ssize_t __wrap_pwrite(int file, const void* bytes, std::size_t count, off_t offset) {
  if (is_refused("pwrite", file)) return -1;
  if (nfs() != Nfs::off) {
    static constexpr std::array<char, 4096> zeros{};
    const off_t padding = offset % std::ssize(zeros);
    if (offset - padding >= known_size(file))
      __real_pwrite(file, zeros.data(), static_cast<std::size_t>(padding), offset - padding);
    known_size(file) = std::max(known_size(file), offset + static_cast<off_t>(count));
  }
  return __real_pwrite(file, bytes, count, offset);
}

ssize_t __wrap_pread(int file, void* bytes, std::size_t count, off_t offset) {
  ++reads();
  return __real_pread(file, bytes, count, offset);
}

int __wrap_ftruncate(int file, off_t size) {
  if (nfs() == Nfs::on) known_size(file) = size;
  return __real_ftruncate(file, size);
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
