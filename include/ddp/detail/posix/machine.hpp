#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline Digest random_digest() {
  Digest digest{};
  if (::getentropy(digest.data(), digest.size()) != 0) throw_system_error("draw random numbers");
  return digest;
}

inline std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// Returns a text that is equal for processes that can open each other's memory through /proc and
/// share a loopback interface. Containers mostly cannot, and so count as separate machines.
inline std::string describe_machine() {
  std::array<char, 64> boot{};
  if (const int number = ::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
      number >= 0) {
    const FileDescriptor file{number, "read the boot's id"};
    if (::read(file.number(), boot.data(), boot.size() - 1) < 0) boot = {};
  }
  std::string text = concat(boot.data(), ::geteuid());
  for (const char* link : {"/proc/self/ns/pid", "/proc/self/ns/net", "/proc/self/ns/user"}) {
    std::array<char, 64> target{};
    if (::readlink(link, target.data(), target.size() - 1) > 0) text += target.data();
  }
  return text;
}

/// Raises the soft limit on open files by `count`, as far as the hard one allows.
inline void allow_more_open_files(std::size_t count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur += std::min<rlim_t>(count, limit.rlim_max - limit.rlim_cur);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace ddp::detail
