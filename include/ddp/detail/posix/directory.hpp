#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline void require_path(std::string_view path) {
  if (path.empty() || path.find('\0') != std::string_view::npos)
    throw_error(Quoted{path}, " is not a path");
}

inline std::string path_in(std::string_view directory, std::string_view name) {
  return concat(directory, directory.ends_with('/') ? "" : "/", name);
}

inline std::string parent_of(std::string_view path) {
  const std::size_t slash = path.find_last_of('/', path.find_last_not_of('/'));
  if (slash == std::string_view::npos) return ".";
  return std::string{path.substr(0, std::max<std::size_t>(slash, 1))};
}

/// Returns whether an `errno` says that a path does not exist. NFS reports `ESTALE` for a path that
/// another machine has just removed.
inline bool means_gone(int code) { return code == ENOENT || code == ESTALE; }

enum class PathKind : std::uint8_t { absent, file, directory, link, other };

/// Returns the kind of the path itself, without following a symbolic link.
inline PathKind kind_of(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) {
    if (errno == ENOENT) return PathKind::absent;
    throw_file_error("examine", path);
  }
  if (S_ISREG(status.st_mode)) return PathKind::file;
  if (S_ISDIR(status.st_mode)) return PathKind::directory;
  return S_ISLNK(status.st_mode) ? PathKind::link : PathKind::other;
}

inline bool path_exists(const std::string& path) { return kind_of(path) != PathKind::absent; }

/// Unlike `kind_of`, this follows symbolic links.
inline bool is_directory(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

/// Returns the path at which a chain of symbolic links ends, whether or not it exists.
inline std::string follow_links(std::string path) {
  constexpr int most_links = 40;  // This is Linux's own limit.
  for (int links = 0; kind_of(path) == PathKind::link; ++links) {
    std::array<char, PATH_MAX> target{};
    if (links == most_links) throw_file_error("follow", path, ELOOP);
    if (::readlink(path.c_str(), target.data(), target.size() - 1) < 0)
      throw_file_error("follow", path);
    path = target.front() == '/' ? target.data() : path_in(parent_of(path), target.data());
  }
  return path;
}

/// Returns the time since the last modification, or zero if the path cannot be examined.
inline std::chrono::seconds time_since_change(const std::string& path) {
  struct stat status{};
  return std::chrono::seconds{
      ::lstat(path.c_str(), &status) == 0 ? std::time(nullptr) - status.st_mtime : 0};
}

/// Returns the names in a directory, in no order, or none if the directory does not exist.
inline std::vector<std::string> list_directory(const std::string& path) {
  const auto close = [](DIR* stream) { ::closedir(stream); };
  const std::unique_ptr<DIR, decltype(close)> stream{::opendir(path.c_str()), close};
  std::vector<std::string> names;
  while (stream) {
    errno = 0;
    const dirent* entry =
        ::readdir(stream.get());  // NOLINT(concurrency-mt-unsafe): its own stream.
    if (entry == nullptr) break;
    const std::string_view name = static_cast<const char*>(entry->d_name);
    if (name != "." && name != "..") names.emplace_back(name);
  }
  if (const int code = errno; code != 0 && !means_gone(code)) throw_file_error("list", path, code);
  return names;
}

/// Returns this process's open descriptors. Another thread may close one at any time.
inline std::vector<int> open_descriptors() {
  std::vector<int> numbers;
  for (const std::string& name : list_directory("/proc/self/fd"))
    numbers.push_back(std::stoi(name));
  return numbers;
}

/// Makes a directory's entries durable, if its file system supports that.
inline void sync_directory(const std::string& path) {
  const int number = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (number < 0) throw_file_error("open", path);
  const FileDescriptor directory{number, "open a directory"};
  if (::fsync(number) != 0 && errno != EINVAL) throw_file_error("write", path);
}

/// Creates a directory and its missing parents, durably. Other processes may race to do the same.
inline void make_directories(const std::string& path) {  // NOLINT(misc-no-recursion)
  if (path_exists(path)) return;
  const std::string parent = parent_of(path);
  if (parent != path) make_directories(parent);
  if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) throw_file_error("create", path);
  sync_directory(parent);
}

/// Creates a directory, and throws now if it is read-only, not at the first save hours later.
inline void make_writable_directory(const std::string& path) {
  make_directories(path);
  if (::access(path_in(path, ".").c_str(), W_OK | X_OK) != 0) throw_file_error("write into", path);
}

/// Returns whether a file exists. Another process may be removing it, or its directory.
inline bool is_still_there(const std::string& path) {
  if (::access(path.c_str(), F_OK) == 0) return true;
  if (!means_gone(errno)) throw_file_error("examine", path);
  return false;
}

/// Renames a file that several processes compete for. Returns false if it no longer exists.
inline bool claim_file(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) == 0) return true;
  if (!means_gone(errno)) throw_file_error("write", to);
  return false;
}

inline void rename_path(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) throw_file_error("write", to);
}

/// Removes a file or a link, if it exists.
inline void remove_file(const std::string& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) throw_file_error("remove", path);
}

inline void remove_directory_if_empty(const std::string& path) {
  if (::rmdir(path.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) {
    throw_file_error("remove", path);
  }
}

/// Removes a directory that holds only files, if there is one. It never follows a link.
inline void remove_flat_directory(const std::string& path) {
  if (kind_of(path) != PathKind::directory) return;
  for (const std::string& name : list_directory(path)) remove_file(path_in(path, name));
  remove_directory_if_empty(path);
}

}  // namespace ddp::detail
